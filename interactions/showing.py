"""Conversations as people read them, in a terminal or a notebook. Their text is never markup or an escape."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..envs import printable


@dataclass
class Line:
    """A message, with what is known of the turns that wrote it."""

    role: str
    text: str
    reasoning: str = ""
    calls: list[str] = field(default_factory=list)
    turns: list[int] = field(default_factory=list)
    """Several, where a reply was left open and went on."""
    reward: float | None = None
    notes: list[str] = field(default_factory=list)
    restarts: bool = False
    """Whether the agent no longer saw the lines before this one."""


def rows(lines: Iterable[Line], error: str | None) -> Iterable[tuple[str, str, str]]:
    """Who spoke, what they said, and what it earned."""
    for line in lines:
        if line.restarts:
            yield "", "(the history is replaced)", ""
        if line.reasoning:
            yield "reasoning", line.reasoning, ""
        if (text := "\n".join(filter(None, [line.text, *line.calls]))) or line.turns:
            yield line.role, text, ", ".join(([f"reward {line.reward:g}"] if line.reward else []) + line.notes)
    if error:
        yield "error", error, ""


def as_text(title: str, rows: Iterable[tuple[str, str, str]]) -> str:
    lines = [
        f"{role:>9}  {textwrap.indent(text, ' ' * 11).strip()}" + (f"  [{note}]" if note else "")
        for role, text, note in rows
    ]
    return printable("\n".join([title, *lines]))


def table(caption: str, rows: Iterable[Sequence[str]]) -> str:
    """A table for a notebook. Its classes keep MathJax from reading dollar signs as formulas."""

    def cells(row: Sequence[str]) -> str:
        style = "text-align:left;vertical-align:top;white-space:pre-wrap"
        return "".join(f'<td style="{style}">{html.escape(printable(cell))}</td>' for cell in row)

    body = "".join(f"<tr>{cells(row)}</tr>" for row in rows)
    return f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(caption)}</b><table>{body}</table></div>'
