"""Ending badly never pays: the rule that every algorithm's rewards and advantages go through.

An episode ends badly if a budget cut it short and the environment's `finish` put no price on that, or if it crashed.
Where steps cost, either would otherwise be a way to stop paying. `settled` gives the rewards to learn from, and
`capped` keeps their order in whatever is made of them. Recorded episodes are never changed.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

from .episode import Episode, group_of

BUDGETS = "max_turns", "context_full", "max_response_length"
"""The ends that are turngym's doing, and not the environment's."""

_CRASH_MARGIN = 2
"""In spreads of the rewards. A gamble that may crash must win twice as often as it crashes, to break even."""


def is_cut(episode: Episode) -> bool:
    return episode.end in BUDGETS and not episode.priced


def teaches(episode: Episode) -> bool:
    """False after an outage, and for a prompt that did not fit: the model caused neither."""
    return episode.crashed or not episode.failed


def charge_for_turns_left(episode: Episode, max_turns: int) -> None:
    """An episode that was losing when it was cut goes on losing at that rate. It takes no other to know this."""
    if is_cut(episode) and episode.reward and episode.reward < 0:
        episode.reward *= max_turns / len(episode.turns)


def settled(episodes: Sequence[Episode]) -> list[Episode]:
    """The episodes of a step that there is something to learn from, each with the reward to learn from.

    Outages are left out. So are prompts that did not fit, unless there is nothing else: a step needs a row.
    """
    kept = [episode for episode in episodes if teaches(episode)]
    if not kept:
        return [replace(episode, reward=0.0) for episode in episodes if episode.end in BUDGETS]
    for places in _places(kept, lambda episode: episode.env):  # Each environment has a scale of its own.
        charged = _charge_crashes(_charge_cuts(_charge_unplayed([kept[at] for at in places])))
        for at, episode in zip(places, charged, strict=True):
            kept[at] = episode
    rewards = capped(kept, [_total(episode) for episode in kept])
    return [_paid(episode, reward) for episode, reward in zip(kept, rewards, strict=True)]


def capped(episodes: Sequence[Episode], values: Sequence[float]) -> list[float]:
    """Each episode's value, such as its advantage, lowered until no bad ending stands above a better one.

    A cut episode is held to those of its group that it yields to. A crash is held to the whole step: within a group of
    standardised rewards, it would weigh no more than a narrow loss.
    """
    result, lowest = list(values), dict[str, float]()
    for episode, value in zip(episodes, values, strict=True):
        lowest[episode.env] = min(value, lowest.get(episode.env, value))
    for group in _places(episodes, group_of):
        for at in group:
            if episodes[at].crashed:
                result[at] = lowest[episodes[at].env]
            elif is_cut(episodes[at]):
                result[at] = min(values[peer] for peer in group if peer == at or _yields(episodes[at], episodes[peer]))
    return result


def _yields(cut: Episode, peer: Episode) -> bool:
    """Whether `peer` played on. One that finished sooner can be beaten, but only by rewards that were really paid.

    Otherwise, in a game that pays for staying alive, lasting until `max_turns` would be no better than falling at once.
    """
    if peer.crashed:
        return False
    if is_cut(peer):
        return len(peer.turns) > len(cut.turns)
    return len(peer.turns) >= len(cut.turns) or _total(peer) >= _total(cut)


def _charge_unplayed(episodes: list[Episode]) -> list[Episode]:
    """A reply that could not be played costs as much as the dearest move."""
    cost = min([0.0, *(turn.reward for episode in episodes for turn in episode.turns)])

    def charged(episode: Episode) -> Episode:
        if not (count := sum(turn.unplayed for turn in episode.turns)):
            return episode
        turns = [replace(turn, reward=turn.reward + cost) if turn.unplayed else turn for turn in episode.turns]
        return replace(episode, reward=_total(episode) + count * cost, turns=turns)

    return list(map(charged, episodes)) if cost else episodes


def _charge_cuts(episodes: list[Episode]) -> list[Episode]:
    """A cut episode pays for what it skipped: the most that others lost in the turns after it, and in finishing."""
    if not any(map(is_cut, episodes)):
        return episodes
    to_finish, after = 0.0, defaultdict[int, float](float)
    for episode in episodes:
        if is_cut(episode):
            for played, rest in enumerate(_still_to_come(episode)):
                after[played] = min(after[played], rest)
        elif not episode.crashed:
            to_finish = min([to_finish, *_still_to_come(episode)])

    def charged(episode: Episode) -> Episode:
        total, lost = _total(episode), after[len(episode.turns)]
        return _paid(episode, (min(total, _earned(episode) + lost) if lost else total) + to_finish)

    return [charged(episode) if is_cut(episode) else episode for episode in episodes]


def _charge_crashes(episodes: list[Episode]) -> list[Episode]:
    """A crash earns clearly less than anything else."""
    rewards = [_total(episode) for episode in episodes if not episode.crashed] or [0.0]
    price = min(0.0, *rewards) - _CRASH_MARGIN * (max(rewards) - min(rewards) or 1.0)
    return [_paid(episode, price) if episode.crashed else episode for episode in episodes]


def _earned(episode: Episode) -> float:
    return sum((turn.reward for turn in episode.turns), 0.0)


def _total(episode: Episode) -> float:
    return _earned(episode) if episode.reward is None else episode.reward


def _still_to_come(episode: Episode) -> list[float]:
    """The reward from each turn to the end."""
    total = _total(episode)
    return [total - before for before in accumulate((turn.reward for turn in episode.turns[:-1]), initial=0.0)]


def _paid(episode: Episode, reward: float) -> Episode:
    """A bad ending with this reward in all. Its last turn makes up the difference."""
    if not (episode.crashed or is_cut(episode)):
        return episode
    last = [replace(turn, reward=turn.reward + (reward - _earned(episode))) for turn in episode.turns[-1:]]
    return replace(episode, reward=reward, turns=episode.turns[:-1] + last)


def _places(episodes: Sequence[Episode], key: Callable[[Episode], Hashable]) -> list[list[int]]:
    places = defaultdict[Hashable, list[int]](list)
    for at, episode in enumerate(episodes):
        places[key(episode)].append(at)
    return list(places.values())
