"""Runs for the viewer to show, and a server for them."""

import contextlib
import json

import httpx

from turngym.envs.support.background import settle
from turngym.interactions import Episode, EpisodeWriter, Turn
from turngym.interactions.files import step_file
from turngym.interactions.viewer import ViewServer, open_runs

HOSTILE = "</script><img src=x onerror=window.hit=1><!--[bold red]$x$ {data}\x1b]0;title\x07\x1b[2J\u202e"
TAMED = r"</script><img src=x onerror=window.hit=1><!--[bold red]$x$ {data}\x1b]0;title\x07\x1b[2J\u202e"


def episode(step, group=0, member=0, reward=1.0, reply="4", **fields):
    messages = [{"role": "user", "content": f"Task {group}"}, {"role": "assistant", "content": reply}]
    turns = [Turn(reply, reward or 0.0, message=1)]
    fields = {"env": "game", "messages": messages, "turns": turns} | fields
    return Episode(f"{step}-{group}-{member}", step, group, reward=reward, **fields)


def write(folder, episodes, metrics=()):
    for each in episodes:
        with EpisodeWriter(step_file(folder, each.step)) as writer:
            writer.write(each)
    with open(folder / "metrics.jsonl", "a") as file:
        file.writelines(json.dumps(line) + "\n" for line in metrics)
    return folder


def mixed():
    """Four steps of four groups of four. Rewards are 0, 0.25, 0.5 and None; odd groups play another game."""
    return [
        episode(
            step,
            group,
            member,
            None if member == 3 else member / 4,
            "The NÉEDLE's 100%" if (group, member) == (2, 1) else "hay",
            env=["game", "other"][group % 2],
            end=["terminated", "max_turns", "terminated", "error"][member],
        )
        for step in range(1, 5)
        for group in range(4)
        for member in range(4)
    ]


FILTERS = [
    ({}, 64),
    ({"first": 2, "last": 3}, 32),
    ({"high": 0}, 16),
    ({"low": 0.25}, 32),
    ({"text": "néedle's"}, 4),
    ({"end": "error"}, 16),
    ({"text": "%"}, 4),
    ({"env": "other", "first": 4}, 8),
    ({"text": "' OR 1 --"}, 0),
]
"""With how many of `mixed()` each matches. Neighbours differ, so that a stale page cannot pass."""


@contextlib.contextmanager
def serving(*folders, **options):
    server = settle(ViewServer(open_runs(folders), **options).__aenter__())
    try:
        yield server.url
    finally:
        settle(server.__aexit__())


@contextlib.contextmanager
def calling(folder):
    """A function that makes the page's calls about one run, after looking for changes as the page does."""
    with serving(folder) as url, httpx.Client(base_url=url, trust_env=False, verify=False) as http:

        def call(name, **query):
            (run,) = http.post("/api/runs", json={}).json()
            return run if name == "runs" else http.post(f"/api/{name}", json={"run": run["name"], **query}).json()

        yield call
