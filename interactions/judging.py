"""`group_reward`: a function that sees a group's episodes together, and pays each of them."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from ..envs import UsageError
from .background import in_thread
from .episode import Episode


async def add_group_reward(judge: Callable[[list[Episode]], Any], episodes: list[Episode], timeout: float) -> None:
    """A judge that fails costs its group, and one that pays None or NaN costs that episode."""
    if not episodes:
        return
    try:
        async with asyncio.timeout(timeout):
            rewards = await in_thread(judge, episodes)
            rewards = await rewards if inspect.isawaitable(rewards) else rewards
    except Exception as error:
        for episode in episodes:
            episode.fail(
                f"group_reward failed:\n{traceback.format_exc()}",
                "timeout" if isinstance(error, TimeoutError) else "error",
            )
        return
    rewards = rewards.tolist() if hasattr(rewards, "tolist") else rewards
    if not isinstance(rewards, Sequence) or len(rewards) != len(episodes):
        raise UsageError(f"group_reward must return one reward for each of its {len(episodes)} episodes")
    for episode, reward in zip(episodes, rewards, strict=True):
        if isinstance(reward, Real) and math.isfinite(reward):
            episode.add_reward(float(reward))
        else:
            episode.fail(f"group_reward gave {reward!r}")
