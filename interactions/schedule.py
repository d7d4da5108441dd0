"""Which task each group plays, and with what seeds. All of it follows from the run's seed and the task's number.

So ranks, resumed runs and the order in which episodes finish cannot change it.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..envs import FIRST_EVALUATION_SEED


def derive(*parts: object) -> int:
    """A seed of 63 bits that depends on every part."""
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()) >> 1


def task_seed(seed: int, number: int, validation: bool) -> int:
    """An environment's seed, within the 31 bits that any library takes. Only validation's set the highest of them."""
    return (derive("task", seed) + number * 0x9E3779B1) % FIRST_EVALUATION_SEED + validation * FIRST_EVALUATION_SEED


@lru_cache(4)
def _order(seed: int, count: int, lap: int) -> np.ndarray:
    return np.random.default_rng(derive("order", seed, lap)).permutation(count)


def task_row(tasks: Sequence[Any], seed: int, number: int) -> Any:
    """Row `number` of the endless stream of `tasks`, which are shuffled anew for each pass."""
    lap, place = divmod(number, len(tasks))
    return tasks[int(_order(seed, len(tasks), lap)[place])]
