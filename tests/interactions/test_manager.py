"""Many episodes at once: seeds and tasks, failures, group rewards, and what is left when a rollout stops."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import tiny
from drawn import Drawn
from games import Chatter
from playing import Echo

from turngym.agents import ScriptedAgent
from turngym.envs import EnvPool, UsageError
from turngym.interactions import InteractionConfig, InteractionManager, Summary, read_episodes


@pytest.fixture(scope="module")
def agent():
    return tiny.agent("gpt2")


def manager_of(agent=None, is_validation=False, **config):
    agent = agent or ScriptedAgent(lambda request: str(request.seed))
    return InteractionManager(agent, InteractionConfig(**({"max_response_length": 4} | config)), is_validation)


def said(episodes):
    return [[message["content"] for message in episode.messages] for episode in episodes]


def test_a_group_shares_its_task_but_not_its_samples(agent):
    episodes = manager_of(agent, max_turns=2).rollout(Drawn, groups=3, group_size=11, seed=0)
    assert [episode.id for episode in episodes] == [f"0-{group}-{at}" for group in range(3) for at in range(11)]
    assert len({(episode.group, episode.seed, episode.messages[0]["content"]) for episode in episodes}) == 3
    assert len({episode.messages[0]["content"] for episode in episodes}) == 3
    assert len({tuple(e.sequences[0].tokens[at] for at in np.flatnonzero(e.sequences[0].mask)) for e in episodes}) == 33


def test_with_one_seed_neither_the_order_of_finishing_nor_the_split_among_ranks_changes_anything(agent):
    options = {"group_size": 3, "seed": 5, "tasks": [{"n": n} for n in range(9)]}
    whole = manager_of(agent, max_turns=3).rollout(Drawn, groups=4, **options)
    one_by_one = manager_of(agent, max_turns=3, batch_size=1).rollout(Drawn, groups=4, **options)
    ranks = [manager_of(agent, max_turns=3).rollout(Drawn, groups=share, **options) for share in ([0, 1], [3, 2])]
    for other in (one_by_one, ranks[0] + ranks[1]):
        assert said(other) == said(whole) and [e.task for e in other] == [e.task for e in whole]
    assert said(manager_of(agent, max_turns=3).rollout(Drawn, groups=4, **options | {"seed": 6})) != said(whole)


def test_each_turn_has_its_own_random_stream_and_each_unseeded_rollout_is_new():
    manager = manager_of()
    episodes = manager.rollout(Chatter, groups=2, group_size=2) + manager.rollout(Chatter, groups=2, group_size=2)
    assert len({turn.action for episode in episodes for turn in episode.turns}) == 8 * 3
    assert len({episode.id for episode in episodes}) == 8


def test_validation_has_its_own_seeds_and_temperature_and_seeds_fall_in_every_residue():
    trained, validated = (
        manager_of(None, is_validation, eval_temperature=0).rollout(Chatter, groups=100, seed=0, max_envs=4)
        for is_validation in (False, True)
    )
    assert len({episode.seed for episode in trained + validated}) == 200
    assert {episode.seed % 6 for episode in trained} == {episode.seed % 6 for episode in validated} == set(range(6))
    assert (trained[0].temperature, validated[0].temperature) == (1, 0)


def test_each_pass_plays_every_task_once_in_a_new_order():
    tasks, manager = [{"n": n} for n in range(12)], manager_of(max_turns=1)
    steps = [manager.rollout(Drawn, groups=8, seed=0, tasks=tasks, first_task=first) for first in (0, 8, 16)]
    order = [episode.task["n"] for episodes in steps for episode in episodes]
    assert sorted(order[:12]) == sorted(order[12:]) == list(range(12)) and order[:12] != order[12:]


def test_task_rows_and_info_arrive_unchanged():
    class Meddler(Chatter):
        def reset(self, *, seed=None, options=None):
            self.log = {"task": dict(options["task"]), "steps": []}
            options["task"].clear()
            return super().reset(seed=seed)

        def step(self, action):
            self.log["steps"].append(np.float32(1))
            return *super().step(action)[:4], self.log

    rows = [{"a": {"b": [1, None]}, "big": 2**70}, {"grid": np.eye(2, dtype=np.int8), "id": "007"}]
    episodes = manager_of().rollout(Meddler, groups=2, group_size=2, seed=0, tasks=rows)
    for episode in episodes:
        assert repr(episode.turns[0].info["task"]) == repr(episode.task) in map(repr, rows)
        assert [turn.info["steps"] for turn in episode.turns] == [[1] * count for count in (1, 2, 3)]
        assert type(episode.turns[0].info["steps"][0]) is np.float32
    assert len({repr(episode.task) for episode in episodes}) == 2


def test_episodes_record_the_policy_that_played_them():
    agent, versions = tiny.agent(), []
    for agent.version in (3, 4):
        versions += [(e.policy_version, e.tokenizer) for e in manager_of(agent).rollout(Chatter)]
    assert versions == [(3, agent.fingerprint), (4, agent.fingerprint)]
    assert agent.fingerprint != tiny.agent(tokenizer=tiny.tokenizer(["a"])).fingerprint


@pytest.mark.parametrize(
    ("action", "end"), [("raise", "error"), ("nan", "error"), ("none", "error"), ("hang", "timeout")]
)
def test_a_failure_costs_one_episode_and_is_not_a_reward(action, end):
    first = iter([action])
    manager = manager_of(ScriptedAgent(lambda r: next(first, "ok") if r.turn else "ok"), max_turns=2, env_timeout=1)
    episodes = manager.rollout(Echo, group_size=4, seed=0)
    (failed,) = [episode for episode in episodes if episode.failed]
    assert (failed.end, failed.reward, len(failed.turns)) == (end, None, 2) and "Echo" in failed.error
    summary = Summary(episodes)
    assert (summary.metrics()["reward/mean"], summary.failed, summary.first_error) == (0.75, 1, failed.error)


def test_no_episode_waits_for_the_turn_of_another():
    quick_one_ended = threading.Event()

    class Uneven(Chatter):
        def reset(self, *, seed=None, options=None):
            self.slow = options["task"]["slow"]
            return super().reset(seed=seed)

        def step(self, action):
            assert not self.slow or quick_one_ended.wait(20)
            if self.left == 1:
                quick_one_ended.set()
            return super().step(action)

    episodes = manager_of(tiny.agent()).rollout(Uneven, groups=2, tasks=[{"slow": True}, {"slow": False}])
    assert [episode.end for episode in episodes] == ["terminated"] * 2


async def later(episodes):
    return np.arange(len(episodes))


@pytest.mark.parametrize("judge", [lambda episodes: list(range(len(episodes))), later])
def test_a_group_reward_is_added_to_the_last_turn_before_the_group_is_written(judge, tmp_path):
    episodes = manager_of(output_dir=tmp_path).rollout(Chatter, groups=2, group_size=3, group_reward=judge)
    assert [(episode.reward, episode.turns[-1].reward) for episode in episodes] == [(3, 1), (4, 2), (5, 3)] * 2
    assert sorted(read_episodes(tmp_path), key=lambda episode: episode.id) == episodes


@pytest.mark.parametrize(
    ("judge", "ends", "cause"),
    [
        (lambda episodes: 1 / 0, ["error"] * 2, "ZeroDivisionError"),
        (lambda episodes: [None, 1], ["error", "terminated"], "gave None"),
        (lambda episodes: [float("nan"), 1], ["error", "terminated"], "gave nan"),
        (lambda episodes: time.sleep(3), ["timeout"] * 2, "timed out after 1 s"),
    ],
)
def test_a_judge_that_fails_costs_only_what_it_failed_on(judge, ends, cause):
    episodes = manager_of(env_timeout=1).rollout(Chatter, group_size=2, group_reward=judge)
    assert [episode.end for episode in episodes] == ends and cause in episodes[0].error and episodes[0].failed


def test_a_judge_never_sees_a_failed_episode():
    first = iter(["raise"])
    manager = manager_of(ScriptedAgent(lambda request: next(first, "ok")), max_turns=1)
    episodes = manager.rollout(Echo, group_size=3, group_reward=lambda group: [len(group)] * len(group))
    assert sorted(str(episode.reward) for episode in episodes) == ["2.0", "2.0", "None"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": 0}, "at least 1"),
        ({"group_reward": 3}, "must be a function"),
        ({"group_reward": lambda episodes: 1.0}, "one reward for each"),
        ({"tasks": []}, "no (rows|tasks)|empty"),
    ],
)
def test_a_wrong_option_is_named(options, cause):
    with pytest.raises(UsageError, match=cause):
        manager_of().rollout(Chatter, **options)


def test_what_is_not_an_agent_or_not_a_reply_is_refused():
    with pytest.raises(UsageError, match="load_agent"):
        InteractionManager(tiny.model())
    with pytest.raises(UsageError, match="not NoneType"):
        manager_of(ScriptedAgent(lambda request: None)).rollout(Chatter)


def test_rollouts_work_inside_a_running_loop_and_side_by_side(agent):
    manager = manager_of(agent)

    async def main():
        awaited = await asyncio.gather(*(manager.arollout(Chatter, groups=2, seed=0) for _ in range(2)))
        return *awaited, manager.rollout(Chatter, groups=2, seed=0)

    first, second, third = map(said, asyncio.run(main()))
    assert first == second == third


def test_iter_rollout_holds_only_the_episodes_in_flight():
    most = 0
    for count, _ in enumerate(manager_of(batch_size=4).iter_rollout(Watched, groups=10**9)):
        most = max(most, len(Watched.markers))
        time.sleep(0 if count else 0.2)  # a slow consumer holds the producer back
        if count == 300:
            break
    assert 3 <= most <= 3 * 16


class Marker:
    def __deepcopy__(self, memo):
        return self


class Watched(Chatter):
    """Keeps count of its open instances, and of the `info` values that anyone still holds."""

    live, markers = set(), weakref.WeakSet()

    def __init__(self):
        super().__init__()
        self.live.add(self)

    def step(self, action):
        self.markers.add(marker := Marker())
        return *super().step(action)[:4], {"marker": marker}

    def close(self):
        self.live.remove(self)


class Interrupted:
    """A model's agent that does `something` in the middle of its twentieth turn."""

    def __init__(self, agent, something):
        self.agent, self.something, self.turns = agent, something, 0

    def __enter__(self):
        self.agent.__enter__()

    def __exit__(self, *error):
        self.agent.__exit__(*error)

    async def reply(self, request):
        self.turns += 1
        if self.turns == 20:
            self.something()
        return await self.agent.reply(request)


def leftovers(threads_before):
    from turngym.agents.sampling.cache import PrefixCache

    new = [thread for thread in threading.enumerate() if thread not in threads_before]
    for thread in new:
        thread.join(2)
    caches = [thing for thing in gc.get_objects() if type(thing) is PrefixCache]
    return [thread for thread in new if thread.is_alive()], caches, Watched.live


@pytest.mark.parametrize(
    ("something", "raised"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (sys.exit, SystemExit),
        (lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT), KeyboardInterrupt),
    ],
)
def test_after_an_error_or_ctrl_c_no_thread_cache_or_environment_is_left(agent, something, raised):
    gc.collect()
    threads, handler = threading.enumerate(), signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(raised):
        manager_of(Interrupted(agent, something), batch_size=8).rollout(Watched, groups=10**6)
    signal.signal(signal.SIGINT, handler)
    assert leftovers(threads) == ([], [], set())
    assert not manager_of(agent).rollout(Chatter)[0].failed


def test_after_an_abandoned_iter_rollout_nothing_is_left(agent):
    threads = threading.enumerate()
    for _ in manager_of(agent, batch_size=8).iter_rollout(Watched, groups=10**6):
        assert Watched.live
        break
    assert leftovers(threads) == ([], [], set())


def test_a_fault_in_the_model_is_raised_and_does_not_hang():
    agent = tiny.agent()
    agent.model.lm_head.weight.data.fill_(float("nan"))
    with pytest.raises(UsageError, match="not finite"):
        manager_of(agent).rollout(Watched, groups=8)
    assert not Watched.live


def test_a_pool_that_is_given_stays_open():
    with EnvPool(Watched) as pool:
        for _ in range(2):
            manager_of(batch_size=2).rollout(pool, groups=4)
        assert len(Watched.live) == 2
    assert not Watched.live


def test_neither_a_hung_environment_nor_an_open_iter_rollout_blocks_exit():
    code = """if True:
        from playing import Echo
        from turngym.agents import ScriptedAgent
        from turngym.interactions import InteractionManager

        first = iter(["hang"])
        episodes = InteractionManager(ScriptedAgent(lambda request: next(first, "ok"))).iter_rollout(Echo, groups=3)
        print(next(episodes).end)
    """
    tests = os.path.dirname(os.path.dirname(__file__))
    done = subprocess.run([sys.executable, "-c", code], cwd=tests, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "max_turns\n", "")
