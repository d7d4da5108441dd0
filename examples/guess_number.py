"""Find a number from 1 to 7 in three guesses. Only bisection always wins; guessing blindly wins about 40%."""

import gymnasium


class GuessNumber(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.secret = int(self.np_random.integers(1, 8))
        return "Guess my number, from 1 to 7.", {"choices": list("1234567")}

    def step(self, action):
        won = int(action) == self.secret
        hint = "Correct." if won else "Higher." if int(action) < self.secret else "Lower."
        return hint, float(won), won, False, {"choices": list("1234567"), "success": won}
