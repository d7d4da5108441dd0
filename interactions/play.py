"""The agent loop: one episode, from its first observation to its end."""

import hashlib
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..agents import Agent, ContextFullError, Reply, Request, Transcript
from ..agents.types import assistant_message, is_open
from ..envs import Action, CrashError, End, EnvError, EnvPool, Instance, Message, Observation, Step, UsageError, to_json
from ..envs.checks import LONGEST_TEXT, Checker
from ..envs.contract import as_messages, text_of
from .config import InteractionConfig
from .endings import BUDGETS, charge_for_turns_left
from .episode import Episode, Turn
from .summary import LIMITS

_NO_ROOM = f"the first prompt leaves no room for a reply within {LIMITS}"


def _state(step: Step) -> str:
    state = step.info.get("state")
    text = text_of(step.observation) if state is None else to_json(state, sort_keys=True)
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def _only_reasoned(turn: Turn, hidden: bool) -> bool:
    """Whether a reply spent all its tokens on reasoning, which an API may keep `hidden`, and so is no action."""
    return turn.stop == "length" and bool(hidden or turn.reasoning) and not (turn.action.strip() or turn.tool_calls)


class Conversation:
    """What the agent sees: an opening (the system message and the task), then a reply and an observation a turn."""

    def __init__(self, log: list[Message], first: Step) -> None:
        self.log = log
        """Everything that was said, whatever the agent still sees of it."""
        self.system = [{"role": "system", "content": first.info["system"]}] if first.info.get("system") else []
        self._read = 0, 0
        """How far into `log` the agent has got: the place of its last reply, and the length of that."""
        self.restart(first.observation)

    def restart(self, observation: Observation) -> None:
        if not (messages := as_messages(observation)):
            raise UsageError("a conversation cannot begin with an empty list of messages")
        self.seen = ([] if messages[0]["role"] == "system" else self.system) + messages
        self.starts: list[int] = []
        """Where in `seen` each turn begins."""
        self.log += messages if self.log else self.seen

    def add_reply(self, message: Message) -> None:
        """Add a reply, in place of its own beginning if that was left open."""
        if is_open(self.seen):
            self.seen.pop()
            self.log.pop()
        if self.starts[-1:] != [len(self.seen)]:
            self.starts.append(len(self.seen))
        self.add([message])

    def mark_as_read(self) -> None:
        self._read = len(self.log) - 1, len(self.log[-1]["content"] or "")

    def shorten_unread(self) -> None:
        """Of what the agent never saw, keep only the first `LONGEST_TEXT` characters in `log`."""
        first, read = self._read
        room = read + LONGEST_TEXT
        for at, message in enumerate(self.log[first:], first):
            if len(text := message["content"] or "") > room:
                dropped = sum(len(each["content"]) for each in self.log[at:]) - room
                note = f"... [and {dropped:,} more characters, which the agent never saw]"
                self.log[at:] = [message | {"content": text[:room] + note}]
                return
            room -= len(text)

    def add(self, messages: list[Message]) -> None:
        self.seen += messages
        self.log += messages

    def visible(self, history: int | None) -> list[Message]:
        """The opening, the last `history` turns, and in any case the latest observation and a reply that is open."""
        seen, end = self.seen, len(self.seen) - is_open(self.seen)
        if history is None or not (ended := bisect_left(self.starts, end)):
            return seen[:]
        opening, start = seen[: self.starts[0]], self.starts[max(ended - max(history, 1), 0)]
        if history:
            return opening + seen[start:]
        *before, task = opening  # The observation is joined to it, as templates want roles to alternate.
        joined = f"{task['content']}\n\n{text_of(seen[start + 1 : end])}"
        return [*before, task | {"content": joined}, *seen[end:]]


class Player:
    """Plays episodes with one agent under one set of budgets."""

    def __init__(self, agent: Agent, config: InteractionConfig, is_validation: bool) -> None:
        self.agent, self.config, self.sampling = agent, config, config.sampling(is_validation)
        self._choices: tuple[Sequence[str], frozenset[str]] = (), frozenset()

    def new_episode(self, step: int, group: int, member: int) -> Episode:
        version, tokenizer = getattr(self.agent, "version", 0), getattr(self.agent, "fingerprint", None)
        policy = {"policy_version": version, "temperature": self.sampling.temperature, "tokenizer": tokenizer}
        return Episode(f"{step}-{group}-{member}", step, group, **policy)

    async def play(self, episode: Episode, pool: EnvPool, seed: int, opening: Observation | None = None) -> None:
        """Fill in `episode`. Its environment is reset first, unless the `opening` messages are given."""
        async with pool.lease(episode.seed) as env:
            episode.env = env.name
            try:
                first = await self._begin(episode, env, opening)
                episode.info = first.info
                conversation = Conversation(episode.messages, first)
                try:
                    episode.end = await self._turns(episode, env, conversation, first, seed)
                finally:
                    conversation.shorten_unread()
                episode.reward = sum((turn.reward for turn in episode.turns), 0.0)
                if episode.end in BUDGETS:
                    await self._finish(episode, env)
            except EnvError as error:
                episode.fail(str(error), error.end, outage=not isinstance(error, CrashError))

    async def _finish(self, episode: Episode, env: Instance) -> None:
        last = await env.finish(episode.end, self.config.env_timeout)
        if not episode.turns:
            return episode.fail(_NO_ROOM, "context_full")
        episode.priced = last.terminated
        episode.add_reward(last.reward)
        episode.turns[-1].info |= last.info
        charge_for_turns_left(episode, self.config.max_turns)

    async def _begin(self, episode: Episode, env: Instance, opening: Observation | None) -> Step:
        if opening is not None:
            return Checker("init_prompts").reset((opening, {}))
        try:
            options = None if episode.task is None else {"task": episode.task}
            return await env.reset(episode.seed, options, self.config.reset_timeout)
        finally:
            episode.task = env.task  # A member of a mixture may have drawn its own.

    async def play_prompt(self, episode: Episode, tokens: list[int], seed: int) -> None:
        """One turn, with no environment, from a prompt that is already tokens."""
        if not hasattr(self.agent, "chat"):
            raise UsageError("only an agent with a tokenizer can play from input_ids")
        transcript = Transcript(episode.sequences)
        transcript.begin().feed(tokens)
        episode.reward = 0.0
        try:
            reply = await self._ask([], 0, {}, None, transcript, seed)
        except ContextFullError:
            episode.fail(_NO_ROOM, "context_full")
        else:
            episode.messages.append(reply.message)
            episode.turns.append(Turn.of(reply.action))

    async def _turns(self, episode: Episode, env: Instance, conversation: Conversation, step: Step, seed: int) -> End:
        config, tools, transcript = self.config, step.info.get("tools"), Transcript(episode.sequences)
        for number in range(config.max_turns):
            messages = conversation.visible(config.history_turns)
            try:
                reply = await self._ask(messages, number, step.info, tools, transcript, seed + number)
            except ContextFullError:
                return "context_full"
            conversation.add_reply(reply.message)
            conversation.mark_as_read()
            episode.turns.append(turn := Turn.of(reply.action, _state(step)))
            turn.message = len(episode.messages) - 1
            if _only_reasoned(turn, hidden=not episode.sequences):
                return "max_response_length"
            if not self._is_legal(reply.action, step.info.get("choices")):
                raise CrashError(f"the agent's reply {reply.action[:200]!r} is not one of the choices")

            step = await env.step(reply.action, config.env_timeout)
            observation = self._cut(step.observation)
            turn.reward, turn.info, turn.observation_cut = step.reward, step.info, observation != step.observation
            if step.info.get("replace_history"):
                conversation.restart(observation)
                tools = step.info.get("tools", tools)
            elif step.info.get("continue"):
                written = reply.message["content"] if reply.text is None else reply.text
                conversation.add_reply(assistant_message(written + text_of(observation)))
            else:
                conversation.add(as_messages(observation))
            if step.terminated or step.truncated:
                return "terminated" if step.terminated else "truncated"
        return "max_turns"

    def _is_legal(self, action: str, choices: Sequence[str] | None) -> bool:
        if choices and choices != self._choices[0]:  # comparing a long list is cheaper than searching it
            self._choices = choices, frozenset(choices)
        return not choices or action in self._choices[1]

    async def _ask(
        self, messages: list[Message], turn: int, info: dict[str, Any], tools: Any, transcript: Transcript, seed: int
    ) -> Reply:
        config, sampling = self.config, self.sampling
        if stops := info.get("stop_sequences"):
            sampling = replace(sampling, stop_sequences=(*sampling.stop_sequences, *filter(None, stops)))
        request = Request(
            messages=messages,
            turn=turn,
            tools=tools,
            choices=info.get("choices"),
            choices_after=info.get("choices_after"),
            max_tokens=min(config.max_response_length, int(info.get("max_tokens") or config.max_response_length)),
            max_context=config.max_prompt_length,
            max_prompt=None if turn else config.max_start_length,
            sampling=sampling,
            seed=seed,
            transcript=transcript,
        )
        reply = await self.agent.reply(request)
        if isinstance(reply, Reply):
            return reply
        if not isinstance(reply, str):
            raise UsageError(f"an agent's reply must be a str or a Reply, not {type(reply).__name__}")
        action = reply if isinstance(reply, Action) else Action(reply, stop="choice" if request.choices else "eos")
        before = messages[-1]["content"] if is_open(messages) else ""
        return Reply(action, assistant_message(before + reply, action.tool_calls))

    def _cut(self, observation: Observation) -> Observation:
        most = self.config.max_obs_length
        if most is None:
            return observation
        if not isinstance(observation, str):
            return [m | {"content": self._cut(m["content"])} for m in observation]
        if chat := getattr(self.agent, "chat", None):
            return chat.cut(observation, most)
        words = observation.split(" ", most)  # an agent without a tokenizer counts words
        return observation if len(words) <= most else " ".join([*words[: most - 1], "..."])
