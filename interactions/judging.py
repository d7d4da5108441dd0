"""`group_reward`: a function that sees a group's episodes together, and pays each of them."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from ..envs import UsageError
from ..envs.background import in_thread
from .episode import Episode


async def add_group_reward(judge: Callable[[list[Episode]], Any], episodes: list[Episode], timeout: float) -> None:
    """A judge that fails costs its group, and one that pays None or NaN costs that episode."""
    if not episodes:
        return
    limit = asyncio.timeout(timeout)
    try:
        async with limit:
            rewards = await asyncio.wrap_future(in_thread(judge, list(episodes)))
            rewards = await rewards if inspect.isawaitable(rewards) else rewards
    except Exception:
        late = limit.expired()
        cause = f"timed out after {timeout:g} s" if late else f"failed\n{traceback.format_exc()}"
        for episode in episodes:
            episode.fail(f"group_reward {cause}", "timeout" if late else "error")
        return
    rewards = rewards.tolist() if hasattr(rewards, "tolist") else rewards
    if not isinstance(rewards, Sequence) or len(rewards) != len(episodes):
        raise UsageError(f"group_reward must return one reward for each of its {len(episodes)} episodes")
    for episode, reward in zip(episodes, rewards, strict=True):
        reward = reward.tolist() if hasattr(reward, "tolist") else reward
        if isinstance(reward, Real) and math.isfinite(reward):
            episode.add_reward(float(reward))
        else:
            episode.fail(f"group_reward gave {reward!r}")
