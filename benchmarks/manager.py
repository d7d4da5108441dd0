"""What the interaction manager itself costs: with an instant agent, with slow environments, with many choices."""

import json
import random
import time
from typing import Any

import gymnasium

from turngym.agents import ScriptedAgent, load_agent
from turngym.interactions import InteractionConfig, InteractionManager

from .models import folder, spell


class _Waiting(gymnasium.Env):
    """Never ends. With `longest`, each step blocks for an uneven time of up to that many seconds."""

    def __init__(self, longest: float = 0.0, choices: list[str] | None = None) -> None:
        self.longest, self.info = longest, {"choices": choices} if choices else {}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict]:
        self.random = random.Random(seed)
        return self._observation(), self.info

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        slept = self.longest * self.random.random() ** 3
        if slept:
            time.sleep(slept)
        return self._observation(), slept, False, False, self.info

    def _observation(self) -> str:
        return spell(self.random.choices(range(100, 40000), k=8))


def _play(agent: Any, turns: int, episodes: int, **env_args: Any) -> tuple[float, float]:
    """The seconds of a rollout after a short one to warm up, and the longest that one of its episodes slept."""
    manager = InteractionManager(agent, InteractionConfig(max_turns=turns))
    manager.rollout(_Waiting, groups=2, group_size=1, seed=0, env_args=env_args | {"longest": 0.0})
    start = time.perf_counter()
    played = manager.rollout(_Waiting, groups=episodes, group_size=1, seed=1, env_args=env_args)
    seconds = time.perf_counter() - start
    if any(len(episode.turns) != turns for episode in played):
        raise RuntimeError("an episode ended early")
    return seconds, max(episode.reward or 0.0 for episode in played)


def measure() -> dict[str, float]:
    instant = ScriptedAgent(lambda request: "north")
    figures = {"turns a second, with an instant agent": 512 * 40 / _play(instant, 40, 512)[0]}
    seconds, slowest = _play(instant, 8, 256, longest=0.5)
    figures["rollout over its slowest episode, of 256 that sleep"] = seconds / slowest
    model = load_agent(folder("smollm2-135m", chat=True), trainable=False)
    for name, choices in {
        "5 choices of one token": [spell([100 + n]) for n in range(5)],
        "5,000 choices of one token": [spell([100 + n]) for n in range(5000)],
        "5,000 choices of four tokens": [spell(100 + int(digit) for digit in f"{n:04}") for n in range(5000)],
    }.items():
        figures[f"ms a turn, with {name}"] = 1000 * _play(model, 4, 32, choices=choices)[0] / (4 * 32)
    return figures


if __name__ == "__main__":
    print("\n" + json.dumps(measure()))
