"""How sure an evaluation is. Episodes of one task are not independent, so every interval counts tasks.

A task is given as (the total over its episodes, their number). The intervals aim at 95%, and err on the wide side.
"""

import math
import statistics
from collections.abc import Sequence

_Z = 1.96
"""Of a two-sided 95% interval."""

Tasks = Sequence[tuple[float, int]]


def reward_interval(tasks: Tasks) -> dict[str, float]:
    """For two tasks or more: the normal interval of the mean, widened for an outcome that no task has shown yet.

    Tasks often agree by chance. By the rule of three, there is room for three that differ, by twice the largest reward.
    """
    if len(tasks) < 2:
        return {}
    episodes, mean = sum(count for _, count in tasks), _mean(tasks)
    squares = sum((total - count * mean) ** 2 for total, count in tasks)
    error = math.sqrt(squares * len(tasks) / (len(tasks) - 1)) / episodes
    largest = max(1.0, *(abs(total / count) for total, count in tasks))
    reach = math.hypot(_Z * error, 3 * 2 * largest / _effective_count(tasks))
    return {"reward/low": mean - reach, "reward/high": mean + reach}


def success_interval(tasks: Tasks) -> dict[str, float]:
    """Wilson's interval with a continuity correction, without which it falls to 84% for rates near 0 and 1."""
    rate, count = _mean(tasks), _effective_count(tasks)

    def lower(rate: float) -> float:
        if (rate := rate - 0.5 / count) <= 0:
            return 0.0
        reach = _Z * math.sqrt(rate * (1 - rate) / count + (_Z / (2 * count)) ** 2)
        return (rate + _Z**2 / (2 * count) - reach) / (1 + _Z**2 / count)

    return {"success/low": lower(rate), "success/high": 1 - lower(1 - rate)}


def pass_at_k(groups: Tasks) -> dict[str, float]:
    """Unbiased estimates from groups of one size, for each power of two up to that size, and for the size itself."""
    size = groups[0][1]
    return {
        f"pass@{k}": 1 - statistics.fmean(math.comb(size - int(won), k) / math.comb(size, k) for won, _ in groups)
        for k in sorted({size, *(2**power for power in range(size.bit_length()))})
    }


def _mean(tasks: Tasks) -> float:
    return sum(total for total, _ in tasks) / sum(count for _, count in tasks)


def _effective_count(tasks: Tasks) -> float:
    """Kish's: the number of tasks, or less where some were played more often than others."""
    return sum(count for _, count in tasks) ** 2 / sum(count**2 for _, count in tasks)
