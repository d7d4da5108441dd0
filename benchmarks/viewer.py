"""Times `turngym view` on a run of 100,000 episodes, in Chromium:  python -m benchmarks.viewer FOLDER

The run is written into FOLDER unless it is there already. Its episodes have 2 KB of text and 500 tokens each.
"""

import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

from playwright.sync_api import sync_playwright

from turngym.agents import TokenSequence
from turngym.interactions import Episode, Turn
from turngym.interactions.files import step_file, to_line
from turngym.interactions.viewer.index import FILE

STEPS, GROUPS, GROUP_SIZE = 400, 25, 10
FILTERS = [
    {},
    {"first": 100, "last": 300},
    {"low": 0.5, "sort": "best"},
    {"end": "max_turns", "env": "game"},
    {"text": "the"},
    {"text": "the needle in no episode"},
]


def write_run(folder: Path) -> None:
    chance, words = random.Random(0), (__doc__ or "").lower().split()
    prose = " ".join(chance.choices(words, k=100_000))
    sequence = TokenSequence(chance.choices(range(50_000), k=500), [0, 1] * 250, [0, -0.731] * 250, [-1, 0] * 250)
    tokens = to_line(Episode(sequences=[sequence])).rpartition('"sequences":')[2]  # the same for all, to save time
    step_file(folder, 0).parent.mkdir(parents=True)
    with open(folder / "metrics.jsonl", "w") as metrics:
        for step in range(1, STEPS + 1):
            print(json.dumps({"step": step} | {f"metric/{n}": chance.random() for n in range(30)}), file=metrics)
            with open(step_file(folder, step), "w") as file:
                for at in range(GROUPS * GROUP_SIZE):
                    texts = [prose[start : start + 340] for start in chance.choices(range(len(prose) - 340), k=6)]
                    episode = Episode(f"{step}-{at}", step, at // GROUP_SIZE, "game", reward=chance.random())
                    episode.end = chance.choice(["terminated", "max_turns"])
                    episode.messages = [
                        {"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)
                    ]
                    episode.turns = [Turn(text) for text in texts[1::2]]
                    print(to_line(episode).removesuffix("[]}") + tokens, file=file)


@contextmanager
def viewer(folder: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "turngym.cli", "view", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def main(folder: Path) -> None:
    if not folder.exists():
        write_run(folder)
    (folder / FILE).unlink(missing_ok=True)
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline]).new_page()
        for title in "first opening, with indexing", "opening", "opening", "opening":
            start = time.perf_counter()
            with viewer(folder) as url:
                served = time.perf_counter() - start
                page.goto(url)
                page.wait_for_function("() => document.querySelector('canvas')")
                print(f"{title}: {time.perf_counter() - start:.2f} s to curves ({served:.2f} s to serve)")
        with viewer(folder) as url:
            for query in FILTERS:
                page.goto("about:blank")
                start = time.perf_counter()
                page.goto(f"{url}/#episodes?{urlencode(query)}")
                found = page.wait_for_function("() => document.querySelector('#count')?.textContent").json_value()
                print(f"{query}: {found} in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
