"""Running figures over episodes, in constant memory."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from .episode import Episode


class Summary:
    def __init__(self, episodes: Iterable[Episode] = ()) -> None:
        self.ends: Counter[str] = Counter()
        """How the episodes ended."""
        self.first_error: str | None = None
        self._means: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._envs: set[str] = set()
        self._says_success = False
        for episode in episodes:
            self.add(episode)

    @property
    def count(self) -> int:
        return self.ends.total()

    @property
    def failed(self) -> int:
        return self.ends["error"] + self.ends["timeout"]

    def add(self, episode: Episode) -> None:
        self.ends[episode.end] += 1
        self._envs.add(episode.env)
        if episode.reward is None:
            self.first_error = self.first_error or episode.error
            return
        for suffix in ("mean", f"env/{episode.env}"):
            self._count(f"reward/{suffix}", episode.reward)
            self._count(f"success/{suffix}", bool(episode.success))
        self._says_success = self._says_success or episode.success is not None
        turns = episode.turns
        self._count("turns/mean", len(turns))
        sampled = sum(sum(sequence.mask) for sequence in episode.sequences)
        if not episode.sequences and (read := sum(turn.usage[0] for turn in turns)):  # an API's counts
            self._count("tokens/read", read)
            sampled = sum(turn.usage[1] for turn in turns)
        self._count("tokens/sampled", sampled)
        self._count("cut/replies", sum(turn.stop == "length" for turn in turns), len(turns))
        self._count("cut/observations", sum(turn.observation_cut for turn in turns), len(turns))

    def _count(self, name: str, total: float, count: int = 1) -> None:
        self._means[name][0] += total
        self._means[name][1] += count

    def metrics(self) -> dict[str, float]:
        """Means over the episodes that did not fail, the shares of turns that were cut, and a count for each end."""
        means = {
            name: total / count
            for name, (total, count) in self._means.items()
            if count
            and (self._says_success or not name.startswith("success/"))
            and (len(self._envs) > 1 or "/env/" not in name)
        }
        return means | {"episodes": self.count} | {f"end/{end}": count for end, count in sorted(self.ends.items())}
