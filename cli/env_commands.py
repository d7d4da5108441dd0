"""The commands that need no model: `check`, `play` and `serve-env`."""

import asyncio
import contextlib
import json
import os
from typing import Annotated, Any

from cyclopts import Parameter

from ..agents.settings import keys_with
from ..envs import Action, Isolation, Step, ToolCall, UsageError
from ..envs.checker import check_env
from ..envs.server import EnvServer
from ..envs.support.redaction import concealed
from ..rl.config.files import merged, read_settings, refuse_recorded_objects
from ..rl.config.saved import is_run
from ..rl.config.settings import RolloutConfig
from ..rl.experience.collector import Collector
from .display import say
from .flags import Values, typed

Env = Annotated[
    str | None,
    Parameter(help="A gymnasium id, file.py:Class, module:Class, an address or SUITE:ID; or a settings file or run."),
]
EnvArgs = Annotated[dict[str, Any] | None, Parameter(help="An argument for the constructor, as --env-args.KEY VALUE.")]
Tasks = Annotated[str | None, Parameter(help="A file of rows, if the environment needs one.")]
Reward = Annotated[str | None, Parameter(help="Without an environment: how the reply to a task's prompt is scored.")]
Where = Annotated[Isolation | None, Parameter(help="Where environments run. A process can be killed when it hangs.")]


def check(
    env: Env = None,
    *,
    env_args: EnvArgs = None,
    tasks: Tasks = None,
    reward: Reward = None,
    env_isolation: Where = None,
    model: str | None = None,
    episodes: int = 5,
    max_turns: int | None = None,
    max_prompt_length: int | None = None,
    timeout: float = 60,
) -> None:
    """Play an environment with arbitrary replies, and report what would go wrong in training.

    Args:
        model: Count tokens with this model's tokenizer, rather than estimate them.
        episodes: How many seeds to try.
        max_turns: Most replies in an episode; as in training if unset.
        max_prompt_length: The tokens that an episode must fit in; as in training if unset.
        timeout: Seconds for one call.
    """
    if episodes < 1:
        raise UsageError("episodes must be at least 1")
    limits = _given(max_turns=max_turns, max_prompt_length=max_prompt_length)
    collector = _collector(
        env, env_args, tasks=tasks, reward=reward, env_isolation=env_isolation, interaction=limits, model=model
    )
    tokenizer, budgets = None, collector.config.interaction
    if model:
        from ..agents.model.opening import load_tokenizer, locate  # Here, as it loads torch.

        tokenizer = load_tokenizer(locate(collector.config.model))
    with collector.pool as pool:
        report = check_env(
            pool,
            collector.tasks,
            episodes=episodes,
            max_turns=budgets.max_turns,
            timeout=timeout,
            count_tokens=tokenizer and (lambda text: len(tokenizer.tokenize(text))),
            max_length=budgets.max_prompt_length,
        )
    for note in report.notes:
        say(note)
    if report.problems:
        raise UsageError("\n".join(report.problems))
    passed = "signatures and types are right, a seed fixes the episode, and instances share no state"
    say(f"{concealed(env or tasks)} passed: {passed}")


def play(
    env: Env = None, *, env_args: EnvArgs = None, tasks: Tasks = None, reward: Reward = None, seed: int = 0
) -> None:
    """Play one episode at the keyboard. Call a tool as /NAME {"argument": ...}; leave with Ctrl-D.

    Args:
        seed: The environment's seed, and the number of the row, counted from 0.
    """
    if seed < 0:
        raise UsageError(f"seed must be 0 or more, not {seed}")
    collector = _collector(env, env_args, tasks=tasks, reward=reward)
    rows = collector.tasks
    # The loop runs only during a call, so that Ctrl-C at the prompt is an ordinary interrupt.
    with collector.pool as pool, asyncio.Runner() as loop:
        lease = contextlib.AsyncExitStack()
        instance = loop.run(lease.enter_async_context(pool.lease(seed)))
        step = loop.run(instance.reset(seed, {"task": rows[seed % len(rows)]} if rows else None))
        tools, total = step.info.get("tools") or (), 0.0
        if step.info.get("system"):
            say(f"[system] {step.info['system']}")
        for tool in tools:
            say(f"[tools] {json.dumps(tool.get('function', tool), ensure_ascii=False)}")
        _show(step)
        while not (step.terminated or step.truncated) and (action := _ask(step, bool(tools))) is not None:
            step = loop.run(instance.step(action))
            total += step.reward
            _show(step)
        loop.run(lease.aclose())
    say(f"{'terminated' if step.terminated else 'truncated' if step.truncated else 'left'}; total reward {total:g}")


def serve_env(
    env: Env,
    *,
    env_args: EnvArgs = None,
    host: str = "127.0.0.1",
    port: int = 8700,
    env_isolation: Where = None,
    max_envs: int = 1024,
    idle_timeout: float = 1800,
    call_timeout: float = 900,
) -> None:
    """Serve an environment over HTTP, for `--env http://HOST:PORT`.

    Args:
        host: The address to listen on. Any but loopback needs a secret in TURNGYM_ENV_TOKEN, on both sides.
        port: The port; 0 picks a free one.
        max_envs: Most live environments. Further episodes wait.
        idle_timeout: Seconds without a call after which an instance is closed.
        call_timeout: Seconds for one reset or step.
    """
    with _collector(env, env_args, env_isolation=env_isolation, max_envs=max_envs).pool as pool:
        token = os.environ.get(EnvServer.token_env, "").strip()
        server = EnvServer(pool, host, port, token, idle_timeout, call_timeout)
        asyncio.run(server.serve(lambda url: say(f"serving {concealed(env)} at {url}")))


def _collector(env: str | None, env_args: Values | None, **flags: Any) -> Collector:
    """The game that `env` and the flags name, as training would set it up."""
    settings = read_settings(env) if env and (env.endswith(".toml") or is_run(env)) else _given(env=env)
    keys, limits = keys_with("game", RolloutConfig), settings.get("interaction", {})
    game = {key: value for key, value in settings.items() if key in keys}
    game["interaction"] = {key: value for key, value in limits.items() if f"interaction.{key}" in keys}
    values = merged(game, _given(env_args=env_args and _typed_table(env_args), **flags))
    refuse_recorded_objects(values)
    collector = Collector(RolloutConfig(**{"model": None} | values))
    collector.require_game()
    return collector


def _given(**flags: Any) -> Values:
    return {key: value for key, value in flags.items() if value is not None}


def _typed_table(table: Values) -> Values:
    return {
        key.replace("-", "_"): _typed_table(value) if isinstance(value, dict) else typed(value)
        for key, value in table.items()
    }


def _show(step: Step) -> None:
    seen = step.observation
    if text := seen if isinstance(seen, str) else "\n".join(f"[{m['role']}] {m.get('content') or ''}" for m in seen):
        say(text)
    if step.reward:
        say(f"[reward] {step.reward:g}")


def _ask(step: Step, has_tools: bool) -> Action | None:
    """The next action, or None at the end of input."""
    choices = step.info.get("choices")
    while True:
        if choices:
            say(f"[choices] {' | '.join(choices[:30])}{' | ...' * (len(choices) > 30)}")
        try:
            text = input("> ")
        except EOFError:
            return None
        if choices:
            if near := [each for each in choices if each.strip() == text.strip()]:
                return Action(text if text in near else near[0], stop="choice")
            say("That is not one of the choices.")
        elif has_tools and text.startswith("/"):
            name, _, rest = text[1:].partition(" ")
            if isinstance(arguments := typed(rest or "{}"), dict):
                return Action(tool_calls=[ToolCall("call_0", name, arguments)])
            say('Write a call as /NAME {"argument": ...}')
        else:
            return Action(text)
