"""The README's chart: a bar for the step of turngym, and one for each sampler together with TRL."""

from html import escape

from .report import HALVES, SAMPLERS

_COLOURS = {"rollout": "#e08a1e", "update": "#2f6fb5"}
_WIDTH, _LEFT, _LONGEST, _TOP, _PITCH = 760, 272, 420, 58, 32


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'


def chart(results: dict) -> str:
    """An SVG picture of the first workload that turngym played."""
    workload, systems = next(item for item in results["workloads"].items() if "turngym" in item[1])
    bars = {"turngym": systems["turngym"]}
    for name in sorted(SAMPLERS.keys() & systems.keys(), key=lambda name: systems[name]["rollout"]):
        if "trl" in systems:
            bars[f"{SAMPLERS[name]} + TRL"] = systems[name] | systems["trl"]
    totals = {label: sum(bar[half] for half in HALVES) for label, bar in bars.items()}
    scale, height = _LONGEST / max(totals.values()), _TOP + _PITCH * len(bars) + 8
    machine = results["machine"]
    title = f"Seconds for one training step ({workload} workload; {machine['processor']}; {machine['dtype']})"
    parts = [
        f'<rect width="{_WIDTH}" height="{height}" rx="6" fill="#fff"/>',
        _text(16, 24, title, 'font-weight="600"'),
    ]
    for index, half in enumerate(HALVES):
        x = _LEFT + 90 * index
        parts += [f'<rect x="{x}" y="36" width="11" height="11" fill="{_COLOURS[half]}"/>', _text(x + 16, 46, half)]
    for index, (label, bar) in enumerate(bars.items()):
        x, y, weight = _LEFT, _TOP + _PITCH * index, f'font-weight="{400 if index else 700}"'
        parts.append(_text(x - 10, y + 16, label, f'text-anchor="end" {weight}'))
        for half in HALVES:
            width = bar[half] * scale
            parts.append(f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="22" fill="{_COLOURS[half]}"/>')
            x += width
        parts.append(_text(x + 8, y + 16, f"{totals[label]:.1f} s", weight))
    frame = f'viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}" font-family="sans-serif" font-size="13" fill="#222"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {frame}>', *parts, "</svg>\n"])
