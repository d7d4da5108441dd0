"""`group_reward`: a function that sees a group's episodes together, and pays each of them."""

import asyncio
import inspect
import math
import traceback
from collections import defaultdict
from collections.abc import Sequence
from numbers import Real
from typing import Any

from ..envs import UsageError, load_object
from ..envs.support.background import in_thread
from ..envs.support.values import without_arrays
from .episode import Episode, in_order


class Judge:
    """Holds back each group's episodes until all have ended, and `function` has paid them."""

    def __init__(self, function: Any, group_size: int, timeout: float) -> None:
        self._function, self._group_size, self._timeout = load_object(function), group_size, timeout
        if not callable(self._function):
            raise UsageError(f"group_reward must be a function, not {self._function!r}")
        self._waiting: dict[int, list[Episode]] = defaultdict(list)

    async def take(self, episode: Episode) -> list[Episode]:
        """The whole group, if this was its last episode."""
        self._waiting[episode.group].append(episode)
        if len(self._waiting[episode.group]) < self._group_size:
            return []
        group = in_order(self._waiting.pop(episode.group))
        if played := [each for each in group if not each.failed]:
            await self._pay(played)
        return group

    async def _pay(self, episodes: list[Episode]) -> None:
        """A judge that fails costs its group, and one that pays None or NaN costs that episode."""
        limit = asyncio.timeout(self._timeout)
        try:
            async with limit:
                rewards = await asyncio.wrap_future(in_thread(self._function, list(episodes)))
                rewards = await rewards if inspect.isawaitable(rewards) else rewards
        except Exception:
            late = limit.expired()
            cause = f"timed out after {self._timeout:g} s" if late else f"failed\n{traceback.format_exc()}"
            for episode in episodes:
                episode.fail(f"group_reward {cause}", "timeout" if late else "error", outage=True)
            return
        rewards = without_arrays(list(rewards) if isinstance(rewards, tuple) else rewards)
        if not isinstance(rewards, Sequence) or len(rewards) != len(episodes):
            raise UsageError(f"group_reward must return one reward for each of its {len(episodes)} episodes")
        for episode, reward in zip(episodes, rewards, strict=True):
            if isinstance(reward, Real) and math.isfinite(reward):
                episode.add_reward(float(reward))
            else:
                episode.fail(f"group_reward gave {reward!r}")
