"""Ending badly never pays: the rule that every algorithm's rewards and advantages go through.

An episode ends badly if a budget cut it short and the environment's `finish` put no price on that, or if it crashed.
Where steps cost, either would otherwise be a way to stop paying. `settled` gives the rewards to learn from, and
`capped` keeps their order in whatever is made of them. Recorded episodes are never changed.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate

from .episode import Episode, group_of

BUDGETS = "max_turns", "context_full", "max_response_length"
"""The ends that are turngym's doing, and not the environment's."""

_CRASH_MARGIN = 2
"""A gamble that may crash must win this many times as often as it crashes, to break even."""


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
    kept = [_chargeable(episode) for episode in episodes if teaches(episode)]
    for env in {episode.env for episode in kept}:  # Each environment has a scale of its own.
        own = [episode for episode in kept if episode.env == env]
        _charge_unplayed(own)
        _charge_cuts(own)
        _charge_crashes(own)
    return kept or [replace(episode, reward=0.0) for episode in episodes if episode.end in BUDGETS]


def capped(episodes: Sequence[Episode], advantages: Sequence[float]) -> list[float]:
    """Each episode's advantage, lowered until no bad ending stands above a better one.

    A crash is held to the whole step, and to its margin again: standardised within a group, it would weigh no more than
    a narrow loss, and a gamble would pay as soon as it won more often than it crashed.
    """
    floors = defaultdict[str, float](float)
    for episode, advantage in zip(episodes, advantages, strict=True):
        floors[episode.env] = min(floors[episode.env], advantage, -_CRASH_MARGIN * advantage)
    held = zip(episodes, _held_to_peers(episodes, advantages), strict=True)
    return [floors[episode.env] if episode.crashed else advantage for episode, advantage in held]


def _held_to_peers(episodes: Sequence[Episode], values: Sequence[float]) -> list[float]:
    """Each episode's value. That of a cut episode is at most that of any in its group that it yields to."""
    groups, result = defaultdict[Hashable, list[int]](list), list(values)
    for at, episode in enumerate(episodes):
        groups[group_of(episode)].append(at)
    for at, episode in enumerate(episodes):
        if is_cut(episode):
            peers = (peer for peer in groups[group_of(episode)] if peer == at or _yields(episode, episodes[peer]))
            result[at] = min(values[peer] for peer in peers)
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


def _chargeable(episode: Episode) -> Episode:
    """A copy, if any of the charges below applies to it."""
    if episode.crashed or is_cut(episode) or any(turn.unplayed for turn in episode.turns):
        return replace(episode, turns=[replace(turn) for turn in episode.turns])
    return episode


def _charge_unplayed(episodes: list[Episode]) -> None:
    """A reply that could not be played costs as much as the dearest move."""
    cost = min([0.0, *(turn.reward for episode in episodes for turn in episode.turns)])
    for episode in episodes:
        for turn in episode.turns:
            if turn.unplayed:
                episode.reward = _total(episode) + cost
                turn.reward += cost


def _charge_cuts(episodes: list[Episode]) -> None:
    """A cut episode pays for what it skipped: the most that others lost in the turns after it, and in finishing."""
    if not (cuts := list(filter(is_cut, episodes))):
        return
    finished = (episode for episode in episodes if not (episode.crashed or is_cut(episode)))
    to_finish = min([0.0, *(rest for episode in finished for rest in _still_to_come(episode))])
    after = defaultdict[int, float](float)
    for episode in cuts:
        for played, rest in enumerate(_still_to_come(episode)):
            after[played] = min(after[played], rest)
    for episode in cuts:
        total, lost = _total(episode), after[len(episode.turns)]
        _pay(episode, (min(total, _earned(episode) + lost) if lost else total) + to_finish)
    for episode, reward in zip(episodes, _held_to_peers(episodes, [*map(_total, episodes)]), strict=True):
        if is_cut(episode):
            _pay(episode, reward)


def _charge_crashes(episodes: list[Episode]) -> None:
    """A crash earns clearly less than anything else."""
    rewards = [_total(episode) for episode in episodes if not episode.crashed] or [0.0]
    price = min(0.0, *rewards) - _CRASH_MARGIN * (max(rewards) - min(rewards) or 1.0)
    for episode in episodes:
        if episode.crashed:
            _pay(episode, price)


def _earned(episode: Episode) -> float:
    return sum((turn.reward for turn in episode.turns), 0.0)


def _total(episode: Episode) -> float:
    return _earned(episode) if episode.reward is None else episode.reward


def _still_to_come(episode: Episode) -> list[float]:
    """The reward from each turn to the end."""
    total = _total(episode)
    return [total - before for before in accumulate((turn.reward for turn in episode.turns[:-1]), initial=0.0)]


def _pay(episode: Episode, reward: float) -> None:
    """Make this its reward in all. Its last turn makes up the difference."""
    if episode.turns:
        episode.turns[-1].reward += reward - _earned(episode)
    episode.reward = reward
