"""Real vLLM servers, on a model that is trained from scratch."""

import contextlib
import os
import signal
import socket
import threading
from pathlib import Path

import httpx
import psutil
import pytest
import scaling
from games import Chatter
from scaling import running, turngym, until

from turngym.agents import load_agent
from turngym.envs import UsageError
from turngym.interactions import InteractionConfig, InteractionManager, read_episodes
from turngym.rl import TrainConfig, Trainer, evaluate

PYTHON = str(scaling.ROOT / ".venv-vllm/bin/python")
ARGUMENTS = "--enforce-eager --block-size 32"
ON_CPU = {"OMP_NUM_THREADS": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_CPU_KVCACHE_SPACE": "1"}
ON_CPU |= {"TORCHDYNAMO_DISABLE": "1"}  # or its sampler is compiled, which takes longer than the tests
ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
OWN = {"python": PYTHON, "args": ARGUMENTS}
SHORT = {"steps": 3, "groups": 2, "group_size": 4}


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    for name, value in (ON_CPU | ON_LOOPBACK).items():
        monkeypatch.setenv(name, value)


@contextlib.contextmanager
def serving(model, *more):
    """As a user would start it."""
    assert Path(PYTHON).exists(), "vLLM is not installed; `make test-all` installs it"
    port, log = scaling.free_port(), Path(model).with_name("log")
    command = [PYTHON, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", model, *ARGUMENTS.split(), *more]
    command += ["--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--logprobs-mode", "processed_logprobs"]
    switches = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with running(*command, "--disable-uvicorn-access-log", log=log, **switches, **ON_CPU, **ON_LOOPBACK) as process:
        until(lambda: process.poll() is not None or "startup complete" in log.read_text(), 900)
        assert process.poll() is None, log.read_text()
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def relay(url, requests, hang=False):
    """A second address of a server, which dies or falls silent in the middle of its answer to a later completion."""
    seen, syncs, listener = [], [], socket.create_server(("127.0.0.1", 0))

    def pass_on(client):
        with (
            client,
            socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as server,
            contextlib.suppress(OSError),
        ):
            request = client.recv(1 << 16)
            while b"POST" in request[:4] and not request.endswith(b"}"):
                request += client.recv(1 << 16)
            server.sendall(request)
            seen.extend([request] * (b"return_token_ids" in request))
            syncs.extend([request] * request.startswith(b"GET /v1/models"))
            answer = server.makefile("rb").read()
            client.sendall(answer if len(seen) < requests else answer[:-20])
            if hang and len(seen) >= requests:
                client.recv(1)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=pass_on, args=listener.accept()[:1], daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    with listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", seen, syncs


def trainer(model, folder, vllm, logit_mask=None, **changes):
    config = TrainConfig(**scaling.settings(model, folder, backend="vllm", vllm=vllm, **changes))
    made = Trainer(config, logit_mask=logit_mask)
    made.observers.clear()
    return made


def largest_gap(metrics):
    assert all(line["grad_norm"] > 0 for line in metrics)
    print("logprob_gap", gap := max(line["logprob_gap"] for line in metrics))
    return gap


def own_servers():
    children = psutil.Process().children(recursive=True)
    return [each for each in children if each.status() != "zombie" and "--uds" in each.cmdline()]


@pytest.fixture(scope="class")
def model(tmp_path_factory):
    return scaling.model_folder(tmp_path_factory.mktemp("served") / "model")


@pytest.fixture(scope="class")
def url(model):
    with serving(model, "--enable-lora") as url:
        yield url


@pytest.fixture
def fresh(model, url):
    """The server with the weights that it started with."""
    reload = {"method": "reload_weights", "kwargs": {"weights_path": model}}
    httpx.post(f"{url}/collective_rpc", json=reload, timeout=60).raise_for_status()
    return url


@pytest.mark.slow
class TestAServerAtAnAddress:
    @pytest.mark.parametrize("offset", [0, 1])
    def test_the_demo_is_learned_in_step_and_one_step_stale(self, model, url, tmp_path, offset):
        metrics = trainer(model, tmp_path, {"urls": [url]}, sync_offset=offset).learn()
        assert scaling.final_reward(metrics) > scaling.LEARNED
        assert metrics[-1]["staleness/max"] == 1 if offset else largest_gap(metrics) < 1e-3

    @pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1.5, "top_p": 0.8, "top_k": 150}])
    def test_choices_give_the_episodes_of_the_built_in_sampler(self, model, url, tmp_path, sampling):
        """More tokens are legal than one request can score."""
        choices = [chr(code) + tail for code in (*range(33, 127), *range(0x100, 0xD800, 64)) for tail in ("", "x")]
        game = {"env": lambda: Chatter(2, info={"choices": choices}), "eval": {"groups": 8, **sampling}}
        made = trainer(model, tmp_path, {"urls": [url]}, **game)
        made.evaluate(tmp_path / "served")
        made.evaluator.run(made.agent, made.learner.heads, 0, tmp_path / "own")
        served, own = ({each.id: each for each in read_episodes(tmp_path / run)} for run in ("served", "own"))
        assert len(served) == 8
        for name, [sequence] in ((name, each.sequences) for name, each in served.items()):
            assert max(map(len, sequence.legal.values())) > 128
            assert sequence.tokens == own[name].sequences[0].tokens
            assert sequence.logprobs == pytest.approx(own[name].sequences[0].logprobs, abs=1e-4)

    def test_episodes_that_stand_at_the_same_choice_share_a_request(self, model, url, tmp_path):
        with relay(url, 1000) as (counted, seen, _):
            trainer(model, tmp_path, {"urls": [counted]}, steps=1, interaction={"max_turns": 1}).learn()
        assert len(seen) == 1
        assert len({each.turns[0].action for each in read_episodes(tmp_path)}) > 3

    def test_adapters_are_synced(self, model, fresh, tmp_path):
        made = trainer(model, tmp_path, {"urls": [fresh]}, lora={"r": 4}, optimizer={"lr": 3e-2}, **SHORT)
        assert largest_gap(made.learn()) < 1e-3

    def test_a_server_with_another_model_under_the_adapters_is_refused(self, fresh, tmp_path):
        other = scaling.model_folder(tmp_path / "other", tied=True)
        with pytest.raises(UsageError, match="does not hold the trainer's weights"):
            trainer(other, tmp_path / "run", {"urls": [fresh]}, lora={"r": 4}, **SHORT).learn()

    def test_free_text_stops_for_each_reason_and_repeats_with_its_seed(self, model, url, tmp_path):
        interaction = {"max_response_length": 24, "stop_sequences": list("abcde"), "temperature": 1.7}
        settings = SHORT | {"env": Chatter, "interaction": interaction, "groups": 12, "steps": 2}
        assert largest_gap(trainer(model, tmp_path / "a", {"urls": [url]}, **settings).learn()) < 1e-3
        trainer(model, tmp_path / "b", {"urls": [url]}, **settings | {"steps": 1}).learn()
        first, second = (
            {each.id: each.turns for each in read_episodes(tmp_path / run) if each.step == 1} for run in "ab"
        )
        assert first == second
        assert len({turns[0].action for turns in first.values()}) > 40
        turns = [turn for turns in first.values() for turn in turns]
        assert {turn.stop for turn in turns} == {"eos", "length", "stop_sequence"}
        for turn in turns:
            assert not set(turn.action[:-1]) & set("abcde")

    def test_a_logit_mask_is_kept_to(self, model, url, tmp_path):
        size = len(scaling.tokenizer())
        mask = [[row % 2 == 1 and column % 3 > 0 for column in range(size)] for row in range(size)]
        settings = SHORT | {"env": Chatter, "interaction": {"max_response_length": 5}, "steps": 1}
        assert largest_gap(trainer(model, tmp_path, {"urls": [url]}, mask, **settings).learn()) < 1e-3
        for sequence in (sequence for episode in read_episodes(tmp_path) for sequence in episode.sequences):
            pairs = zip(sequence.tokens, sequence.tokens[1:], sequence.mask[1:], strict=False)
            assert not any(sampled and mask[before][token] for before, token, sampled in pairs)

    @pytest.mark.parametrize("hang", [False, True])
    def test_a_server_that_fails_mid_step_costs_a_retry_on_another(self, model, url, tmp_path, hang):
        trainer(model, tmp_path / "calm", {"urls": [url]}, steps=2, groups=64).learn()
        with relay(url, 6, hang) as (second, seen, syncs), pytest.warns(UserWarning, match="going on with the other"):
            trainer(model, tmp_path / "cut", {"urls": [second, url], "timeout": 20}, steps=2, groups=64).learn()
        calm, cut = ({each.id: each.messages for each in read_episodes(tmp_path / run)} for run in ("calm", "cut"))
        assert len(seen) >= 6
        assert cut == calm
        assert len(syncs) == (1 if hang else 2)

    def test_a_server_that_has_lost_its_weights_samples_nothing(self, model, url, tmp_path):
        made = trainer(model, tmp_path, {"urls": [url]}, eval={"groups": 2}, **SHORT)
        made.evaluate()
        httpx.post(f"{url}/update_weight_version", json={"new_version": "default"}).raise_for_status()
        threading.Event().wait(2.5)  # less than any restart takes
        with pytest.raises(ConnectionError, match="it restarted, or serves another run"):
            made.evaluate()

    def test_evaluation_gives_the_server_the_model_that_it_names(self, url, tmp_path):
        other = scaling.model_folder(tmp_path / "other", tied=True)
        settings = {"model": other, "env": scaling.GAME, "dtype": "float32", "groups": 16}
        settings |= {"eval": {"temperature": 0}, "interaction": {"max_turns": 3}}
        assert evaluate(**settings, backend="vllm", vllm={"urls": [url]}) == evaluate(**settings)

    def test_an_api_agent_plays(self, model, fresh):
        agent = load_agent(f"openai:{model}", base_url=f"{fresh}/v1")
        manager = InteractionManager(agent, InteractionConfig(max_turns=2, max_response_length=100))
        episodes = manager.rollout(scaling.GAME, groups=4, seed=0)
        assert [episode.error for episode in episodes] == [None] * 4
        assert all(turn.action in list("1234567") and min(turn.usage) > 0 for each in episodes for turn in each.turns)
        [endless] = InteractionManager(agent, InteractionConfig(max_response_length=30)).rollout(lambda: Chatter(50))
        assert endless.end == "context_full"


@pytest.mark.slow
def test_a_server_at_an_address_follows_tied_embeddings(tmp_path):
    model = scaling.model_folder(tmp_path / "model", tied=True)
    with serving(model) as url:
        metrics = trainer(model, tmp_path / "run", {"urls": [url]}, **SHORT).learn()
    assert largest_gap(metrics) < 1e-3


@pytest.mark.slow
def test_own_servers_follow_tied_embeddings_and_one_stands_in_for_another_until_none_is_left(tmp_path):
    model, metrics = scaling.model_folder(tmp_path / "model", tied=True), []

    class Deadly(Chatter):
        def step(self, action):
            if len(metrics) in (1, 3):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(made.source.sync.agent.sampler.servers[len(metrics) // 2].process.pid, signal.SIGKILL)
            return super().step(action)

    settings = SHORT | {"steps": 4, "env": Deadly, "interaction": {"max_response_length": 20}}
    made = trainer(model, tmp_path / "run", OWN | {"devices": ["0", "1"]}, **settings)
    with pytest.raises(ConnectionError, match="no vLLM server is left"), pytest.warns(match="going on with the other"):
        made.learn(metrics.append)
    assert largest_gap(metrics) < 1e-3
    assert [line["episodes"] for line in metrics] == [8] * 3
    assert [path.name for path in made.folder.checkpoints()] == ["step-000003"]
    assert not [episode for episode in read_episodes(tmp_path / "run") if episode.failed]
    assert not list(tmp_path.glob("run/*.partial"))


@pytest.mark.slow
def test_an_own_server_serves_sharded_adapters_in_bfloat16_and_ends_with_killed_ranks(tmp_path):
    model, run, log = scaling.model_folder(tmp_path / "model"), tmp_path / "run", tmp_path / "log"
    changes = {"backend": "vllm", "vllm": OWN, "lora": {"r": 4}, "dtype": "bfloat16", "shard": True, "sync_offset": 1}
    file = scaling.config_file(tmp_path / "run.toml", scaling.settings(model, run, groups=2, steps=999, **changes))
    with running(*scaling.torchrun("-m", "turngym.cli", "train", file), log=log) as process:
        until(lambda: process.poll() is not None or (run / "episodes/step-000004.jsonl").exists(), 900)
        assert process.poll() is None, log.read_text()
        assert own_servers()
        started = psutil.Process(process.pid).children(recursive=True)
        for rank in psutil.Process(process.pid).children():
            rank.kill()
        until(lambda: all(not each.is_running() or each.status() == "zombie" for each in started), 60)


@pytest.mark.slow
def test_a_rollout_starts_a_server_on_the_named_model(tmp_path):
    flags = ["--model", scaling.model_folder(tmp_path / "model"), "--env", scaling.GAME, "--groups", 2]
    flags += ["--backend", "vllm", "--vllm.python", PYTHON, f"--vllm.args={ARGUMENTS}", "--interaction.max-turns", 3]
    with running(*turngym("rollout", *flags, "--output-dir", tmp_path / "out"), log=tmp_path / "log") as process:
        assert process.wait(900) == 0, (tmp_path / "log").read_text()
    assert [episode.failed for episode in read_episodes(tmp_path / "out")] == [False] * 16


def test_a_missing_vllm_and_a_missing_server_are_named(tmp_path):
    model = scaling.model_folder(tmp_path / "model")
    with pytest.raises(UsageError, match="pip install 'vllm>="):
        trainer(model, tmp_path / "a", {"python": os.devnull + "/python"}, **SHORT).learn()
    with socket.socket() as unused, pytest.raises(ConnectionError, match="is down"):
        unused.bind(("127.0.0.1", 0))
        trainer(model, tmp_path / "b", {"urls": [f"http://127.0.0.1:{unused.getsockname()[1]}"]}, **SHORT).learn()
