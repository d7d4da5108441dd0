"""Time turngym beside its peers, print the tables, and keep the results. Run it on an idle machine."""

import argparse
import json
import sys
from pathlib import Path

from .chart import chart
from .processes import ROOT, DidNotRunError, measure, result_of
from .report import SAMPLERS, report
from .workloads import GROWTH, OFFLINE, WORKLOADS

STEP_SUITES = sorted(WORKLOADS.keys() - {*GROWTH, *OFFLINE.values()})
SUITES = {
    **{name: [(system, name) for system in ("turngym", *SAMPLERS, "trl")] for name in STEP_SUITES},
    "growth": [("turngym", name) for name in GROWTH],
    "offline": [(f"{system}-{kind}", name) for kind, name in OFFLINE.items() for system in ("turngym", "trl")],
    "manager": [],
}
DEFAULTS = {
    "cpu": ["laptop", "maze", "search", "unshared", "offline", "growth", "manager"],
    "cuda": ["game", "tools", "manager"],
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default, those that suit the device")
    parser.add_argument("--skip", nargs="+", default=[], choices=[*SAMPLERS, "trl", "peers"], help="peers to leave out")
    parser.add_argument("--repeats", type=int, default=3, help="timed steps, each on other scripts")
    parser.add_argument("--dtype", default="auto", choices=["auto", "bfloat16", "float32"], help="of every system")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "benchmarks" / "results.json")
    parser.add_argument("--chart", type=Path, help="draw the first workload's step in this SVG file")
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"there is no suite {min(unknown)!r}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    skipped = {*SAMPLERS, "trl"} if "peers" in options.skip else set(options.skip)

    machine = result_of("limit", options.dtype)
    suites = options.suites or DEFAULTS[machine["device"]]
    result_of("models", *{workload for suite in suites for _, workload in SUITES[suite]})
    results = {"format": 1, "machine": machine, "repeats": options.repeats, "workloads": {}, "manager": {}}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for suite in suites:
        if suite == "manager":
            results["manager"] = result_of("manager")
        for system, workload in SUITES[suite]:
            if system.partition("-")[0] in skipped:
                continue
            print(f"{workload}: {system}", file=sys.stderr)
            try:
                results["workloads"].setdefault(workload, {})[system] = measure(
                    system, workload, machine, options.repeats
                )
            except DidNotRunError as error:
                if system.startswith("turngym"):
                    raise
                print(f"{system} did not run, and is left out:\n{error}", file=sys.stderr)
        options.output.write_text(json.dumps(results, indent=1))
    print(report(results))
    if options.chart:
        options.chart.write_text(chart(results), encoding="utf-8")


if __name__ == "__main__":
    main()
