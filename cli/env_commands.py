"""The commands that need no model: `check`, `play` and `serve-env`."""

import asyncio
import contextlib
import json
import os
import signal
from typing import Annotated, Any

from cyclopts import Parameter

from ..envs import Action, EnvPool, Isolation, Step, ToolCall, UsageError, load_tasks, printable
from ..envs.checker import check_env
from ..envs.remote import TOKEN_ENV
from ..envs.server import EnvServer
from .flags import typed

EnvArgs = Annotated[dict[str, str] | None, Parameter(help="An argument for the constructor, as --env-args.NAME VALUE.")]


def check(
    env: str,
    /,
    *,
    env_args: EnvArgs = None,
    tasks: str | None = None,
    env_isolation: Isolation = "thread",
    model: str | None = None,
    episodes: int = 5,
    max_turns: int = 50,
    max_prompt_length: int = 4096,
    timeout: float = 60,
) -> int:
    """Play an environment with arbitrary replies, and report what would go wrong in training.

    Args:
        env: A gymnasium id, file.py:Class, module:Class, an http:// address, or SUITE:ID.
        tasks: A file of rows, if the environment needs one.
        env_isolation: Where the environment runs.
        model: Count tokens with this model's tokenizer, rather than estimate them.
        episodes: How many seeds to try.
        max_turns: Most replies in an episode.
        max_prompt_length: The tokens that an episode must fit in.
        timeout: Seconds for one call.
    """
    if min(episodes, max_turns) < 1:
        raise UsageError("episodes and max_turns must be at least 1")
    with _pool(env, env_args, env_isolation) as pool:
        rows, tokenizer = load_tasks(tasks) if tasks else None, _tokenizer(model) if model else None
        report = check_env(
            pool,
            rows,
            episodes=episodes,
            max_turns=max_turns,
            timeout=timeout,
            count_tokens=tokenizer and (lambda text: len(tokenizer.tokenize(text))),
            max_length=max_prompt_length,
        )
    for note in report.notes:
        _say(note)
    if report.problems:
        raise UsageError("\n".join(report.problems))
    _say(f"{env} passed: signatures and types are right, a seed fixes the episode, and instances share no state")
    return 0


def play(env: str, /, *, env_args: EnvArgs = None, tasks: str | None = None, seed: int = 0) -> None:
    """Play one episode at the keyboard. Call a tool as /NAME {"argument": ...}; leave with Ctrl-D.

    Args:
        env: A gymnasium id, file.py:Class, module:Class, an http:// address, or SUITE:ID.
        tasks: A file of rows, if the environment needs one.
        seed: The environment's seed, and the number of the row, counted from 0.
    """
    if seed < 0:
        raise UsageError(f"seed must be 0 or more, not {seed}")
    rows = load_tasks(tasks) if tasks else None
    # The loop runs only during a call, so that Ctrl-C at the prompt is an ordinary interrupt.
    with _pool(env, env_args) as pool, asyncio.Runner() as loop:
        lease = contextlib.AsyncExitStack()
        instance = loop.run(lease.enter_async_context(pool.lease(seed)))
        step = loop.run(instance.reset(seed, {"task": rows[seed % len(rows)]} if rows else None))
        tools, total = step.info.get("tools") or (), 0.0
        if step.info.get("system"):
            _say(f"[system] {step.info['system']}")
        for tool in tools:
            _say(f"[tools] {json.dumps(tool.get('function', tool), ensure_ascii=False)}")
        _show(step)
        while not (step.terminated or step.truncated) and (action := _ask(step, bool(tools))) is not None:
            step = loop.run(instance.step(action))
            total += step.reward
            _show(step)
        loop.run(lease.aclose())
    _say(f"{'terminated' if step.terminated else 'truncated' if step.truncated else 'left'}; total reward {total:g}")


def serve_env(
    env: str,
    /,
    *,
    env_args: EnvArgs = None,
    host: str = "127.0.0.1",
    port: int = 8700,
    env_isolation: Isolation = "thread",
    max_envs: int = 1024,
    idle_timeout: float = 1800,
    call_timeout: float = 900,
) -> None:
    """Serve an environment over HTTP, for `--env http://HOST:PORT`.

    Args:
        env: A gymnasium id, file.py:Class, module:Class, or SUITE:ID.
        host: The address to listen on. Any but loopback needs a secret in TURNGYM_ENV_TOKEN, on both sides.
        port: The port; 0 picks a free one.
        env_isolation: Where environments run. A process can be killed when it hangs.
        max_envs: Most live environments. Further episodes wait.
        idle_timeout: Seconds without a call after which an instance is closed.
        call_timeout: Seconds for one reset or step.
    """

    async def serve(server: EnvServer) -> None:
        stop = asyncio.Event()
        with contextlib.suppress(NotImplementedError):  # Windows has only Ctrl-C.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        async with server:
            _say(f"serving {env} at {server.url}")
            await stop.wait()

    with _pool(env, env_args, env_isolation, max_envs) as pool:
        asyncio.run(
            serve(EnvServer(pool, host, port, os.environ.get(TOKEN_ENV, "").strip(), idle_timeout, call_timeout))
        )


def _pool(
    env: str, env_args: dict[str, str] | None, isolation: Isolation = "thread", most: int | None = None
) -> EnvPool:
    return EnvPool(env, {name: typed(text) for name, text in (env_args or {}).items()}, isolation, most)


def _tokenizer(model: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load the tokenizer of {model}: {error}") from None


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _show(step: Step) -> None:
    seen = step.observation
    if text := seen if isinstance(seen, str) else "\n".join(f"[{m['role']}] {m.get('content') or ''}" for m in seen):
        _say(text)
    if step.reward:
        _say(f"[reward] {step.reward:g}")


def _ask(step: Step, has_tools: bool) -> Action | None:
    """The next action, or None at the end of input."""
    choices = step.info.get("choices")
    while True:
        if choices:
            _say(f"[choices] {' | '.join(choices[:30])}{' | ...' * (len(choices) > 30)}")
        try:
            text = input("> ")
        except EOFError:
            return None
        if choices:
            if typed_in := [each for each in choices if each == text] or [
                c for c in choices if c.strip() == text.strip()
            ]:
                return Action(typed_in[0], stop="choice")
            _say("That is not one of the choices.")
        elif has_tools and text.startswith("/"):
            name, _, rest = text[1:].partition(" ")
            if isinstance(arguments := typed(rest or "{}"), dict):
                return Action(tool_calls=[ToolCall("call_0", name, arguments)])
            _say('Write a call as /NAME {"argument": ...}')
        else:
            return Action(text)
