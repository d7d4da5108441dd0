"""Flags and the reference page, both derived from the config classes."""

import inspect
import json
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from ..interactions.config import Settings
from ..rl.config import TrainConfig, options, sections
from ..rl.config_files import merged, read_settings, refuse_recorded_objects

Values = dict[str, Any]

_NOT_OFFERED = {"interaction.output_dir"}
_ALIASES = {"algorithm.name": "--algorithm", "optimizer.lr": "--lr"}


def with_flags(cls: type[Settings], command: Callable[[Values, Values], None]) -> Callable[..., None]:
    """`command(file's settings, flags' settings)` as a function that takes a file, and a flag for each option."""

    fields = {name.replace(".", "__"): field for name, field in options(cls)}

    def run(config: Path | None = None, /, **flags: Any) -> None:
        changes: Values = {}
        for name, value in flags.items():
            *table, key = name.split("__")
            value = {inner: typed(text) for inner, text in value.items()} if isinstance(value, dict) else value
            if isinstance(value, list) and len(value) == 1 and typing.get_origin(fields[name].annotation) is not list:
                value = value[0]  # The key takes one value or several.
            (changes.setdefault(table[0], {}) if table else changes)[key] = value
        settings = read_settings(config) if config else {}
        refuse_recorded_objects(merged(settings, changes))
        command(settings, changes)

    groups = {name: Group.create_ordered(f"[{name}]" if name else "Settings") for name in ("", *sections(cls))}
    file = Annotated[Path | None, Parameter(help="A TOML file of settings. Flags override it.", group=groups[""])]
    parameters = [inspect.Parameter("config", inspect.Parameter.POSITIONAL_ONLY, default=None, annotation=file)]
    parameters += [
        _flag(name, field, groups[name.rpartition(".")[0]]) for name, field in options(cls) if name not in _NOT_OFFERED
    ]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__doc__ = command.__doc__
    return run


def _flag(name: str, field: FieldInfo, group: Group) -> inspect.Parameter:
    """Only the type of a value is parsed here. The config class checks it, as it does a file's."""
    kinds = {typing.get_origin(kind) or kind for kind in (field.annotation, *typing.get_args(field.annotation))}
    shapes = {dict: dict[str, str], list: list[str], bool: bool, Literal: field.annotation}
    single = next((kind for kind in (int, float, Path) if kind in kinds), str)
    shape = shapes.get(typing.get_origin(field.annotation) or field.annotation, list[str] if list in kinds else single)
    flag = "--" + name.replace("_", "-")
    default, usage = _default(field), f" Give each as {flag}.KEY VALUE." if dict in kinds else ""
    parameter = Parameter(
        name=flag,
        alias=_ALIASES.get(name),
        help=f"{field.description}{usage}" + (f" [default: {default}]" if default else ""),
        group=group,
        show_default=False,
        negative=None if shape is bool else (),
        consume_multiple=list in kinds,
    )
    annotation: Any = Annotated[shape | None, parameter]
    return inspect.Parameter(
        name.replace(".", "__"), inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def typed(text: str) -> Any:
    """A value of a free-form table: JSON where it is that, such as 4 or false, and otherwise the text."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _default(field: FieldInfo) -> str:
    if field.is_required() or field.default in (None, [], {}):
        return ""
    return field.default if isinstance(field.default, str) else json.dumps(field.default)


def reference() -> str:
    """The text of docs/settings.md."""
    lines = [
        "# Settings",
        "",
        "A key can be in a TOML file, given to `TrainConfig`, or a flag: `max_turns` under `[interaction]` is",
        "`--interaction.max-turns`. This page is the output of `python -m turngym.cli.flags`.",
    ]
    for table, kind in {"": TrainConfig, **sections(TrainConfig)}.items():
        lines += [
            "",
            f"## `[{table}]`\n\n{kind.__doc__}" if table else "## Top level",
            "",
            "|key|default|meaning|",
            "|-|-|-|",
        ]
        for name, field in options(TrainConfig):
            if name.rpartition(".")[0] == table and name not in _NOT_OFFERED:
                choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is Literal else ()
                meaning = f"{field.description}" + (f" One of {', '.join(choices)}." if choices else "")
                lines.append(f"|`{name.rpartition('.')[2]}`|{_default(field)}|{' '.join(meaning.split())}|")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
