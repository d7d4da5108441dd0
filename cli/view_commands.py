"""`turngym view` and `turngym proxy`."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from ..envs import UsageError
from ..interactions import InteractionConfig
from ..interactions.proxy import Proxy
from ..rl.config.files import merged
from ..rl.config.settings import TrainConfig
from . import run_commands
from .display import byte_bar, say
from .flags import Values

_A_YEAR = 365 * 86400.0


def view(
    *runs: Path, export: Path | None = None, episodes: int = 2000, host: str = "127.0.0.1", port: int = 8600
) -> None:
    """Serve a page of curves, episodes and tokens, which follows the runs as they train.

    Args:
        runs: Runs' folders, a folder of runs, or episode files; runs/ if none is given.
        export: Write the page to this HTML file instead.
        episodes: About how many episodes of each run an export holds.
        host: The address to listen on. Any but loopback needs a secret in TURNGYM_VIEW_TOKEN.
        port: The port; 0 picks a free one.
    """
    from ..interactions import viewer

    if export and export.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--export writes a page, so its name must end in .html, unlike {export}")
    if episodes < 0:
        raise UsageError(f"episodes must be 0 or more, not {episodes}")
    opened = viewer.open_runs(_expanded(runs or [Path("runs")]))
    server = viewer.ViewServer(opened, host, port, os.environ.get(viewer.ViewServer.token_env, "").strip())
    with byte_bar("indexing") as progress:
        counts = [run.refresh(progress)["count"] for run in opened]
    if export:
        export.write_text(viewer.export(opened, episodes), encoding="utf-8")
        sampled = f", with about {episodes:,} episodes of each run; --episodes sets that" * (max(counts) > episodes)
        return say(f"Wrote {export}{sampled}.")
    asyncio.run(server.serve(lambda url: say(f"{sum(counts):,} episodes at {url}")))


def _expanded(paths: Sequence[Path]) -> list[Path]:
    """A folder of runs stands for each of them. Among several, what holds nothing to show is passed over."""

    def inside(path: Path, depth: int) -> list[Path]:
        holds_run = any(any(path.glob(part)) for part in ("run.json", "episodes", "*.jsonl"))
        if holds_run or path.suffix == ".jsonl" or not path.exists():
            return [path]
        return [run for each in sorted(path.glob("*/")) for run in inside(each, depth - 1)] if depth else []

    found = {path: inside(path.expanduser(), depth=2) for path in paths}  # A sweep's trials lie one deeper.
    if not any(found.values()):
        return list(paths)
    for path in (path for path, runs in found.items() if not runs):
        say(f"{path} holds no run, and is left out.")
    return [run for runs in found.values() for run in runs]


class ProxyConfig(TrainConfig):
    """The flags of `turngym proxy`."""

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a secret in TURNGYM_PROXY_TOKEN."""
    port: int = 8800
    """The port; 0 picks a free one."""
    train: bool = False
    """Train on the episodes, as `turngym train` does, rather than only record them."""


def proxy(settings: Values, flags: Values) -> None:
    """Serve OpenAI chat completions to agents in other processes, and record their episodes or train on them."""
    if any(key in source for source in (settings, flags) for key in ("env", "reward", "env_isolation")):
        raise UsageError("the proxy's workers play and give the reward: set none of env, reward and env_isolation")
    host, port, trains = (
        flags.pop(key, settings.pop(key, ProxyConfig.model_fields[key].default)) for key in ("host", "port", "train")
    )
    settings = merged({"interaction": {"reset_timeout": _A_YEAR}}, settings)  # An episode waits for a worker.
    timeout = merged(settings, flags)["interaction"].get("env_timeout", InteractionConfig().env_timeout)
    with Proxy(host, port, os.environ.get(Proxy.token_env, "").strip(), timeout) as server:
        say(f"{'proxy':<11}{server.url}")
        (run_commands.train if trains else run_commands.rollout)(settings, flags | {"env": server.environment})
