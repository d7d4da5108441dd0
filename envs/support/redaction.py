"""The one place that knows what a secret is, and takes it out of what is stored, shown or sent on.

A process learns its secrets from its environment variables and its settings. `hide` takes out only those, so it is
safe for text that a model plays or trains on. `scrub` is for errors, and also takes out what has a credential's form.
"""

import json
import os
import re
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "[hidden]"
WITHHELD = "${hidden}"
"""In recorded settings. It has to be given again, so it must not be something that a user might write."""
ROW_KEYS = frozenset({"tasks", "eval_tasks", "data", "sft_warmup_dataset"})
"""The settings that hold rows. A column of those is data, whatever its name."""
VARIABLE = re.compile(r"\$\{env:(\w+)\}")

_DUMMY = r"not[ _-](?:needed|used|required|set)"
_STAND_IN = re.compile(
    rf"[$*.]*|{re.escape(HIDDEN)}|{re.escape(WITHHELD)}|<.*>|[A-Z_]{{0,40}}(?:KEY|TOKEN|PASSWORD)|PASS"
    rf"|(?i:empty|none|dummy|unused|placeholder|your[_-][a-z_-]+|{_DUMMY}|true|false|yes|no)"
    r"|(?:\w+\.)*(?:password|api_key|environ|getenv)|is|must|to|and|or|for|with|followed|flag|option|required"
)
"""What stands where a secret would: a dummy, a switch, a name in code, or the next word of a sentence."""
_MOST_ITEMS, _MOST_LEVELS, _LONGEST = 1000, 16, 100_000
_ALWAYS = (
    r"(?:pass(?:word|wd|phrase)|api[_-]?keys?|(?:access|secret|private|subscription)[_-]?key|authorization"
    r"|(?:access|auth|api|bearer|refresh|hf)[_-]?token|(?:client|api|app)[_-]?secret|(?<=;)pwd)"
)
"""Endings of names that hold a secret whatever its value."""
_OFTEN = r"(?:key|token|secret|auth|credentials?|cookie|signature|(?<![a-z])(?:sig|pass|pat)|(?<=[_-])pwd)"
"""Those that as often name something else, such as `answer_key`, `pad_token` or a game's `secret`."""
_IS_ALWAYS, _IS_OFTEN = (re.compile(rf"{endings}\Z", re.IGNORECASE) for endings in (_ALWAYS, _OFTEN))
_NAMES_VARIABLE = re.compile(r"(?:key|token|password|secret)[_-]env\Z")
_VALUE = r"""[^\s"'`&,;<>(){}\[\]]"""
_COLUMN = r"(?-i:[a-z]{1,12}\d{0,4}[a-z]?(?:_[a-z]{1,12}\d{0,4}[a-z]?)+)"
"""A name such as `gsm8k_answer`, which is what many a `key` holds."""
_PORT = r"\d*(?:/|[?,]\w+[=:])"
_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        rf"""://[^\s/:"'\[]{{0,256}}:(?!{_PORT})(?P<secret>[^\s"'][^\s"'@]{{0,256}}(?:@[^\s/"']{{0,256}})?)@(?!sha256:)""",
        r"""://(?P<secret>[^\s/:@"']{16,1024})@""",
        rf"[?&][\w-]{{0,40}}(?:{_OFTEN}|appid)=(?!{_COLUMN}(?!{_VALUE}))(?P<secret>{_VALUE}{{8,}})",
        rf"""(?<!\S)--(?:[\w.-]{{0,40}}[_.-])?{_ALWAYS}(?: +|=)(?P<q>["'])(?P<secret>[^"'\n]{{1,1024}})(?P=q)""",
        rf"""(?<!\S)--(?:[\w.-]{{0,40}}[_.-])?{_ALWAYS}(?: +|=)(?P<secret>[^\s"'-]\S*)""",
        rf"""(?<!\S)--[\w.-]{{0,40}}{_OFTEN}(?: +|=)["']?(?P<random>{_VALUE}+)""",
        rf"{_ALWAYS}=(?P<secret>{_VALUE}+)",
        rf"""{_ALWAYS}["']? ?[:=] ?\[?b?["']?(?:Token )?(?P<random>{_VALUE}+)""",
        rf"""(?:token|secret)(?:=["']?|["']: ?["'])(?P<random>{_VALUE}{{16,}})""",
        rf"\b(?:Bearer|Basic) (?P<random>{_VALUE}+)",
        r"(?<![\w-])(?P<random>(?-i:(?:sk|xai|tvly|glpat|xox[bp])-|(?:hf|gsk|gh[pos]|github_pat)_|AIza)[\w-]{16,})",
    )
]
"""Credentials within text. A group named `random` counts only if it does not read as words."""
_WORD = re.compile(r"(?:[A-Z]{1,20}|[A-Za-z][a-z]{0,19}(?:[A-Z][a-z]{2,19})*)\d{0,2}|\d{1,4}[A-Za-z]?")
_TOO_COMMON = re.compile(r"(?s).{0,5}|[A-Za-z][a-z]{0,15}|[A-Z]{0,8}|[\d.]{0,11}|[<\[].*[>\]]|" + _DUMMY)
"""Hiding such a password everywhere would spoil ordinary text, as would `postgres` or `<|endoftext|>`."""


_spellings: dict[str, str] = {}
"""Each spelling of this process's secrets, the longest first, and what stands in its place."""
_variables: dict[str, str] = {}
"""The environment variables as they were last read."""
_adding = threading.Lock()


def remember(settings: Any) -> None:
    """Learn the secrets in settings, or in arguments, and in the environment variables as they are now."""
    _read_variables()
    mapped(settings, _learn)


def hide(value: Any) -> Any:
    """Text, or plain data, without the secrets that this process knows. All else is exactly as it was."""
    if not (spellings := _known()):
        return value
    if isinstance(value, str):
        for spelling, replacement in spellings.items():
            if spelling in value:
                value = value.replace(spelling, replacement)
        return value
    if type(value) is dict:
        return {key: hide(item) for key, item in value.items()}
    return type(value)(map(hide, value)) if type(value) in (list, tuple) else value


def hide_in_json(text: str) -> str:
    """`hide` for compact JSON. Only its strings change, and it is parsed only if one has to."""
    if any(json.dumps(spelling)[1:-1] in text for spelling in _known()):
        return json.dumps(hide(json.loads(text)), separators=(",", ":"))
    return text


def scrub(text: str) -> str:
    """An error without known secrets, passwords in addresses, keys in queries and flags, or bearer tokens."""
    _read_variables()
    return _without_forms(hide(text))


def concealed(settings: Any) -> Any:
    """Settings as they may be stored: with `WITHHELD` for each secret. The name of a variable stays."""

    def conceal(key: str, value: Any) -> Any:
        if _is_secret(key, value):
            return WITHHELD
        if isinstance(value, str) and (text := _without_forms(hide(value))) != value:
            return text.replace(HIDDEN, WITHHELD)
        return value

    return mapped(settings, conceal)


def mapped(settings: Any, change: Callable[[str, Any], Any]) -> Any:
    """Settings with `change(key, value)` for each value. The items of a list have the list's key.

    A list or table in which nothing changes stays the same object, as its owner may go on using it. Rows, and what is
    too large or too deep to be settings, such as a corpus or a graph, are passed over.
    """
    done: dict[tuple[int, str], Any] = {}

    def visit(key: str, value: Any, levels: int) -> Any:
        if not isinstance(value, dict) and type(value) not in (list, tuple):
            return change(key, value)
        if not levels or len(value) > _MOST_ITEMS or (key in ROW_KEYS and not isinstance(value, dict)):
            return value
        if (place := (id(value), key)) not in done:
            done[place] = value  # What a cycle leads back to.
            items = list(value.values()) if isinstance(value, dict) else value
            new = [visit(name, item, levels - 1) for name, item in zip(_keys(key, value), items, strict=True)]
            if any(one is not other for one, other in zip(new, items, strict=True)):
                done[place] = dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)
        return done[place]

    return visit("", settings, _MOST_LEVELS)


def _keys(key: str, value: Any) -> list[str]:
    """The key of each item. In a command, a flag names the word after it."""
    if isinstance(value, dict):
        return list(map(str, value))
    flags = [item if isinstance(item, str) and re.fullmatch(r"--[\w.-]+", item) else key for item in value]
    return [key, *flags][:-1]


def _is_secret(key: str, text: Any) -> bool:
    """Whether the whole of a setting's value is one."""
    if type(text) is not str:  # A flag's digits are read as a number.
        return type(text) is int and text > 1 and bool(_IS_ALWAYS.search(key))
    if _STAND_IN.fullmatch(text) or VARIABLE.search(text) or _is_path(text):
        return False
    if _NAMES_VARIABLE.search(key):  # A key is often pasted where its variable's name belongs.
        return text not in os.environ and not re.fullmatch(r"[A-Z][A-Z0-9_]*|[a-z_]+", text)
    if key.startswith("--") and text.startswith("--"):
        return False
    is_short = key.rpartition(".")[2] == "key" and len(text) < 16  # As a reward's is.
    names_a_column = is_short or (key.endswith("key") and re.fullmatch(_COLUMN, text))
    return bool(_IS_ALWAYS.search(key) or (_IS_OFTEN.search(key) and _is_random(text) and not names_a_column))


def _known() -> dict[str, str]:
    if len(os.environ) != len(_variables):  # Reading them all would take longer than many steps.
        _read_variables()
    return _spellings


def _read_variables() -> None:
    global _variables
    variables = {name: os.environ.get(name, "") for name in os.environ}  # Another thread may delete one.
    for name, value in variables.items() - _variables.items():
        names_a_column = name.upper().endswith("KEY") and len(value) < 16 and not _is_random(value.strip())
        if _IS_ALWAYS.search(name) or (_IS_OFTEN.search(name) and not names_a_column):
            _add(value)
        _learn_forms(value)
    _variables = variables


def _add(secret: str) -> None:
    if not _TOO_COMMON.fullmatch(secret := secret.strip()) and not _is_path(secret):
        raw = secret.encode(errors="replace")
        spellings = secret, quote(raw), quote(raw, ""), quote_plus(raw), json.dumps(secret)[1:-1], repr(secret)[1:-1]
        _replace(dict.fromkeys(spellings, HIDDEN))


def _replace(spellings: dict[str, str]) -> None:
    global _spellings
    with _adding:  # Readers take no lock, so the table is replaced and never changed.
        _spellings = dict(sorted((_spellings | spellings).items(), key=lambda item: -len(item[0])))


def _learn(key: str, value: Any) -> Any:
    if _is_secret(key, value):
        _add(str(value))
    if isinstance(value, str) and len(value) <= _LONGEST:  # What a corpus quotes is not the user's secret.
        _learn_forms(value)
        named = [value] if _NAMES_VARIABLE.search(key) or key == "pass_env" else VARIABLE.findall(value)
        for held in filter(None, map(os.environ.get, named)):
            if _NAMES_VARIABLE.search(key) or _IS_ALWAYS.search(key) or _is_random(held.strip()):
                _add(held)
    return value


def _learn_forms(text: str) -> None:
    for match in (match for form in _FORMS for match in form.finditer(text)):
        if group := _credential(match):
            _add(match[group])
            _add(unquote(match[group]))
            if _TOO_COMMON.fullmatch(match[group]):  # Then it is hidden only where it stands as it does here.
                _replace({match[0]: _hidden(match)})


def _without_forms(text: str) -> str:
    for form in _FORMS:
        text = form.sub(_hidden, text)
    return text


def _hidden(match: re.Match[str]) -> str:
    if not (group := _credential(match)):
        return match[0]
    return match.string[match.start() : match.start(group)] + HIDDEN + match.string[match.end(group) : match.end()]


def _credential(match: re.Match[str]) -> str | None:
    """The name of the group that holds a credential, if this match of a form has one."""
    group = "secret" if "secret" in match.re.groupindex else "random"
    stands_in = _STAND_IN.fullmatch(match[group]) or "${env:" in match.string[match.start() : match.end() + 5]
    return group if not stands_in and (group == "secret" or _is_random(match[group])) else None


def _is_random(text: str) -> bool:
    """Whether `text` is one run of characters that does not read as words and short numbers."""
    if len(text) < 8 or text.split() != [text]:
        return False
    return not all(map(_WORD.fullmatch, re.findall(r"[A-Za-z0-9]+", text)))


def _is_path(text: str) -> bool:
    return text.startswith(("/", "~", ".")) and os.path.exists(os.path.expanduser(text))
