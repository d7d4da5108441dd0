"""Time turngym beside its peers, print the tables, and keep the results. Run it on an idle machine."""

import argparse
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

from .chart import chart
from .processes import ROOT, DidNotRunError, measure, result_of
from .report import NAMES, SAMPLERS, median_of, report
from .workloads import GROWTH, OFFLINE, WORKLOADS

STEP_SUITES = sorted(WORKLOADS.keys() - {*GROWTH, *OFFLINE.values()})
SUITES = {
    **{name: [(system, name) for system in ("turngym", *SAMPLERS, "trl")] for name in STEP_SUITES},
    "growth": [("turngym", name) for name in GROWTH],
    "offline": [(f"{system}-{kind}", name) for kind, name in OFFLINE.items() for system in ("turngym", "trl")],
    "manager": [],
}
DEFAULTS = {
    "cpu": [
        "laptop",
        "maze",
        "search",
        "unshared",
        "delta",
        "experts",
        "mamba",
        "sinks",
        "offline",
        "growth",
        "manager",
    ],
    "cuda": ["game", "tools", "manager"],
}


def _take_turns(
    entries: list[tuple[str, str]], machine: dict, repeats: int, rounds: int, missing: dict[str, str]
) -> dict[tuple[str, str], dict]:
    """Measure each system on its workload in turn, so that a machine whose speed drifts favours none of them.

    A peer that cannot run is added to `missing`, with the line of its output that names the cause.
    """
    runs: dict[tuple[str, str], list[dict]] = defaultdict(list)
    for _ in range(rounds):
        for system, workload in entries:
            print(f"{workload}: {system}", file=sys.stderr)
            try:
                runs[system, workload] += [measure(system, workload, machine, repeats)]
            except DidNotRunError as error:
                if system.startswith("turngym"):
                    raise
                lines = str(error).splitlines()
                cause = next((line for line in reversed(lines) if re.search(r"[Ee]rror[:,]", line)), lines[-1])
                missing[f"{NAMES.get(system, system)} on `{workload}`"] = cause.strip()
                print(f"{system} did not run, and is left out:\n{error}", file=sys.stderr)
        # A sampler that takes twice as long as another peer will not turn out to be the best.
        peers = {entry: some[0]["rollout"] for entry, some in runs.items() if some and entry[0] in SAMPLERS}
        entries = [each for each in entries if runs[each] and peers.get(each, 0) <= 2 * min(peers.values(), default=0)]
    return {entry: median_of(some) for entry, some in runs.items() if some}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default, those that suit the device")
    parser.add_argument("--skip", nargs="+", default=[], choices=[*SAMPLERS, "trl", "peers"], help="peers to leave out")
    parser.add_argument("--repeats", type=int, default=3, help="timed steps, each on other scripts")
    parser.add_argument("--rounds", type=int, default=3, help="times that the systems take turns; medians are reported")
    parser.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float32"], help="of every system")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "benchmarks" / "results.json")
    parser.add_argument("--chart", type=Path, help="draw the first workload's step in this SVG file")
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"there is no suite {min(unknown)!r}")
    if min(options.repeats, options.rounds) < 1:
        parser.error("--repeats and --rounds must be at least 1")
    skipped = {*SAMPLERS, "trl"} if "peers" in options.skip else set(options.skip)

    machine = result_of("limit", options.dtype)
    suites = options.suites or DEFAULTS[machine["device"]]
    result_of("models", *{workload for suite in suites for _, workload in SUITES[suite]})
    results = {
        "format": 1,
        "machine": machine,
        "repeats": options.repeats,
        "workloads": {},
        "manager": {},
        "missing": {},
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for suite in suites:
        if suite == "manager":
            results["manager"] = result_of("manager")
        entries = [entry for entry in SUITES[suite] if entry[0].partition("-")[0] not in skipped]
        measured = _take_turns(entries, machine, options.repeats, options.rounds, results["missing"])
        for (system, workload), result in measured.items():
            results["workloads"].setdefault(workload, {})[system] = result
        options.output.write_text(json.dumps(results, indent=1))
    print(report(results))
    if options.chart:
        options.chart.write_text(chart(results), encoding="utf-8")


if __name__ == "__main__":
    main()
