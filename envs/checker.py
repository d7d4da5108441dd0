"""`turngym check`: plays an environment in the ways that training will, and reports what would go wrong."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .contract import Action, Step, text_of
from .pool.instance import Instance
from .pool.pool import EnvPool
from .support.errors import EnvError, UsageError
from .support.values import to_json

_REPLIES = ("", "I am not sure.", "1", "<answer>1</answer> \\boxed{1} [1]", 'é 你好 {"a": [}\n%s \\')
"""For turns without `choices`. A model may write anything, so none of these may crash an environment."""
_FAULTS = (
    ("a second reset with the same seed", "Clear all state in reset, and draw"),
    ("another instance with the same seed", "Draw nothing in __init__: draw"),
    (
        "instances share state: while another is played, one",
        "Keep what changes on self, not in class attributes, globals or files, and draw",
    ),
)


@dataclass
class Report:
    """`problems` would spoil a run. `notes` are facts, and things that may be meant."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class _Game:
    """One episode, played a turn at a time. Its replies follow from `seed` and `variant` alone."""

    instance: Instance
    seed: int
    variant: int = 0
    steps: list[Step] = field(default_factory=list)
    actions: list[str] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        return bool(self.steps) and (self.steps[-1].terminated or self.steps[-1].truncated)

    def views(self) -> list[Any]:
        """What the agent and the learner get. The rest of `info` may differ, as a time stamp does."""
        keys = ("system", "tools", "choices")
        return [(s.observation, s.reward, s.terminated, s.truncated, *map(s.info.get, keys)) for s in self.steps]


class _Checker:
    def __init__(self, pool: EnvPool, tasks: Sequence[Any] | None, max_turns: int, timeout: float) -> None:
        self.pool, self.tasks, self.max_turns, self.timeout = pool, tasks, max_turns, timeout
        self.seconds: list[float] = []

    async def check(self, seed: int) -> _Game:
        """Play a seed alone, and then in each way that must make no difference."""
        async with self.pool.lease(seed) as one:
            await self.play(alone := _Game(one, seed))
            await self.play(again := _Game(one, seed))
            async with self.pool.lease(seed) as other:
                await self.play(apart := _Game(other, seed))
                await self.play(crowded := _Game(one, seed), _Game(other, seed + 1, variant=1))
        for game, (what, advice) in zip((again, apart, crowded), _FAULTS, strict=True):
            if found := _difference(alone, game):
                raise UsageError(f"{what} gives {found}. {advice} from self.np_random, after super().reset(seed=seed)")
        return alone

    async def play(self, *games: _Game) -> None:
        for _ in range(self.max_turns + 1):
            for game in games:
                if not game.ended:
                    await self.advance(game)
        for game in games:
            if not game.ended:
                await game.instance.finish("max_turns", self.timeout)

    async def advance(self, game: _Game) -> None:
        if not game.steps:
            options = {"task": self.tasks[game.seed % len(self.tasks)]} if self.tasks else None
            game.steps.append(await game.instance.reset(game.seed, options, self.timeout))
            return
        choices = game.steps[-1].info.get("choices")
        if choices:
            reply = random.Random(f"{game.seed} {game.variant} {len(game.steps)}").choice(choices)
        else:
            reply = _REPLIES[(game.seed + game.variant + len(game.actions)) % len(_REPLIES)]
        game.actions.append(reply)
        action, started = Action(reply, stop="choice" if choices else "eos"), time.perf_counter()
        try:
            game.steps.append(await game.instance.step(action, self.timeout))
        except EnvError as error:
            raise EnvError(f"given the reply {reply!r}, {error}") from None
        self.seconds.append(time.perf_counter() - started)


def check_env(
    pool: EnvPool,
    tasks: Sequence[Any] | None = None,
    *,
    episodes: int = 5,
    max_turns: int = 50,
    timeout: float = 60,
    count_tokens: Callable[[str], int] | None = None,
    max_length: int = 4096,
) -> Report:
    """Play `episodes` seeds, each four times over. Without `count_tokens`, four characters count as a token."""
    checker, report = _Checker(pool, tasks, max_turns, timeout), Report()

    try:
        with asyncio.Runner() as loop:
            games = [loop.run(checker.check(seed)) for seed in range(episodes)]
    except (EnvError, UsageError) as error:
        return Report([str(error)])
    count = count_tokens or (lambda text: -(-len(text) // 4))
    first = max(count(_opening(game.steps[0])) for game in games)
    whole = max(
        sum(map(count, [_opening(g.steps[0]), *g.actions, *(text_of(s.observation) for s in g.steps[1:])]))
        for g in games
    )
    rewards = [sum(step.reward for step in game.steps) for game in games]
    turns = [len(game.actions) for game in games]
    report.notes += [
        f"{len(games)} episodes of {min(turns)} to {max(turns)} turns, with rewards from {min(rewards):g} to "
        f"{max(rewards):g}; the slowest step took {1000 * max(checker.seconds):.1f} ms",
        f"tokens{'' if count_tokens else ', estimated'}: up to {first} in the first prompt, and {whole} in an episode",
    ]
    if first >= max_length:
        report.problems.append(f"the first prompt leaves no room for a reply within {max_length} tokens")
    elif whole >= max_length and not any(step.info.get("replace_history") for game in games for step in game.steps):
        report.notes.append(f"long episodes will end as context_full at {max_length} tokens")
    if not any(game.ended for game in games):
        report.notes.append(f"no episode ended by itself within {max_turns} turns")
    if any(game.steps[0].info.get("tools") for game in games):
        report.notes.append("no tool was called, so the state that tools keep was not checked")
    if len(set(rewards)) == 1:
        report.notes.append("all rewards were equal: a model learns only if its own replies earn different ones")
    return report


def _difference(expected: _Game, got: _Game) -> str | None:
    for turn, (one, other) in enumerate(zip(expected.views(), got.views(), strict=False)):
        if one != other:
            was, now = next(pair for pair in zip(one, other, strict=True) if pair[0] != pair[1])
            return f"{now!r:.200} instead of {was!r:.200} {f'at turn {turn}' if turn else 'at the start'}"
    return None


def _opening(step: Step) -> str:
    tools = to_json(step.info["tools"]) if step.info.get("tools") else ""
    return (step.info.get("system") or "") + tools + text_of(step.observation)
