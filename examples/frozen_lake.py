"""FrozenLake with a new map for each seed. No map that evaluation plays is ever trained on."""

import zlib

from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map

from turngym.envs import FIRST_EVALUATION_SEED, AsText


class Lake(FrozenLakeEnv):
    def __init__(self, size, frozen, is_slippery):
        super().__init__(is_slippery=is_slippery)
        self.size, self.frozen, self.is_slippery = size, frozen, is_slippery

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # A small lake has few maps, so other seeds alone would not keep them apart.
        for _ in range(1000):
            rows = generate_random_map(self.size, self.frozen, seed=int(self.np_random.integers(2**31)))
            if (zlib.crc32("".join(rows).encode()) % 5 == 0) == ((seed or 0) >= FIRST_EVALUATION_SEED):
                super().__init__(desc=rows, is_slippery=self.is_slippery)
                return super().reset()
        raise ValueError("these settings give too few different maps")


class RandomLake(AsText):
    def __init__(self, size=4, frozen=0.8, is_slippery=False, history=False):
        lake = Lake(size, frozen, is_slippery)
        lake.reset(seed=0)
        super().__init__(lake, history=history)
