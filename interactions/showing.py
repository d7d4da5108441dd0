"""Episodes as people read them: in a terminal, a notebook or the viewer. Their text is never markup or an escape."""

import html
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..envs import Message, printable, to_json

if TYPE_CHECKING:
    from .episode import Episode, Turn

_END_OF_REASONING = re.compile(r"\A\s*(</think>|<channel\|>|\[/THINK])")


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


def transcript(episode: Episode) -> list[Line]:
    replies = [at for at, message in enumerate(episode.messages) if message.get("role") == "assistant"]
    written: dict[int, dict[int, Turn]] = defaultdict(dict)
    for number, turn in enumerate(episode.turns):
        # Episodes from elsewhere do not say where a reply stands. Theirs are taken to be the last ones.
        back = len(episode.turns) - number
        guess = replies[-back] if back <= len(replies) else -1
        written[guess if turn.message is None else turn.message][number] = turn
    restarts = {at + 1 for at, turns in written.items() if any(t.info.get("replace_history") for t in turns.values())}
    return [_line(message, written.get(at, {}), at in restarts) for at, message in enumerate(episode.messages)]


def _line(message: Message, numbered: dict[int, Turn], restarts: bool) -> Line:
    turns, text = list(numbered.values()), str(message.get("content") or "")
    reasoning = turns[0].reasoning if len(turns) == 1 else ""
    if reasoning and reasoning in text[: len(reasoning) + 40] and text != turns[0].action:
        text = _END_OF_REASONING.sub("", text.partition(reasoning)[2]).lstrip()
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    notes = [f"bad tool call: {call.error}" for turn in turns for call in turn.tool_calls if call.error]
    notes += ["cut at the length limit"] * any(turn.stop == "length" for turn in turns)
    return Line(
        role=str(message.get("role")),
        text=text,
        reasoning=reasoning or str(message.get("reasoning_content") or ""),
        calls=[f"{function.get('name')}({_as_json(function.get('arguments', {}))})" for function in functions],
        turns=list(numbered),
        reward=sum(turn.reward for turn in turns) if turns else None,
        notes=notes,
        restarts=restarts,
    )


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value, ensure_ascii=False)


def title(episode: Episode) -> str:
    outcome = "failed" if episode.reward is None else f"reward {episode.reward:g}"
    turns = f"{len(episode.turns)} turn{'s' * (len(episode.turns) != 1)}"
    return printable(f"Episode {episode.id} of {episode.env}: {outcome}, {turns}, {episode.end}")


def _rows(episode: Episode) -> Iterable[tuple[str, str, str]]:
    """Who spoke, what they said, and what it earned."""
    for line in transcript(episode):
        if line.restarts:
            yield "", "(the history is replaced)", ""
        if line.reasoning:
            yield "reasoning", line.reasoning, ""
        if (text := "\n".join(filter(None, [line.text, *line.calls]))) or line.turns:
            yield line.role, text, ", ".join(([f"reward {line.reward:g}"] if line.reward else []) + line.notes)
    if episode.error:
        yield "error", episode.error, ""


def as_text(episode: Episode) -> str:
    lines = [
        f"{role:>9}  {textwrap.indent(text, ' ' * 11).strip()}" + (f"  [{note}]" if note else "")
        for role, text, note in _rows(episode)
    ]
    return printable("\n".join([title(episode), *lines]))


def as_html(episode: Episode) -> str:
    return table(title(episode), _rows(episode))


def folded(episodes: Sequence[Episode], most: int = 16) -> str:
    """The first few of many episodes, each to be opened with a click."""
    shown = [
        f"<details><summary>{html.escape(title(e))}</summary>{table('', _rows(e))}</details>" for e in episodes[:most]
    ]
    return "".join(shown) + f"<p>and {len(episodes) - most:,} more</p>" * (len(episodes) > most)


def table(caption: str, rows: Iterable[Sequence[str]]) -> str:
    """A table for a notebook. Its classes keep MathJax from reading dollar signs as formulas."""

    def cells(row: Sequence[str]) -> str:
        style = "text-align:left;vertical-align:top;white-space:pre-wrap"
        return "".join(f'<td style="{style}">{html.escape(printable(cell))}</td>' for cell in row)

    body = "".join(f"<tr>{cells(row)}</tr>" for row in rows)
    return f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(caption)}</b><table>{body}</table></div>'
