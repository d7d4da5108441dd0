"""Results as Markdown tables."""

from collections.abc import Iterable, Iterator
from statistics import mean, median

from .limit import least_seconds, operations
from .workloads import GROWTH, OFFLINE, WORKLOADS, Work, count, scripts

SAMPLERS = {"vllm": "vLLM", "batching": "transformers' continuous batching", "lockstep": "generate loop"}
NAMES = {"turngym": "turngym", **SAMPLERS, "trl": "TRL"}
HALVES = ("rollout", "update")


def median_of(rounds: list[dict]) -> dict:
    """One system's figures over several rounds, which are kept too."""
    figures = [name for name, value in rounds[0].items() if isinstance(value, float)]
    return {name: median(each[name] for each in rounds) for name in figures} | {"rounds": rounds}


def peer_stack(systems: dict) -> dict[str, float]:
    """The seconds of the fastest peer for each half; empty unless both halves have one."""
    rollouts = [systems[name]["rollout"] for name in SAMPLERS if name in systems]
    return {"rollout": min(rollouts), "update": systems["trl"]["update"]} if rollouts and "trl" in systems else {}


def _work(results: dict, workload: str) -> list[Work]:
    return [count(scripts(WORKLOADS[workload], seed + 1)) for seed in range(results["repeats"])]


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _step(results: dict, workload: str) -> str:
    systems, rows = results["workloads"][workload], []

    def seconds(halves: dict) -> list[str]:
        whole = f"{halves['rollout'] + halves['update']:.2f}" if set(HALVES) <= halves.keys() else ""
        return [*(f"{halves[half]:.2f}" if half in halves else "" for half in HALVES), whole]

    for system, result in systems.items():
        rows.append([NAMES[system], *seconds(result), f"{result['peak_gib']:.1f}", f"{result['startup']:.0f}"])
    limits = [least_seconds(WORKLOADS[workload].model, work, results["machine"]) for work in _work(results, workload)]
    rows.append(["hardware limit", *seconds({half: mean(limit[half] for limit in limits) for half in HALVES}), "", ""])
    if stack := peer_stack(systems):
        ours = [systems["turngym"][half] for half in HALVES]
        ratios = [*(stack[half] / own for half, own in zip(HALVES, ours, strict=True)), sum(stack.values()) / sum(ours)]
        sampler = next(name for name in SAMPLERS if systems.get(name, {}).get("rollout") == stack["rollout"])
        rows.append([f"**{NAMES[sampler]} and TRL over turngym**", *(f"**{ratio:.1f}x**" for ratio in ratios), "", ""])
    return _table([f"`{workload}`", "rollout, s", "update, s", "step, s", "peak, GiB", "start-up, s"], rows)


def _growth(results: dict) -> Iterator[list[str]]:
    base: list[float] = []
    for workload in GROWTH:
        result = results["workloads"][workload]["turngym"]
        flop = mean(sum(operations(WORKLOADS[workload].model, work)) for work in _work(results, workload))
        figures = [flop / 1e12, result["rollout"], result["update"], result["peak_gib"]]
        base = base or figures
        yield [f"`{workload}`", *(f"{now:.2f} ({now / then:.1f}x)" for now, then in zip(figures, base, strict=True))]


def _offline(results: dict) -> Iterator[list[str]]:
    for kind, workload in OFFLINE.items():
        ours, trl = (results["workloads"][workload].get(f"{system}-{kind}") for system in ("turngym", "trl"))
        cells = [f"{result['update']:.2f} s, {result['peak_gib']:.1f} GiB" if result else "" for result in (ours, trl)]
        yield [f"{kind} on `{workload}`", *cells, f"**{trl['update'] / ours['update']:.1f}x**" if trl else ""]


def report(results: dict) -> str:
    machine, measured = results["machine"], results["workloads"]
    rates = f"{machine['flops'] / 1e12:.2f} TFLOP/s, {machine['bandwidth'] / 1e9:.0f} GB/s"
    parts = [f"{machine['processor']}, {machine['dtype']}: {rates}"]
    parts += [_step(results, name) for name in measured if name not in (*GROWTH, *OFFLINE.values())]
    if GROWTH[0] in measured:
        parts.append(_table(["workload", "work, TFLOP", "rollout, s", "update, s", "peak, GiB"], _growth(results)))
    if OFFLINE["sft"] in measured:
        parts.append(_table(["step", "turngym", "TRL", "TRL over turngym"], _offline(results)))
    if results["manager"]:
        rows = [[name, f"{value:,.{0 if value > 100 else 2}f}"] for name, value in results["manager"].items()]
        parts.append(_table(["manager", "figure"], rows))
    parts += [f"{peer} did not run, and no ratio includes it: {why}" for peer, why in results["missing"].items()]
    return "\n\n".join(parts)
