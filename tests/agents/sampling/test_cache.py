"""The prefix cache and the plan of tiles, against obvious implementations, on random trees."""

import random

import numpy as np
import pytest

from turngym.agents.kernels.tiles import plan
from turngym.agents.model.attention import Mask, Segment
from turngym.agents.sampling.cache import PrefixCache


@pytest.mark.parametrize("capacity", [40, 150, 100_000])
def test_every_slot_of_every_path_holds_that_paths_own_prefix(capacity):
    chance, cache = random.Random(capacity), PrefixCache(capacity)
    written, live, computed, seen = {}, [], 0, set()
    for _ in range(1500):
        if len(live) < 2 or chance.random() < 0.2:
            parent = chance.choice(live)[1] if live else []
            live.append((cache.new_path(), parent[: chance.randint(0, len(parent))]))
        path, tokens = live[at := chance.randrange(len(live))]
        if len(tokens) > 30 or len(live) > 12:
            del live[at], path
            continue
        tokens += chance.choices(range(3), k=chance.randint(1, 5))
        if missing := cache.match(path, tokens[path.length :]):
            waiting = [other for other, _ in live[:3] if other is not path]
            assert cache.has(len(missing)) or cache.reserve(len(missing), [path], waiting)
            cache.extend(path, missing)
            computed += len(missing)
            for end in range(len(tokens) - len(missing), len(tokens)):
                written[path.slots[end]] = tokens[: end + 1]
        seen |= {tuple(tokens[: end + 1]) for end in range(len(tokens))}
        assert path.length == len(tokens) and path.slots.max() < capacity
        for other, its_tokens in live:
            assert [written[slot] for slot in other.slots] == [its_tokens[: end + 1] for end in range(other.length)]
    assert (computed == len(seen)) == (capacity == 100_000)  # with room, each distinct prefix is computed once


def test_the_least_recently_used_path_is_evicted_first_and_a_kept_one_never():
    cache = PrefixCache(12)
    kept, old, recent = paths = [cache.new_path() for _ in range(3)]
    for token, path in enumerate(paths):
        assert cache.has(4) or cache.reserve(4, [path], [])
        cache.extend(path, [token] * 4)
    assert cache.reserve(4, [kept], [])
    assert (kept.length, old.length, recent.length) == (4, 0, 4)
    assert not cache.reserve(9, [kept], [])
    assert kept.length == 4


@pytest.mark.parametrize("seed", range(30))
def test_tiles_show_each_query_exactly_its_own_past_once(seed):
    chance, segments, paths = random.Random(seed), [], [[]]
    slots = iter(chance.sample(range(20_000), 20_000))
    for _ in range(chance.choice([1, 5, 40])):
        parent, length = chance.choice(paths), chance.choice([1, 1, 7, 150])
        paths.append(parent[: chance.randint(0, len(parent))] + [next(slots) for _ in range(length)])
        if not segments or chance.random() < 0.8:  # the others are cached and idle
            segments.append(Segment(np.array(paths[-1]), chance.randint(1, length)))
    pasts = [
        segment.slots[: end + 1].tolist()
        for segment in segments
        for end in range(len(segment.slots) - segment.new, len(segment.slots))
    ]
    window, found = chance.choice([None, 1, 20]), []
    for block in plan(segments, chance.choice([8, 32])):
        unseen = block.unseen(Mask(window))
        for tile, query in np.argwhere(block.rows >= 0):
            found.append((block.rows[tile, query], sorted(block.slots[tile][~unseen[tile, query]].tolist())))
    assert sorted(found) == [(row, sorted(past[-(window or 0) :])) for row, past in enumerate(pasts)]
