"""The `turngym` command. A user's mistake prints one message and exits with 2; any other failure exits with 1."""

import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App, CycloptsError

from ..envs import EnvError, UsageError, printable
from ..envs.support.redaction import remember, scrub
from ..rl.config.settings import RolloutConfig, TrainConfig
from . import env_commands, run_commands, sweep_command, view_commands
from .flags import with_flags

app = App(
    name="turngym",
    help="Train multi-turn language agents on gymnasium environments.",
    help_format="plaintext",
    version=lambda: version("turngym"),
    result_action="return_value",
)
app.command(with_flags(TrainConfig, run_commands.train), name="train", sort_key=0)
app.command(with_flags(RolloutConfig, run_commands.rollout), name="rollout", sort_key=1)
app.command(with_flags(RolloutConfig, run_commands.evaluate), name="eval", sort_key=2)
app.command(env_commands.check, sort_key=3)
app.command(env_commands.play, sort_key=4)
app.command(env_commands.serve_env, sort_key=5)
app.command(view_commands.view, sort_key=6)
app.command(with_flags(view_commands.ProxyConfig, view_commands.proxy), name="proxy", sort_key=7)
app.command(sweep_command.sweep, sort_key=8)


def main(arguments: Sequence[str] | None = None) -> int:
    remember(list(sys.argv[1:] if arguments is None else arguments))
    try:
        app(arguments, exit_on_error=False, print_error=False)
    except (CycloptsError, UsageError, EnvError, OSError) as error:
        print(f"error: {printable(scrub(str(error)))}", file=sys.stderr)
        return 2 if isinstance(error, CycloptsError | UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except Exception:
        print(printable(scrub(traceback.format_exc())), end="", file=sys.stderr)
        return 1
    return 0
