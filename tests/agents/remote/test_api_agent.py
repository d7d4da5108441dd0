"""The API agent against a server that says what each test needs. `test_vllm.py` has it play a real one."""

import email.utils
import threading
import time

import pytest
import scaling
from chat_server import recorded_pauses, says, serving
from games import Chatter, Recital
from training import trainer

from turngym.agents import load_agent
from turngym.cli.main import main
from turngym.envs import UsageError
from turngym.interactions import InteractionConfig, InteractionManager, Summary, read_episodes

KEY = "sk-not-a-real-key"


def play(url, env, groups=1, config=None, **options):
    manager = InteractionManager(load_agent("openai:m", base_url=url, **options), InteractionConfig(**config or {}))
    return manager.rollout(env, groups=groups)


@pytest.fixture
def pauses(monkeypatch):
    return recorded_pauses(monkeypatch)


def test_tool_calls_reach_the_environment_and_go_back_with_their_results():
    calls = [{"id": "a", "function": {"name": "add", "arguments": '{"x": 1}'}}]
    calls += [{"id": "b", "function": {"name": "add", "arguments": "{broken"}}]
    tools = [{"type": "function", "function": {"name": "add"}}]
    results = [{"role": "tool", "tool_call_id": id, "content": "2"} for id in "ab"]
    with serving(says(tool_calls=calls), says("Two.", reasoning_content="Hm.")) as (url, requests):
        [episode] = play(url, lambda: Recital([("Add.", {"tools": tools}), results, ""]))
    good, broken = episode.turns[0].tool_calls
    assert (good.id, good.arguments, good.error) == ("a", {"x": 1}, None)
    assert "not JSON" in broken.error
    assert (episode.turns[1].action, episode.turns[1].reasoning) == ("Two.", "Hm.")
    assert requests[1]["tools"] == tools
    assert requests[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"x": 1}'
    assert requests[1]["messages"][2:] == results
    assert Summary([episode]).metrics().items() >= {"tokens/read": 20, "tokens/sampled": 6}.items()


def test_choices_are_sent_as_a_constraint_and_an_illegal_reply_is_an_error():
    with serving(says('{"choice": "b"}'), says('{"choice": "c"}')) as (url, requests):
        [episode] = play(url, lambda: Chatter(info={"choices": ["a", "b"]}))
    assert requests[0]["response_format"]["json_schema"]["schema"]["properties"]["choice"]["enum"] == ["a", "b"]
    assert requests[1]["messages"][-2] == {"role": "assistant", "content": "b"}
    assert (episode.end, episode.reward) == ("error", None)
    assert "'c' is not one of the choices" in episode.error


def test_a_reply_of_deep_json_costs_its_episode():
    with serving(says("[" * 100_000)) as (url, _):
        [episode] = play(url, lambda: Chatter(info={"choices": ["a", "b"]}))
    assert "is not one of the choices" in episode.error


def test_every_turn_says_why_it_stopped():
    full = 400, {"error": {"code": "context_length_exceeded"}}, {}
    with serving(says("go</a> on"), says("cut", "length"), says("done"), full) as (url, _):
        [episode] = play(url, lambda: Chatter(9), config={"stop_sequences": ["</a>"]})
    expected = [("go</a>", "stop_sequence"), ("cut", "length"), ("done", "eos")]
    assert [(turn.action, turn.stop) for turn in episode.turns] == expected
    assert episode.end == "context_full"


def test_retries_wait_as_long_as_the_server_asks(pauses):
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    with serving((429, {}, {"Retry-After": "7"}), (503, {}, {"Retry-After": date}), says("ok")) as (url, _):
        [episode] = play(url, lambda: Chatter(1))
    assert episode.turns[0].action == "ok"
    assert pauses == [pytest.approx(7, abs=1), pytest.approx(90, abs=10)]


@pytest.mark.parametrize(
    ("answer", "attempts"), [((500, {}, {}), 6), ((429, {}, {"Retry-After": "1e9"}), 1), ((200, [], {}), 1)]
)
def test_a_server_that_gives_no_reply_costs_the_episode(pauses, answer, attempts):
    with serving(answer) as (url, requests):
        [episode] = play(url, Chatter)
    assert (episode.end, len(requests)) == ("error", attempts)


@pytest.mark.parametrize("info", [{}, {"choices": ["a", "b"]}])
def test_a_reply_that_spent_its_tokens_on_hidden_reasoning_is_not_played(info):
    with serving(says(None, "length")) as (url, requests):
        [episode] = play(url, lambda: Chatter(info=info))
    assert (episode.end, episode.reward, len(requests)) == ("max_response_length", 0, 1)
    assert episode.turns[0].usage == (10, 3)


@pytest.mark.parametrize(
    "answer",
    [
        says("Some of", "content_filter"),
        says("Some of", "error"),
        (400, {"error": {"code": "content_filter", "param": "prompt"}}, {}),
        (400, {"error": {"message": "Invalid 'messages[1].content' for these tools", "param": "messages"}}, {}),
    ],
)
def test_a_reply_that_was_filtered_or_broke_off_is_an_outage(answer):
    with serving(says("ok"), answer) as (url, _):
        [episode] = play(url, Chatter)
    assert (episode.end, episode.crashed, [turn.action for turn in episode.turns]) == ("error", False, ["ok"])


@pytest.mark.parametrize(
    ("status", "error", "message"),
    [
        (429, {"code": "insufficient_quota"}, "quota .* is spent"),
        (402, {"message": "Pay first"}, "quota .* is spent"),
        (400, {"message": "Unsupported value", "param": "max_completion_tokens"}, "refused a parameter"),
        (400, 'Unknown name "seed": Cannot find field.', "refused a parameter"),
        (422, {"message": "Extra inputs are not permitted"}, "refused a parameter"),
        (307, {}, "refused with HTTP 307"),
    ],
)
def test_what_would_fail_every_request_stops_the_run_at_once(status, error, message):
    refusal = status, {"error": error}, {"Location": "/elsewhere"}
    with serving(says("ok"), refusal) as (url, requests), pytest.raises(UsageError, match=message):
        play(url, Chatter)
    assert len(requests) == 2


def test_a_request_holds_the_reasoning_effort_and_extra_fields(monkeypatch):
    monkeypatch.setenv("MY_USER", "me")
    extra = {"thinking": {"budget": 0}, "store": False, "seed": "", "user": "${env:MY_USER}"}
    with serving(says("ok")) as (url, requests):
        play(url, lambda: Chatter(1))
        play(url, lambda: Chatter(1), reasoning_effort="low", extra_body=extra)
        with pytest.raises(UsageError, match="cannot set stream"):
            play(url, Chatter, extra_body={"stream": True})
    plain, changed = requests
    assert "seed" in plain and "reasoning_effort" not in plain and "seed" not in changed
    assert [changed[key] for key in ("reasoning_effort", "thinking", "store", "user")] == [
        "low",
        {"budget": 0},
        False,
        "me",
    ]


def test_requests_keep_to_the_cap():
    together, counts, live = threading.Barrier(3, timeout=20), [], []

    def answer():
        live.append(None)
        together.wait()
        time.sleep(0.02)
        counts.append(len(live))
        live.pop()
        return says("ok")

    with serving(answer) as (url, _):
        play(url, lambda: Chatter(1), groups=12, max_requests=3)
    assert (len(counts), max(counts)) == (12, 3)


def test_a_key_goes_only_where_it_is_meant_to(monkeypatch):
    for name in "OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID":
        monkeypatch.setenv(name, KEY)
    with serving(says("ok")) as (url, requests):
        play(url, lambda: Chatter(1))
        play(url, lambda: Chatter(1), api_key_env="OPENAI_API_KEY")
        with pytest.raises(UsageError, match="environment variable") as refusal:
            play(url, Chatter, api_key_env=KEY)
    assert [request["key"] for request in requests] == [None, f"Bearer {KEY}"]
    assert KEY not in str(refusal.value) + str(requests[0]["headers"])


def test_a_key_that_the_server_echoes_reaches_no_file_or_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MY_KEY", KEY)
    for status, code in (400, 1), (401, 2):
        with serving((status, {"error": f"bad key {KEY}"}, {})) as (url, _):
            flags = f"--model openai:m --base-url {url} --api-key-env MY_KEY --groups 1 --group-size 1".split()
            assert main(["rollout", *flags, "--env", scaling.GAME, "--output-dir", f"{tmp_path}/{status}"]) == code
    written = "".join([*capsys.readouterr(), *(file.read_text() for file in tmp_path.rglob("*.*"))])
    assert "bad key" in written
    assert KEY not in written


def test_an_api_that_is_not_there_stops_the_rollout():
    with serving() as (url, _):
        pass
    with pytest.raises(UsageError, match="cannot reach"):
        play(url, Chatter)


def test_its_episodes_train_by_sft_and_not_on_policy(tmp_path):
    played = tmp_path / "played"
    with serving(says("red")) as (url, _):
        play(url, Chatter, groups=8, config={"output_dir": played})
    assert next(read_episodes(played)).turns[0].usage == (10, 3)
    metrics = trainer(tmp_path / "sft", algorithm="sft", data=str(played), env=None, steps=3).learn()
    assert metrics[-1]["loss"] < metrics[0]["loss"]
    with pytest.raises(UsageError, match="`data` for sft"):
        trainer(tmp_path / "grpo", mode="train", buffer={"source": str(played)})
    with pytest.raises(UsageError, match="no weights to train"):
        trainer(tmp_path / "grpo", model="openai:m", base_url=url)
