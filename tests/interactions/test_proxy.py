import json
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import tiny
from speaking import speaker
from training import lines

from turngym.cli.main import main
from turngym.envs import UsageError
from turngym.interactions import InteractionConfig, InteractionManager, read_episodes
from turngym.interactions.proxy import Proxy

WORKER = Path(__file__).parents[2] / "examples/proxy_worker.py"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def start():
    """Starts a rollout behind a proxy. Gives a client of the proxy, and the future episodes."""

    def start(token=None, timeout=300, config=None, **options):
        proxy = stack.enter_context(Proxy(token=token, timeout=timeout))
        manager = InteractionManager(speaker(["Hi"]), InteractionConfig(reset_timeout=30, **config or {}))
        http = stack.enter_context(httpx.Client(base_url=proxy.url, trust_env=False, verify=False, timeout=30))
        return http, threads.submit(manager.rollout, proxy.environment, seed=0, **options)

    with ThreadPoolExecutor() as threads, ExitStack() as stack:
        yield start


def test_workers_take_a_groups_episodes_play_them_and_give_rewards(start):
    http, episodes = start(groups=2, group_size=2, tasks=[{"n": 0}, {"n": 1}])
    taken = [http.post("/v1/episodes", json={}).json() for _ in range(4)]
    for each in taken:
        completion = http.post(f"{each['base_url']}/chat/completions", json=HELLO).json()
        assert completion["choices"][0]["message"]["content"] == "Hi"
        assert http.post(f"{each['base_url']}/reward", json={"reward": "1"}).status_code == 400
        verdict = {"reward": each["task"]["n"], "success": True, "seen": each["seed"]}
        assert [http.post(f"{each['base_url']}/reward", json=verdict).status_code for _ in "12"] == [200, 410]
    for episode in episodes.result():
        assert (episode.reward, episode.success, episode.turns[0].info["seen"]) == (
            episode.task["n"],
            True,
            episode.seed,
        )
        assert sum(episode.sequences[0].mask) == 3
    assert http.post(f"{taken[0]['base_url']}/chat/completions", json=HELLO).status_code == 410


def test_a_worker_that_fails_costs_one_episode(start):
    http, episodes = start(config={"batch_size": 1}, groups=2)
    for verdict in {"reward": None, "error": "disk full"}, {"reward": 1}:
        address = http.post("/v1/episodes", json={}).json()["base_url"]
        http.post(f"{address}/chat/completions", json=HELLO)
        http.post(f"{address}/reward", json=verdict)
    assert [episode.reward for episode in episodes.result()] == [None, 1] and "disk full" in episodes.result()[0].error


def test_a_request_over_the_limit_is_refused_by_name_and_the_episode_goes_on(start):
    http, episodes = start()
    address = http.post("/v1/episodes", json={}).json()["base_url"]
    body = json.dumps({"messages": [{"role": "user", "content": "x" * 2**25}]}).encode()
    request = urllib.request.Request(f"{address}/chat/completions", body, {"Content-Type": "application/json"})
    with pytest.raises(urllib.error.HTTPError) as refused:  # This client sends all of a body before it reads.
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30)
    with refused.value as answer:
        assert answer.code == 413 and "over the limit of 16 MiB" in json.load(answer)["error"]["message"]
    http.post(f"{address}/chat/completions", json=HELLO)
    http.post(f"{address}/reward", json={"reward": 1})
    assert episodes.result()[0].reward == 1


def test_a_worker_that_vanishes_times_out_before_or_after_its_first_request(start):
    http, episodes = start(timeout=0.3, config={"env_timeout": 0.3}, groups=2)
    http.post("/v1/episodes", json={})
    http.post(http.post("/v1/episodes", json={}).json()["base_url"] + "/chat/completions", json=HELLO)
    assert [episode.end for episode in episodes.result()] == ["timeout", "timeout"]


def test_a_worker_that_stops_waiting_takes_no_episode_and_the_end_is_announced():
    with ThreadPoolExecutor() as threads, httpx.Client(trust_env=False, verify=False, timeout=30) as http:
        with Proxy() as proxy:
            with pytest.raises(httpx.ReadTimeout):
                http.post(f"{proxy.url}/v1/episodes", json={}, timeout=0.1)
            episodes = threads.submit(InteractionManager(speaker(["Hi"])).rollout, proxy.environment)
            address = http.post(f"{proxy.url}/v1/episodes", json={}).json()["base_url"]
            http.post(f"{address}/chat/completions", json=HELLO)
            http.post(f"{address}/reward", json={"reward": 1})
            assert episodes.result()[0].reward == 1
            late = threads.submit(http.post, f"{proxy.url}/v1/episodes", json={})
            time.sleep(0.2)
        assert late.result().status_code == 410


def test_the_proxy_checks_host_and_needs_a_token_beyond_loopback(start):
    with pytest.raises(UsageError, match="TURNGYM_PROXY_TOKEN"):
        Proxy("0.0.0.0")
    with Proxy() as proxy:
        elsewhere = {"headers": {"host": "example.invalid"}, "trust_env": False, "verify": False}
        assert httpx.post(f"{proxy.url}/v1/episodes", json={}, **elsewhere).status_code == 403
    http, episodes = start(token="key")
    assert http.post("/v1/episodes", json={}).status_code == 401
    key = {"authorization": "Bearer key"}
    address = http.post("/v1/episodes", json={}, headers=key).json()["base_url"]
    for path, body in ("chat/completions", HELLO), ("reward", {"reward": 1}):
        assert [http.post(f"{address}/{path}", json=body, headers=given).status_code for given in ({}, key)] == [
            401,
            200,
        ]
    assert episodes.result()[0].reward == 1


@pytest.mark.parametrize("trains", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_command_records_or_trains_on_an_agent_in_another_process(tmp_path, capsys, monkeypatch, trains):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def work():
        said = ""
        for _ in range(3000):
            if url := re.search(r"http://\S+(?=\n)", said := said + capsys.readouterr().out):
                return subprocess.run([sys.executable, WORKER, url[0]], timeout=120)
            time.sleep(0.01)

    model, out = tiny.folder(tmp_path / "model"), tmp_path / "out"
    line = f"proxy --port 0 --model {model} --dtype float32 --groups 2 --group-size 3 --output-dir {out}"
    with ThreadPoolExecutor() as threads:
        threads.submit(work)
        assert main(line.split() + ["--train", "--steps", "2", "--eval-interval", "0"] * trains) == 0
    assert [episode.end for episode in read_episodes(out)] == ["terminated"] * 6 * (1 + trains)
    assert not trains or [line["step"] for line in lines(out / "metrics.jsonl")] == [1, 2]
    assert main([*line.split(), "--env", "x"]) == 2
