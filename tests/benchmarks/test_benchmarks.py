"""The benchmarks measure what they say. No test here depends on how long anything takes."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))

from benchmarks import __main__ as suites  # noqa: E402
from benchmarks.chart import chart  # noqa: E402
from benchmarks.limit import least_seconds  # noqa: E402
from benchmarks.processes import DidNotRunError, vllm_python  # noqa: E402
from benchmarks.report import report  # noqa: E402
from benchmarks.workloads import WORKLOADS, count, scripts  # noqa: E402

MACHINE = {"processor": "A & B <2>", "dtype": "bfloat16", "itemsize": 2, "flops": 1e12, "bandwidth": 55e9}


def results(**halves):
    systems = {name: seconds | {"peak_gib": 1, "startup": 1} for name, seconds in halves.items()}
    return {"machine": MACHINE, "repeats": 1, "workloads": {"laptop": systems}, "manager": {}, "missing": {}}


STEP = results(turngym={"rollout": 2, "update": 4}, vllm={"rollout": 9}, lockstep={"rollout": 6}, trl={"update": 30})


def test_the_laptop_workload_and_its_limit_stay_comparable_with_published_figures():
    work = count(scripts(WORKLOADS["laptop"], 1))
    assert (work.tokens, work.distinct, work.sampled, work.longest) == (8030, 3166, 798, 65)
    assert least_seconds("smollm2-135m", work, MACHINE) == pytest.approx({"rollout": 0.72, "update": 2.15}, abs=0.01)


def test_turngym_is_compared_with_the_fastest_peer_for_each_half():
    assert "**generate loop and TRL over turngym** | **3.0x** | **7.5x** | **6.0x**" in report(STEP)


def test_no_ratio_is_claimed_when_a_half_has_no_peer():
    assert "x**" not in report(results(turngym={"rollout": 2, "update": 4}, vllm={"rollout": 9}))


def test_systems_take_turns_and_a_far_slower_peer_runs_once(monkeypatch):
    seconds, order = {"turngym": [1.0, 9.0, 2.0], "vllm": [4.0, 5.0, 3.0], "lockstep": [8.5]}, []
    monkeypatch.setattr(
        suites, "measure", lambda system, *_: order.append(system) or {"rollout": seconds[system].pop()}
    )
    measured = suites._take_turns([(system, "laptop") for system in seconds], MACHINE, 1, 3, {})
    assert order == ["turngym", "vllm", "lockstep", *["turngym", "vllm"] * 2]
    assert [result["rollout"] for result in measured.values()] == [2, 4, 8.5]


def test_a_peer_that_cannot_run_is_named_and_no_ratio_claims_it(monkeypatch):
    def measure(system, *_):
        if system == "vllm":
            raise DidNotRunError("Traceback\n  no wheel for this Python")
        return {half: float(seconds) for half, seconds in STEP["workloads"]["laptop"][system].items()}

    monkeypatch.setattr(suites, "measure", measure)
    entries, missing = [(system, "laptop") for system in ("turngym", "vllm", "lockstep", "trl")], {}
    measured = {system: each for (system, _), each in suites._take_turns(entries, MACHINE, 1, 2, missing).items()}
    table, last = report(results(**measured) | {"missing": missing}).rsplit("\n", 1)
    assert last == "vLLM on `laptop` did not run, and no ratio includes it: no wheel for this Python"
    assert "vLLM" not in table and "generate loop and TRL over turngym" in table


def test_the_chart_draws_its_bars_to_scale():
    picture = ElementTree.fromstring(chart(STEP))
    widths = [float(shape.get("width")) for shape in picture if shape.get("height") == "22"]
    assert [2 * width / widths[0] for width in widths] == pytest.approx([2, 4, 6, 30, 9, 30], rel=0.01)


def run(*arguments):
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_turngym_and_the_peers_play_a_workload_token_for_token(tmp_path):
    printed = run("benchmarks", "smoke", "--rounds", 1, "--output", tmp_path / "results.json")
    measured = json.loads((tmp_path / "results.json").read_text())["workloads"]["smoke"]
    assert measured.keys() == {"turngym", "vllm", "batching", "lockstep", "trl"}
    assert "and TRL over turngym" in printed and "did not run" not in printed
    lookup = subprocess.run([vllm_python("cpu"), "-c", "import turngym"], cwd=ROOT, capture_output=True, text=True)
    assert "No module named 'turngym'" in lookup.stderr


@pytest.mark.slow
@pytest.mark.parametrize("system", ["turngym-sft", "turngym-dpo", "trl-sft", "trl-dpo"])
def test_each_side_trains_on_the_chat_data(system):
    result = json.loads(run("benchmarks.measure", system, "smoke", "float32", 2).splitlines()[-1])
    assert len(result["steps"]["update"]) >= 3
