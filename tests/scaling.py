"""The demo game for a model that is trained from scratch in seconds, and processes that play it."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import tiny
import tomli_w
from tokenizers.pre_tokenizers import ByteLevel

ROOT = Path(__file__).parent.parent
GAME = f"{ROOT}/examples/guess_number.py:GuessNumber"
LEARNED = 0.9
"""Three guesses at random win 0.37 of the games. Any plan but bisection wins 6 in 7 at most."""

_LINES = ["Guess my number, from 1 to 7.".replace(" ", "Ġ"), "Higher.", "Lower."]
_TERSE = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}<|im_end|>{% endif %}{% endfor %}"
"""Without headers, which a model that starts from nothing would first have to learn to look past."""


def tokenizer():
    """Bytes, with a token for each of the game's lines."""
    merges = [(line[:end], line[end]) for line in _LINES for end in range(1, len(line))]
    made = tiny.tokenizer(template=_TERSE, merges=merges)
    made.backend_tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    return made


def model_folder(path, tied=False):
    """Heads are 32 wide, the least that vLLM serves."""
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4, "max_position_embeddings": 256}
    return tiny.folder(path, "llama", tokenizer(), tie_word_embeddings=tied, initializer_range=0.1, **shape)


def settings(model, folder, **changes):
    """The demo, with settings under which a model that starts from nothing learns it soonest."""
    return {
        "model": model,
        "env": GAME,
        "output_dir": str(folder),
        "steps": 40,
        "groups": 512,
        "group_size": 1,
        "dtype": "float32",
        "device": "cpu",
        "eval_interval": 0,
        "interaction": {"max_turns": 3},
        "algorithm": {"name": "rebn", "entropy_coef": 0.13, "gamma": 0.8, "minibatch_size": 64},
        "optimizer": {"lr": 5e-4, "schedule": "linear", "min_lr": 1e-4},
    } | changes


def config_file(path, values):
    path.write_text(tomli_w.dumps(values))
    return str(path)


def final_reward(metrics):
    reward = sum(line["reward/mean"] for line in metrics[-5:]) / 5
    print(f"reward {metrics[0]['reward/mean']:.2f} at first, {reward:.2f} in the last five steps")
    return reward


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


@contextlib.contextmanager
def running(*command, log, **environment):
    """A process that is gone afterwards, with all that it started."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"} | environment
    with open(log, "a") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
        process.wait()


def turngym(*arguments):
    return sys.executable, "-m", "turngym.cli", *arguments


def torchrun(*arguments, ranks=2):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address, *arguments
