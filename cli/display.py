"""What the commands print. Text from models and environments is printed as text: never as markup or escapes."""

import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich import progress
from rich.console import Console

from ..envs import printable
from ..interactions import Episode, Summary, read_episodes

_MOST_MESSAGES = 14
_MOST_CHARACTERS = 400

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(text: str = "", style: str | None = None) -> None:
    console.print(printable(text), style=style)


def _bar(amount: progress.ProgressColumn) -> progress.Progress:
    """A bar that leaves nothing behind, and is not drawn at all when the output is piped."""
    columns = progress.TextColumn("{task.description}"), progress.BarColumn(), amount, progress.TimeRemainingColumn()
    return progress.Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=3600,
    )


def counted(episodes: Iterable[Episode], total: int) -> Iterator[Episode]:
    """The same episodes, under a progress bar."""
    with _bar(progress.MofNCompleteColumn()) as bar:
        yield from bar.track(episodes, total, description="playing")


@contextmanager
def byte_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """A progress bar, as a function of how many bytes are done, and of how many."""
    with _bar(progress.DownloadColumn()) as bar:
        task = bar.add_task(title, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)


def show_endings(summary: Summary) -> None:
    if summary.count:
        say(f"{summary.count:,} episodes ended: " + ", ".join(f"{n:,} {end}" for end, n in summary.ends.most_common()))
    if summary.first_error:
        say(f"The first failure:\n{summary.first_error}", "red")


def show_typical_game(file: Path, title: str) -> None:
    """Of the episodes in a file, the one whose reward is nearest to their mean."""
    episodes = [episode for episode in read_episodes(file) if episode.reward is not None]
    if episodes:
        mean = sum(episode.reward or 0 for episode in episodes) / len(episodes)
        show_game(min(episodes, key=lambda episode: (abs((episode.reward or 0) - mean), episode.id)), title)


def show_game(episode: Episode, title: str) -> None:
    say()
    say(f"{title} (reward {episode.reward:g}, {episode.end})", "bold")
    messages = [message for message in episode.messages if message.get("content") or message["role"] == "assistant"]
    hidden = range(_MOST_MESSAGES // 2, len(messages) - _MOST_MESSAGES // 2)
    for place, message in enumerate(messages):
        if place in hidden[:1]:
            say(f"{'':>11}({len(hidden)} more)", "dim")
        if place not in hidden:
            text = str(message.get("content") or message.get("tool_calls") or "").strip()
            if len(text) > _MOST_CHARACTERS:
                text = f"{text[: _MOST_CHARACTERS // 2]} ... {text[-_MOST_CHARACTERS // 2 :]}"
            style = "cyan" if message["role"] == "assistant" else None
            say(f"{message['role']:>9}  {textwrap.indent(text, ' ' * 11).lstrip()}", style)
