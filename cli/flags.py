"""Flags and the reference page, both derived from the config classes."""

import inspect
import json
import typing
from collections.abc import Callable, Iterable
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from ..agents.settings import Settings, options, sections, traits
from ..envs import UsageError
from ..envs.support.loading import question
from ..rl.config.files import merged, nested, read_settings
from ..rl.config.settings import TrainConfig
from ..rl.config.suggestions import near_settings

Values = dict[str, Any]

_HELP = "A TOML file of settings, or a run's folder. Flags override it."


def with_flags(cls: type[Settings], command: Callable[[Values, Values], None]) -> Callable[..., None]:
    """`command(file's settings, flags' settings)` as a function that takes a file, and a flag for each option."""
    fields = _offered(cls)

    def run(*config: str, **flags: Any) -> None:
        """`config` is all that cyclopts did not recognise: the file, keys of free-form tables, and mistakes."""
        given = {name.replace("__", "."): value for name, value in flags.items()}
        files, keys = _other_words(config, fields)
        pairs = [(name, _value(name, fields[name], value)) for name, value in given.items()] + keys
        changes = reduce(merged, (nested(name, value) for name, value in pairs), {})
        command(read_settings(files[0]) if files else {}, changes)

    groups = {name: Group.create_ordered(f"[{name}]" if name else "Settings") for name in ("", *sections(cls))}
    words = Annotated[str, Parameter(help=_HELP, group=groups[""], allow_leading_hyphen=True)]
    parameters = [inspect.Parameter("config", inspect.Parameter.VAR_POSITIONAL, annotation=words)]
    parameters += [_flag(name, field, groups[name.rpartition(".")[0]]) for name, field in fields.items()]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__doc__ = command.__doc__
    return run


def _offered(cls: type[Settings]) -> dict[str, FieldInfo]:
    return {name: field for name, field in options(cls) if traits(field).get("flag", True)}


def _flag(name: str, field: FieldInfo, group: Group) -> inspect.Parameter:
    """Only the type of a value is parsed here. The config class checks it, as it does a file's."""
    kinds = {typing.get_origin(kind) or kind for kind in (field.annotation, *typing.get_args(field.annotation))}
    shapes = {dict: str, list: list[str], bool: bool, Literal: field.annotation}
    single = next((kind for kind in (int, float, Path) if kind in kinds), str)
    shape = shapes.get(typing.get_origin(field.annotation) or field.annotation, list[str] if list in kinds else single)
    default = _default(field)
    usage = f" Give a key of it as {_spelled(name)}.KEY VALUE." if _is_table(field) else ""
    parameter = Parameter(
        name=_spelled(name),
        alias=traits(field).get("flag"),
        help=f"{field.description}{usage}" + (f" [default: {default}]" if default else ""),
        group=group,
        show_default=False,
        negative=None if shape is bool else (),
        consume_multiple=list in kinds,
    )
    annotation: Any = Annotated[shape | None, parameter]
    keyword = name.replace(".", "__")
    return inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _value(name: str, field: FieldInfo, value: Any) -> Any:
    if _is_table(field) and value.startswith("{"):
        if not isinstance(table := typed(value), dict):
            raise UsageError(f"{_spelled(name)} is not valid JSON; give each key as {_spelled(name)}.KEY VALUE")
        return table
    if isinstance(value, list) and len(value) == 1 and typing.get_origin(field.annotation) is not list:
        return value[0]  # The key takes one value or several.
    return value


def _other_words(given: Iterable[str], fields: dict[str, FieldInfo]) -> tuple[list[str], list[tuple[str, Any]]]:
    """The settings file, if there is one; and the dotted name and the value of each key of a free-form table."""
    files, keys, words = [], [], iter(given)
    tables = tuple(f"{name}." for name, field in fields.items() if _is_table(field))
    for word in words:
        flag, equals, value = word.partition("=")
        name = flag.lstrip("-").replace("-", "_")
        if not word.startswith("-"):
            files.append(word)
        elif not name.startswith(tables):
            raise UsageError(_unknown(flag, name, fields))
        elif not equals and (value := next(words, "--")).startswith("--"):
            raise UsageError(f"{flag} needs a value")
        else:
            keys.append((name, typed(value)))
    for word in files:
        if ".py:" in word or word.endswith(".py"):
            raise UsageError(f"{word} is not a settings file; give an environment as --env FILE.py:CLASS")
        if word.lower() in ("true", "false"):
            raise UsageError(f"a switch stands alone, or is joined to its value, as in --shard={word.lower()}")
        if "=" in word and not Path(word).exists():
            raise UsageError(f"give a setting as a flag: {_spelled(word.partition('=')[0])} VALUE")
    if len(files) > 1:
        raise UsageError(f"only one settings file or run can be given, and the rest by flags, not {' '.join(files)}")
    return files, keys


def _unknown(flag: str, name: str, fields: dict[str, FieldInfo]) -> str:
    if name.startswith("resume"):
        return f"there is no {flag}: `turngym train RUN` resumes a run, as does the same command with its --output-dir"
    if name in dict(options(TrainConfig)):
        return f"{flag} is not an option of this command"
    of_section = [each for each in fields if each.startswith(f"{name}.")]
    return f"unknown option {flag}{question([*map(_spelled, of_section[:1] or near_settings(name, fields))])}"


def _is_table(field: FieldInfo) -> bool:
    """Whether the option holds keys that no config class declares."""
    return "named" in traits(field) or typing.get_origin(field.annotation) is dict


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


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
        "# Settings\n",
        "A key can be in a TOML file, given to `TrainConfig`, or a flag: `max_turns` under `[interaction]` is",
        "`--interaction.max-turns`. This page is the output of `python -m turngym.cli.flags`.",
    ]
    for table, kind in {"": TrainConfig, **sections(TrainConfig)}.items():
        heading = f"`[{table}]`\n\n{kind.__doc__}" if table else "Top level"
        lines += [f"\n## {heading}\n", "|key|default|meaning|", "|-|-|-|"]
        for name, field in _offered(TrainConfig).items():
            if name.rpartition(".")[0] == table:
                choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is Literal else ()
                meaning = f"{field.description}" + (f" One of {', '.join(choices)}." if choices else "")
                lines.append(f"|`{name.rpartition('.')[2]}`|{_default(field)}|{' '.join(meaning.split())}|")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
