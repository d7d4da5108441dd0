"""What running an environment costs: to start, to step under each isolation, and to load a large task file."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from turngym.envs import EnvPool, Python, load_tasks

_ENV = f"{__file__}:Instant"


class Instant:
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict]:
        return "Guess.", {"choices": list("1234567")}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        return "Higher.", 0.0, False, False, {"choices": list("1234567"), "success": False}


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


async def _ms_a_step(pool: EnvPool, episodes: int, turns: int) -> tuple[float, float]:
    """The seconds until every episode has been reset, and the milliseconds of wall time for each step after that."""
    ready, times = asyncio.Barrier(episodes), [time.perf_counter()]

    async def play(seed: int) -> None:
        async with pool.lease(seed) as instance:
            await instance.reset(seed, None, 900)
            await ready.wait()
            times.append(time.perf_counter())
            for _ in range(turns):
                await instance.step("4", 300)

    await asyncio.gather(*map(play, range(episodes)))
    return times[1] - times[0], 1000 * (time.perf_counter() - times[1]) / (episodes * turns)


def _steps(name: str, env: str, isolation: Any) -> dict[str, float]:
    with EnvPool(env, isolation=isolation) as pool:
        start, many = asyncio.run(_ms_a_step(pool, 256, 8))
        alone = asyncio.run(_ms_a_step(pool, 1, 1000))[1]
    return {f"{name}: s to start 256": start, f"{name}: ms a step, of 256": many, f"{name}: ms a step, alone": alone}


def _task_files(folder: Path, rows: int = 10**6) -> dict[str, float]:
    import pyarrow.csv
    import pyarrow.parquet

    prompts = [f"A shop sells {n} apples, then {n % 97} more. How many does it sell in all?" for n in range(rows)]
    table = pyarrow.table({"prompt": prompts, "answer": [str(n + n % 97) for n in range(rows)]})
    pyarrow.csv.write_csv(table, folder / "tasks.csv")
    pyarrow.parquet.write_table(table, folder / "tasks.parquet")
    lines = [json.dumps(row) for row in table.to_pylist()]
    (folder / "tasks.jsonl").write_text("\n".join(lines))
    (folder / "tasks.json").write_text(f"[{','.join(lines)}]")
    del lines, prompts
    return {
        f"s to load a million rows of {path.suffix}": _seconds(lambda path=path: load_tasks(path)[rows - 1])
        for path in sorted(folder.iterdir())
    }


def measure() -> dict[str, float]:
    figures = _steps("thread", _ENV, "thread") | _steps("process", _ENV, "process")
    command = [sys.executable, "-m", "turngym.cli", "serve-env", _ENV, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            figures |= _steps("http", server.stdout.readline().split()[-1], "thread")
        finally:
            server.terminate()
    with tempfile.TemporaryDirectory() as folder:
        figures |= _task_files(Path(folder))
    python = Python()
    return figures | {"ms a call of the Python tool": 100 * _seconds(lambda: [python("6 * 7") for _ in range(10)])}


if __name__ == "__main__":
    print("\n".join(f"{value:8.3f}  {name}" for name, value in measure().items()))
