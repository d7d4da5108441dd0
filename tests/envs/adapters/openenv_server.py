"""A guessing game on OpenEnv's own server. It runs in OpenEnv's venv: `python openenv_server.py SESSIONS str|int`."""

import socket
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, create_fastapi_app

FIELD = {"str": str, "int": int}[sys.argv[2]]


class Guess(Action):
    guess: FIELD


class Hint(Observation):
    hint: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = None

    def reset(self, seed=None, word="secret", **_):
        self.word = word
        return Hint(hint=f"seed {seed}")

    def step(self, action, **_):
        if action.guess == "crash":
            raise ZeroDivisionError("the game broke")
        won = str(action.guess) == self.word
        return Hint(hint="yes" if won else "no", reward=1.0 if won else None, done=won)


app = create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=int(sys.argv[1]))
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="critical")).run([listener])
