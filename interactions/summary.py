"""Running figures over episodes, in constant memory. Reward and success count every episode, however it ended."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from ..envs import UsageError
from .endings import is_cut
from .episode import Episode

LIMITS = "interaction.max_prompt_length, interaction.max_start_length or the model's own limit"


@dataclass(slots=True)
class Tally:
    """What some episodes of one environment came to. `Summary.reward_of` fills in what it did not pay."""

    episodes: int = 0
    successes: int = 0
    paid: Fraction = Fraction(0)
    """Exact, so that the order in which episodes finish changes no figure."""
    unpaid: int = 0
    """Episodes that failed, or that a budget cut before they had a reward."""
    unplayed: int = 0
    """Replies that could not be played."""

    def add(self, episode: Episode) -> None:
        self.episodes += 1
        self.successes += bool(episode.success and not episode.failed)
        unplayed = sum(turn.unplayed for turn in episode.turns)
        if episode.reward is None or (is_cut(episode) and not episode.reward and not unplayed):
            self.unpaid += 1
        else:
            self.paid += Fraction(episode.reward)
            self.unplayed += unplayed


class Summary:
    def __init__(self, episodes: Iterable[Episode] = ()) -> None:
        self.ends: Counter[str] = Counter()
        """How the episodes ended."""
        self.first_error: str | None = None
        self._means: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])
        self._tallies: dict[str, Tally] = defaultdict(Tally)
        self._lowest_reward: dict[str, float] = defaultdict(float)
        self._lowest_turn: dict[str, float] = defaultdict(float)
        self._says_success = self._any_reply = False
        for episode in episodes:
            self.add(episode)

    @property
    def count(self) -> int:
        return self.ends.total()

    @property
    def failed(self) -> int:
        return self.ends["error"] + self.ends["timeout"]

    def add(self, episode: Episode) -> None:
        env, turns = episode.env, episode.turns
        self.ends[episode.end] += 1
        self._tallies[env].add(episode)
        self._any_reply = self._any_reply or bool(turns)
        self._says_success = self._says_success or episode.success is not None
        if episode.reward is None:
            self.first_error = self.first_error or episode.error
            return
        self._lowest_reward[env] = min(self._lowest_reward[env], episode.reward)
        self._lowest_turn[env] = min([self._lowest_turn[env], *(turn.reward for turn in turns)])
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

    def require_a_turn(self) -> None:
        """Refuse to go on if the prompts were too long for any episode to begin."""
        if self.ends["context_full"] and not self._any_reply:
            prompts = f"{self.ends['context_full']:,} of {self.count:,} first prompts"
            raise UsageError(f"no turn was played: {prompts} leave no room for a reply within {LIMITS}")

    def reward_of(self, env: str, tally: Tally) -> float:
        """The total reward of some of the episodes, or NaN if no reply at all could be played.

        An unpaid episode counts as the environment's worst, and an unplayed reply as its worst turn; neither above 0.
        """
        if tally.unplayed and self._unplayed_share == 1:
            return math.nan
        return float(tally.paid) + tally.unpaid * self._lowest_reward[env] + tally.unplayed * self._lowest_turn[env]

    @property
    def _unplayed_share(self) -> float:
        unplayed = sum(tally.unplayed for tally in self._tallies.values())
        return unplayed and unplayed / self._means["turns/mean"][0]

    def metrics(self) -> dict[str, float]:
        """Reward and success, the sizes of episodes that did not fail, shares of turns, and a count for each end."""
        scopes = {"mean": self._tallies}
        if len(self._tallies) > 1:
            scopes |= {f"env/{env}": {env: tally} for env, tally in self._tallies.items()}
        found: dict[str, float] = {}
        for scope, tallies in scopes.items() if self._means else ():
            count = sum(tally.episodes for tally in tallies.values())
            found[f"reward/{scope}"] = sum(self.reward_of(*each) for each in tallies.items()) / count
            if self._says_success:
                found[f"success/{scope}"] = sum(tally.successes for tally in tallies.values()) / count
        found |= {name: total / count for name, (total, count) in self._means.items() if count}
        if self._unplayed_share:
            found["unplayed/replies"] = self._unplayed_share
        return found | {"episodes": self.count} | {f"end/{end}": count for end, count in sorted(self.ends.items())}
