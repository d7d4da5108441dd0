import random

import httpx
import pytest
import tiny
import training
from speaking import recite, speaker
from viewing import FILTERS, calling, episode, mixed, serving, write

from turngym.agents.chat.chat import Chat
from turngym.envs import UsageError
from turngym.interactions import read_episodes
from turngym.interactions.files import step_file, to_line
from turngym.interactions.viewer import ViewServer, open_runs

FIRST = {"file": "episodes/step-000001.jsonl", "line": 1}


def ids(call, **query):
    return [row["id"] for row in call("episodes", **query)["rows"]]


def test_episodes_are_filtered_sorted_and_paged(tmp_path):
    with calling(write(tmp_path, mixed())) as call:
        assert [call("episodes", **query)["count"] for query, _ in FILTERS] == [count for _, count in FILTERS]
        assert ids(call, limit=2) == ["4-0-0", "4-0-1"] and ids(call, sort="oldest", offset=5, limit=1) == ["1-1-1"]
        assert ids(call, sort="best", first=1, last=1, group=0) == ["1-0-2", "1-0-1", "1-0-0", "1-0-3"]
        assert ids(call, sort="worst", first=1, last=1, group=0) == ["1-0-0", "1-0-1", "1-0-2", "1-0-3"]
        assert call("curves")["curves"] == {"reward/mean": [[1, 2, 3, 4], [0.25] * 4]}


def test_a_file_that_grows_by_any_bytes_shows_exactly_its_whole_episodes(tmp_path):
    write(tmp_path, [episode(0)])
    chance, lines = random.Random(0), [to_line(episode(1, 0, n, reply="é" * n)).encode() for n in range(8)]
    data, size = b"\n".join(lines) + b"\n", 0
    with calling(tmp_path) as call, open(step_file(tmp_path, 1), "ab", buffering=0) as file:
        while size < len(data):
            size += file.write(data[size : size + chance.choice([1, 150, len(lines[0])])])
            assert ids(call, first=1) == [f"1-0-{n}" for n, line in enumerate(lines) if line in data[:size]]
        assert call("runs")["damaged"] == 0


def test_steps_that_a_resumed_run_plays_again_replace_the_old_ones(tmp_path):
    with calling(write(tmp_path, [episode(1, reply="old"), episode(2), episode(3)])) as call:
        for step in (1, 3):
            step_file(tmp_path, step).unlink()
        write(tmp_path, [episode(1, reply="new"), episode(1, 1, reply="new")])
        assert (ids(call, text="old"), ids(call)) == ([], ["2-0-0", "1-0-0", "1-1-0"])


def test_damaged_lines_are_counted_and_a_half_written_metric_is_passed_over(tmp_path):
    write(tmp_path, [episode(1, info={"odd": float("nan"), "text": "\ud800"})], [{"step": 1, "loss": 2, "kl": None}])
    with open(step_file(tmp_path, 1), "a") as episodes, open(tmp_path / "metrics.jsonl", "a") as metrics:
        episodes.write('{"format": 9}\n[]\nnot JSON\n\n' + to_line(episode(1, 1, reply="\ud800")) + "\n")
        metrics.write('{"step": 2, "lo')
    with calling(tmp_path) as call:
        assert (call("runs")["damaged"], ids(call)) == (3, ["1-0-0", "1-1-0"])
        assert call("episode", **FIRST)["details"]["info"] == {"odd": "NaN", "text": "\ud800"}
        assert call("curves")["curves"] == {"loss": [[1], [2]]}


def test_files_that_a_windows_editor_saved_read_the_same(tmp_path):
    write(tmp_path, mixed(), [{"step": 1, "loss": 2}])
    for file in tmp_path.rglob("*.jsonl"):
        file.write_text(file.read_text().rstrip(), encoding="utf-8-sig", newline="\r\n")
    with calling(tmp_path) as call:
        assert (call("runs")["count"], call("episode", **FIRST)["id"]) == (64, "1-0-0")
        assert call("curves")["curves"] == {"loss": [[1], [2]]}


def test_only_the_first_opening_indexes_and_a_broken_index_does_no_harm(tmp_path):
    def opened():
        heard = []
        return open_runs([tmp_path])[0].refresh(lambda *progress: heard.append(progress))["count"], bool(heard)

    write(tmp_path, mixed())
    assert [opened(), opened()] == [(64, True), (64, False)]
    next(tmp_path.glob(".view-index*")).write_text("not a database")
    assert opened() == (64, True)


def test_a_file_or_a_folder_of_episodes_opens_too_and_anything_else_is_refused(tmp_path):
    write(tmp_path, mixed())
    runs = open_runs([step_file(tmp_path, 1), tmp_path / "episodes"])
    assert [run.refresh()["count"] for run in runs] == [16, 64]
    (tmp_path / "empty").mkdir()
    for paths in [], [tmp_path / "empty"], [tmp_path / "absent"]:
        with pytest.raises(UsageError):
            open_runs(paths)


def test_nothing_outside_the_run_is_served(tmp_path):
    outside = write(tmp_path / "outside", [episode(2, reply="secret")], [{"step": 1, "secret": 1}])
    run = write(tmp_path / "run", [episode(1, tokenizer="/../../outside/x")])
    (run / "metrics.jsonl").unlink()
    (run / "metrics.jsonl").symlink_to(outside / "metrics.jsonl")
    (run / "eval").symlink_to(outside)
    step_file(run, 2).symlink_to(step_file(outside, 2))
    with calling(run) as call:
        assert ids(call) == ["1-0-0"] and "secret" not in call("curves")["curves"]
        for file in "episodes/step-000002.jsonl", "../outside/episodes/step-000002.jsonl", str(step_file(outside, 2)):
            assert "has no episode" in call("episode", file=file, line=1)["error"]["message"]


def test_the_server_checks_host_and_needs_a_token_beyond_loopback(tmp_path):
    write(tmp_path, [episode(1, reply="secret")])
    with pytest.raises(UsageError, match="TURNGYM_VIEW_TOKEN"):
        ViewServer(open_runs([tmp_path]), "0.0.0.0")
    with httpx.Client(trust_env=False, verify=False) as http:
        with serving(tmp_path) as url:
            elsewhere = {"host": "example.invalid"}
            assert url.startswith("http://127.0.0.1:") and http.get(url, headers=elsewhere).status_code == 403
            assert http.post(f"{url}/api/runs", json={}, headers=elsewhere).status_code == 403
            assert http.post(f"{url}/api/runs", content="{}").status_code == 415
            assert http.get(f"{url}/metrics.jsonl").status_code == 415
            assert http.post(f"{url}/api/episodes", json={"sort": "1; DROP"}).status_code == 400
        with serving(tmp_path, token="key") as url:
            assert http.post(f"{url}/api/runs", json={}).status_code == 401 and "secret" not in http.get(url).text
            assert http.post(f"{url}/api/runs", json={}, headers={"authorization": "Bearer key"}).status_code == 200


@pytest.mark.parametrize("words", [(), ("hello", "world")])
def test_the_tokens_spell_what_the_model_saw(tmp_path, words):
    agent = speaker(["hello 世界 🙂 world"], Chat(tiny.tokenizer(words)))
    (sequence,) = recite(agent, "hello\né", "world", "", output_dir=tmp_path).sequences
    with calling(tmp_path) as call:
        (shown,) = call("tokens", file="episodes/step-000000.jsonl", line=1)
    assert "".join(shown["texts"]) == agent.chat.decode(sequence.tokens)
    assert (shown["tokens"], shown["mask"], len(shown["texts"])) == (sequence.tokens, sequence.mask, len(sequence.mask))


def test_advantages_are_those_that_the_trainer_used(tmp_path):
    settings = {"algorithm": "rloo", "env_args": {"choices": True}, "steps": 1, "eval_interval": 1}
    training.trainer(tmp_path, **settings, eval={"groups": 2}).learn()
    episodes = list(read_episodes(tmp_path))
    with calling(tmp_path) as call:
        assert call("runs")["split"] == ["episodes", "eval"] and "eval/reward/mean" in call("curves")["curves"]
        assert call("episode", file="eval/episodes/step-000001.jsonl", line=1)["learned"] is None
        shown = [call("episode", file=FIRST["file"], line=line + 1)["learned"] for line in range(len(episodes))]
    for each, learned in zip(episodes, shown, strict=True):
        others = [other.reward for other in episodes if other.group == each.group and other is not each]
        expected = pytest.approx(each.reward - sum(others) / len(others), abs=1e-6)
        assert (learned["advantage"], learned["turns"], learned["tokens"]) == (expected, [expected] * 2, 2)
    assert any(learned["advantage"] for learned in shown)
