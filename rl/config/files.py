"""Settings to and from TOML.

A relative path in a file is looked for beside that file, and then in the working directory. A run records its paths
in full, so that its config.toml works from anywhere.
"""

import hashlib
import json
import os
import tomllib
from collections.abc import Callable, Container, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from ...agents.settings import Settings, keys_with
from ...envs import UsageError, name_of, plain_json
from ...envs.support.redaction import ROW_KEYS, concealed
from ...envs.tasks.files.decoding import read_text
from ...envs.tasks.files.reading import as_given
from ..algorithms.config import AlgorithmConfig
from ..registry import ALGORITHMS
from .saved import is_run, record_of, trained_weights
from .settings import RolloutConfig, TrainConfig

_PATH_KEYS = {name.rpartition(".")[2]: kind for name, kind in keys_with("path", TrainConfig).items()}
"""By their last names, since the members of a mixture and the table of a reward have these keys too."""
_PATH_KEYS["eval_tasks"] = "any"  # Only a member of a mixture has it.
_CODE_KEYS = {"reward", "tools", "name", "opponent", "describe", "parse"}
"""Where `file.py:name` is code to load, in `env_args` too."""
_NAMED_TABLES = {"algorithm", *keys_with("named", TrainConfig)}
"""Where a bare name is short for a table that holds only that `name`."""
_OBJECT = "<Python object> "


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The keys of a TOML file, or of a run's folder, to be given to a config class."""
    path = Path(path).expanduser()
    if is_run(path):
        path /= "config.toml"
    if path.is_dir():
        raise UsageError(
            f"{path} is neither a settings file nor the folder of a training run; a model is given as --model"
        )
    if not path.is_file():
        raise UsageError(f"there is no settings file {path}")
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    if path.name == "config.toml" and is_run(path.parent):
        values["output_dir"] = str(path.parent)  # The folder may have been moved or copied.
        if values.get("algorithm", {}).get("name") in ALGORITHMS.parts:
            # Spelled out, one algorithm's defaults would win over those of another that a flag names.
            values["algorithm"] = AlgorithmConfig.changes(values["algorithm"])
    return _with_paths(values, lambda name: path.parent / name)


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, table by table."""
    result = dict(base)
    for key, value in changes.items():
        if key in _NAMED_TABLES and isinstance(value, Mapping) and isinstance(result.get(key), str):
            result[key] = {"name": result[key]}
        both_tables = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both_tables else value
    return result


def without_training(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """What a training run's settings say about playing, with the weights that it learned. Its folder stays its own."""
    training = values.keys() & (TrainConfig.model_fields.keys() - RolloutConfig.model_fields.keys())
    run, model = values.get("output_dir"), values.get("model")
    if not training and not is_run(run):
        return dict(values)
    # A live model was trained in place, and one that `changes` names takes the place of the run's.
    if is_run(run) and isinstance(model, str | os.PathLike) and "model" not in changes:
        trained = str(record_of(run).get("settings", {}).get("model"))
        if Path(trained).name != Path(model).name and not is_run(model):
            raise UsageError(f"{run} holds a run of {trained}, not of {model}; say which to play with --model")
        values = {**values, "model": trained_weights(str(run)), "tokenizer": None}  # It is saved with the weights.
    dropped = {*training, "output_dir", *(changes.keys() & {"tasks"})}
    return {key: value for key, value in values.items() if key not in dropped}


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one, with dotted keys."""
    flat = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def nested(name: str, value: Any) -> dict[str, Any]:
    """The tables that give a value to this dotted name."""
    return reduce(lambda inner, key: {key: inner}, reversed(name.split(".")), value)


def recorded(config: Settings) -> dict[str, Any]:
    """The resolved settings as TOML can hold them. A Python object becomes its name, and rows their hash.

    All that is stored or sent of settings comes from here, and holds no secret.
    """
    return _with_paths(concealed(_plain(config)), lambda name: Path(name).expanduser().resolve())


def refuse_recorded_objects(values: Mapping[str, Any]) -> None:
    """Settings that were recorded from Python cannot be run until their objects are given again."""
    for key, value in flattened(values).items():
        is_rows = key.rpartition(".")[2] in ROW_KEYS and not isinstance(value, str)
        if not is_rows and _OBJECT in str(value):
            raise UsageError(f"{key} was recorded from Python ({str(value).replace(_OBJECT, '')}); pass it again")


def _plain(value: Any, key: str = "") -> Any:
    if isinstance(value, Settings):
        return {name: _plain(item, name) for name, item in value if item is not None}
    if isinstance(value, os.PathLike):
        return str(value)
    if type(value) in (str, int, float, bool):
        return value
    if key in ROW_KEYS:
        rows = as_given(value)
        some = [rows[at] for at in range(0, len(rows), len(rows) // 64 + 1)]
        sample = json.dumps(some, default=_spelled, skipkeys=True)
        return f"{_OBJECT}{len(rows)} rows, {hashlib.sha256(sample.encode()).hexdigest()[:12]}"
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _OBJECT + ("None" if value is None else name_of(value))


def _spelled(value: Any) -> Any:
    """As `plain_json`, but never with an address in memory, which would differ when the run resumes."""
    plain = plain_json(value)
    return name_of(value) if isinstance(plain, str) else plain


def _with_paths(value: Any, locate: Callable[[str], Path], key: str = "", paths: Container[str] = _PATH_KEYS) -> Any:
    """`value` with each name of a file or folder replaced by its location, if something is there."""
    if isinstance(value, dict):
        paths = set() if key.endswith(("_args", "_kwargs")) else paths  # There, any key may be the user's own.
        return {name: _with_paths(item, locate, name, paths) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_paths(item, locate, key, paths) for item in value]
    if isinstance(value, str) and value and (key in paths or (key in _CODE_KEYS and ".py:" in value)):
        file, colon, name = value.partition(".py:")
        location = locate(file + colon[:3])
        # A bare word is a name, such as a gymnasium id or a kind of reward, unless the key can hold a folder.
        is_path = location.suffix == ".py" or _PATH_KEYS.get(key) != "code"
        if is_path and os.path.exists(location):
            return str(location) + colon[3:] + name
    return value
