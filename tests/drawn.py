"""A game that moves to processes. They import its module, which therefore does not import torch."""

import os
import random
import time

import gymnasium


class Drawn(gymnasium.Env):
    """Draws its task from the global generator, and takes an uneven time over each step."""

    def reset(self, *, seed=None, options=None):
        random.seed(seed)
        time.sleep(0.001)
        return f"{random.random():.6f}", {"options": options}

    def step(self, action):
        time.sleep(os.urandom(1)[0] / 50_000)
        return "on", 0.0, False, False, {}
