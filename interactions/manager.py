"""`InteractionManager`: plays an agent against environments, many episodes at a time, none waiting for another."""

import asyncio
import random
import warnings
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, ExitStack, nullcontext
from itertools import count
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from ..agents import Agent
from ..envs import EnvPool, Isolation, UsageError, load_tasks
from ..envs.mixture import shared_columns
from .background import iterate, rare_collections, wait_for
from .config import InteractionConfig
from .episode import Episode, in_order
from .files import EpisodeWriter, claim_step, keep_tokenizer, step_file
from .judging import Judge
from .play import Player
from .schedule import derive, task_row, task_seed

if TYPE_CHECKING:
    from .batch import InteractionDataProto

_IN_FLIGHT = 512

Emit = Callable[[Episode], Awaitable[None]]


class RolloutOptions(TypedDict, total=False):
    groups: int | Sequence[int]
    """How many groups to play (1), or their numbers."""
    group_size: int
    """Episodes of each task (1)."""
    seed: int | None
    """Decides tasks and samples. Without it, each rollout has new ones."""
    tasks: Any
    env_args: Mapping[str, Any] | None
    env_isolation: Isolation
    max_envs: int | None
    group_reward: Callable[[list[Episode]], Any] | str | None
    step: int | None
    """Names the episodes and their file. Without it, rollouts are numbered."""
    first_task: int
    """Group g plays task number `first_task + g` of the stream that the seed decides."""


class InteractionManager:
    """With `is_validation`, it samples at the evaluation temperature, and uses seeds that training never does."""

    def __init__(self, agent: Agent, config: InteractionConfig | None = None, is_validation: bool = False) -> None:
        if not isinstance(agent, Agent):
            raise UsageError(f"a {type(agent).__name__} is not an agent: make one with load_agent(model, tokenizer)")
        self.agent, self.config, self.is_validation = agent, config or InteractionConfig(), is_validation
        self._random = random.Random(random.getrandbits(64))
        self._steps = count()

    def rollout(self, env: Any, **options: Unpack[RolloutOptions]) -> list[Episode]:
        """Play groups of episodes, and return them in order. `env` may be an `EnvPool`, which is then left open."""
        return wait_for(self.arollout(env, **options))

    async def arollout(self, env: Any, **options: Unpack[RolloutOptions]) -> list[Episode]:
        """`rollout`, on the caller's event loop."""
        episodes: list[Episode] = []

        async def keep(episode: Episode) -> None:
            episodes.append(episode)

        await self._rollout(env, keep, **options)
        return in_order(episodes)

    def iter_rollout(self, env: Any, **options: Unpack[RolloutOptions]) -> Generator[Episode]:
        """Yield episodes as they end, holding only those in flight."""
        return iterate(lambda emit: self._rollout(env, emit, **options), self.config.batch_size or _IN_FLIGHT)

    def collate(self, episodes: Sequence[Episode]) -> InteractionDataProto:
        """The padded batch, with a row for each sequence of the episodes that there is something to learn from."""
        from .batch import collate

        chat = getattr(self.agent, "chat", None)
        return collate(episodes, chat.pad_id if chat else 0)

    def run_agent_loop(self, gen_batch: InteractionDataProto) -> InteractionDataProto:
        """Play the instances in `no_tensor_batch["envs"]`, or without them one turn from `input_ids`, and collate."""
        envs, player = gen_batch.no_tensor_batch.get("envs"), Player(self.agent, self.config, self.is_validation)
        seed = self._random.getrandbits(63)
        openings: Any
        if envs is not None:
            openings = gen_batch.no_tensor_batch.get("init_prompts") or [None] * len(envs)
            if len(openings) != len(envs) or len({id(env) for env in envs}) < len(envs):
                raise UsageError("each row needs an environment instance of its own, and one entry in init_prompts")
            pools = [EnvPool.borrowing(env) for env in envs]
        else:
            pools, openings = [], _prompts(gen_batch)
        step = self._next_step()
        episodes = [player.new_episode(step, row, 0) for row in range(len(openings))]

        async def play(row: int) -> list[Episode]:
            if pools:
                await player.play(episodes[row], pools[row], derive(seed, row), openings[row])
            else:
                await player.play_prompt(episodes[row], openings[row], derive(seed, row))
            return [episodes[row]]

        with ExitStack() as stack:
            for pool in pools:
                stack.enter_context(pool)
            wait_for(self._run(map(play, range(len(episodes))), len(episodes), step))
        if lost := [episode for episode in episodes if episode.failed or not episode.sequences]:
            cause = lost[0].error or f"it ended as {lost[0].end}, with no tokens"
            how_many = f"{len(lost)} of {len(episodes)} episodes"
            warnings.warn(f"{how_many} failed or have no tokens. The first: {cause}", stacklevel=2)
        return self.collate(episodes)

    async def _rollout(
        self,
        env: Any,
        emit: Emit,
        *,
        groups: int | Sequence[int] = 1,
        group_size: int = 1,
        seed: int | None = None,
        tasks: Any = None,
        env_args: Mapping[str, Any] | None = None,
        env_isolation: Isolation = "thread",
        max_envs: int | None = None,
        group_reward: Callable[[list[Episode]], Any] | str | None = None,
        step: int | None = None,
        first_task: int = 0,
    ) -> None:
        if group_size < 1 or (not isinstance(groups, Sized) and groups < 1):
            raise UsageError(f"groups and group_size must be at least 1, not {groups} and {group_size}")
        numbers = groups if isinstance(groups, Sized) else range(groups)
        seed = self._random.getrandbits(63) if seed is None else seed
        judge = None if group_reward is None else Judge(group_reward, group_size, self.config.env_timeout)
        pool = env if isinstance(env, EnvPool) else EnvPool(env, env_args, env_isolation, max_envs)
        player = Player(self.agent, self.config, self.is_validation)
        rows = None if tasks is None else load_tasks(tasks, shared_columns(pool.members))
        step = self._next_step() if step is None else step

        async def play(group: int, member: int) -> list[Episode]:
            episode, number = player.new_episode(step, group, member), first_task + group
            episode.seed = task_seed(seed, number, self.is_validation)
            episode.task = None if rows is None else task_row(rows, seed, number)
            await player.play(episode, pool, derive(seed, number, member, self.is_validation))
            return await judge.take(episode) if judge else [episode]

        games = (play(int(group), member) for group in numbers for member in range(group_size))
        with nullcontext() if pool is env else pool:
            await self._run(games, len(numbers) * group_size, step, emit)

    async def _run(
        self, games: Iterator[Awaitable[list[Episode]]], total: int, step: int, emit: Emit | None = None
    ) -> None:
        """Draw and play `games`, with a bounded number in flight. The first error cancels the rest, and is raised."""
        async with AsyncExitStack() as stack:
            stack.enter_context(rare_collections())
            writer = None
            if folder := self.config.output_dir:
                writer = stack.enter_context(EpisodeWriter(step_file(folder, step)))
                keep_tokenizer(folder, self.agent)
            if isinstance(self.agent, AbstractAsyncContextManager):
                await stack.enter_async_context(self.agent)
            elif isinstance(self.agent, AbstractContextManager):
                stack.enter_context(self.agent)

            async def work() -> None:
                for game in games:
                    for episode in await game:
                        if writer:
                            writer.write(episode)
                        if emit:
                            await emit(episode)

            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(min(total, self.config.batch_size or _IN_FLIGHT)):
                        workers.create_task(work())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from errors.exceptions[0].__cause__

    def _next_step(self) -> int:
        folder = self.config.output_dir
        return next(step for step in self._steps if not folder or claim_step(folder, step))


def _prompts(data: InteractionDataProto) -> list[list[int]]:
    if not {"input_ids", "attention_mask"} <= data.batch.keys():
        raise UsageError("run_agent_loop needs `envs` in no_tensor_batch, or input_ids and attention_mask in batch")
    rows = zip(data.batch["input_ids"], data.batch["attention_mask"], strict=True)
    if not all(prompts := [ids[mask.bool()].tolist() for ids, mask in rows]):
        raise UsageError("a row of input_ids has no token that attention_mask keeps")
    return prompts
