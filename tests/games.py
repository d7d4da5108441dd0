"""Small environments for the tests of agents and of the manager."""

import gymnasium


class Chatter(gymnasium.Env):
    """Answers anything with text of uneven length. `info` is added to every step's."""

    def __init__(self, turns=3, info=None, observation=None, reward=1.0):
        self.turns, self.info, self.observation, self.reward = turns, info or {}, observation, reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.turns
        return f"Task {'x' * int(self.np_random.integers(1, 9))}", {"system": "Be brief.", **self.info}

    def step(self, action):
        self.left -= 1
        observation = self.observation or "more" + "!" * (len(action) % 5)
        return observation, self.reward, not self.left, False, dict(self.info)


class Recital(gymnasium.Env):
    """Gives the listed observations, each alone or with its info, and ends on the last."""

    def __init__(self, steps):
        self.steps = [step if isinstance(step, tuple) else (step, {}) for step in steps]

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return self.steps[0]

    def step(self, action):
        self.at += 1
        observation, info = self.steps[self.at]
        return observation, float(self.at), self.at == len(self.steps) - 1, False, info
