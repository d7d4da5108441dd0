"""The vocabulary of agents. Read this file first."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from ..envs import Action, Message, ToolCall

Tools = list[dict[str, Any]] | None
"""OpenAI function schemas."""


InsertKind = Literal["prompt", "inference"]
"""For the start of a reply, or for the middle of one."""


@dataclass(frozen=True, slots=True)
class Decision:
    """Whether an insert was put before the token at position `at`. Its fields are the keys of episode files."""

    at: int
    latents: InsertKind
    inserted: bool
    logprob: float | None = None
    """None if the agent did not choose."""


@dataclass(slots=True)
class TokenSequence:
    """A stretch of an episode that the model saw as one growing context. It ends at its last reply."""

    tokens: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    """1 exactly on sampled tokens."""
    logprobs: list[float] = field(default_factory=list)
    """Of the distribution sampled; 0 where the mask is 0, and NaN where the sampler gave none."""
    turns: list[int] = field(default_factory=list)
    """The turn whose reply a token belongs to; -1 outside replies."""
    legal: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For each position at which sampling was restricted, the tokens that it was restricted to."""
    decisions: list[Decision] = field(default_factory=list)
    """One for each place at which the agent could add an insert, in order."""

    @property
    def prompt_length(self) -> int:
        """The number of tokens before the first reply."""
        return next((at for at, turn in enumerate(self.turns) if turn >= 0), len(self.tokens))

    def append(self, token: int, sampled: int, logprob: float, turn: int) -> None:
        """Append one token of a reply."""
        self.tokens.append(token)
        self.mask.append(sampled)
        self.logprobs.append(logprob)
        self.turns.append(turn)

    def feed(self, tokens: list[int]) -> None:
        """Append context that the model did not write."""
        self.tokens += tokens
        self.mask += [0] * len(tokens)
        self.logprobs += [0.0] * len(tokens)
        self.turns += [-1] * len(tokens)


@dataclass(eq=False)
class Transcript:
    """An episode's tokens so far. An agent that works in tokens appends to it; others leave it empty."""

    sequences: list[TokenSequence] = field(default_factory=list)
    text: str = ""
    """What the last sequence spells."""

    def begin(self) -> TokenSequence:
        self.sequences.append(sequence := TokenSequence())
        return sequence


@dataclass(frozen=True, slots=True)
class Sampling:
    """How replies are drawn. A temperature of 0 is greedy."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_sequences: tuple[str, ...] = ()
    sample_text: bool | None = None
    """For an agent that adds inserts: whether its text is sampled, rather than greedy. None leaves it to the agent."""
    sample_inserts: bool | None = None
    """The same for the decisions to insert."""


@dataclass(slots=True)
class Request:
    """One turn, as an agent is asked to play it."""

    messages: list[Message]
    """What the agent sees. If the last one is the assistant's, that reply is still open and goes on."""
    turn: int = 0
    tools: Tools = None
    choices: list[str] | None = None
    choices_after: str | None = None
    max_tokens: int = 512
    max_context: int = 4096
    """Most tokens of context and reply together."""
    max_prompt: int | None = None
    """Most tokens of context alone."""
    sampling: Sampling = Sampling()
    seed: int = 0
    """Of this turn's own random stream."""
    transcript: Transcript = field(default_factory=Transcript)


@dataclass(slots=True)
class Reply:
    """An agent's turn: what the environment gets, and what the conversation keeps."""

    action: Action
    message: Message
    """The assistant's message. It replaces the last of the request's messages if that was open."""
    text: str | None = None
    """The reply as it was written, if the message holds it taken apart. A reply that stays open goes on from this."""


class ContextFullError(Exception):
    """Raised by an agent when a request leaves no room for a reply. It ends the episode, not the run."""


@runtime_checkable
class Agent(Protocol):
    """Whatever can play a turn. Many turns are awaited at once, so `reply` must not block.

    An agent that is also a context manager is entered for the length of each rollout.
    """

    async def reply(self, request: Request) -> Reply | str:
        """Play one turn. A plain string is both the action and the message."""
        ...


def assistant_message(content: str, calls: Sequence[ToolCall] = ()) -> Message:
    message: Message = {"role": "assistant", "content": content}
    for call in calls:
        function = {"name": call.name, "arguments": call.arguments}
        message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return message


def is_open(messages: list[Message]) -> bool:
    """Whether a conversation ends inside a reply, which the agent then goes on with."""
    return len(messages) > 1 and messages[-1]["role"] == "assistant"


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the longest prefix of both."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # bisecting compares slices in C
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
