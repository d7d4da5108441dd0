"""Rewards for a final reply: functions `(reply, task) -> float`, and the built-in ones by name.

A built-in grader pays for the value of one finished answer. A task whose own answer it cannot read is a `UsageError`.
"""

import functools
import inspect
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction
from numbers import Real
from typing import Any

from ...contract import Action
from ...support.errors import UsageError
from ...support.loading import check_arguments, load_object, name_of, require, suggestion
from ..files.columns import Columns
from .answers import after_reasoning, find_answer, marked_answer
from .bounded import bounded
from .formulas import LONGEST, has_value, is_prose
from .judge import judge
from .numerals import Number, lone_number, stated_number, without_text_commands

_KEY_SETTING = "reward = {name = ..., key = ...}"
_TYPOGRAPHY = (
    dict.fromkeys(map(ord, "\u2018\u2019\u201a\u02bc"), "'")
    | dict.fromkeys(map(ord, "“”„«»「」『』"), '"')
    | dict.fromkeys([*range(0x2010, 0x2015), 0x2212], "-")
    | dict.fromkeys(map(ord, "。।"), ".")
    | {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
)


def column(task: Any, key: str, setting: str) -> Any:
    """A value that the task must have. `a.b` names a key of the table in `a`."""
    if isinstance(task, Mapping) and key not in task:
        outer, _, inner = key.partition(".")
        if inner and isinstance(task.get(outer), Mapping):
            return column(task[outer], inner, setting)
    if not isinstance(task, Mapping) or task.get(key) is None or (isinstance(task[key], str) and not task[key].strip()):
        keys = f": its keys are {', '.join(map(str, task))}" if isinstance(task, Mapping) and key not in task else ""
        raise UsageError(
            f"the task {task!r:.200} has no {key!r}{keys}. Mend the row, or name another key with {setting}"
        )
    return task[key]


def _references(task: Any, key: str) -> list[Any]:
    """The right answers to a task, which has one or a list of them. Text is given without the working around a mark."""
    value = column(task, key, _KEY_SETTING)
    if isinstance(value, Mapping):
        paths = " or ".join(f"{key}.{inner}" for inner in value) or "another key"
        raise UsageError(f"a task's {key!r} is a table, not an answer: name {paths} with {_KEY_SETTING}")
    is_list = isinstance(value, Collection) and not isinstance(value, str | bytes) and getattr(value, "ndim", 1)
    answers = [_reference(answer) for answer in (value if is_list else [value])]
    if not answers or any(answer is None for answer in answers):
        raise UsageError(f"the task {task!r:.200} cannot be graded, as its {key!r} is {value!r:.80}. Mend the row")
    return answers


def _reference(answer: Any) -> Any:
    """One right answer, or None if it is missing or is not a single value."""
    if isinstance(answer, str):
        marked = marked_answer(answer, words=True)
        return (answer.strip() if marked is None else marked) or None
    is_several = isinstance(answer, Collection) and getattr(answer, "ndim", 1)
    return None if is_several or str(answer) in ("nan", "NaN", "<NA>", "NaT") else answer


def exact(reply: str, task: Any, *, key: str = "answer") -> float:
    """1 if the final answer is the task's, apart from case, spacing, quotes, markup and a full stop."""
    wanted, answer = _references(task, key), find_answer(reply, words=True)
    # The right answer may itself hold several lines, or such words as "the answer is".
    given = {_normalized(answer.text), _normalized(after_reasoning(reply))}
    for gold in wanted:
        if _normalized(str(gold)) in given:
            return 1.0
        if isinstance(gold, Real) and (ours := lone_number(answer.text, units=False)):
            theirs = lone_number(str(gold))
            if theirs and not ours.percent and ours.value == theirs.value:
                return 1.0
    return 0.0


def _normalized(text: str) -> str:
    text = without_text_commands(text).translate(_TYPOGRAPHY)
    text = re.sub(r"\\([%&#_$ ])", r"\1", text).replace("{,}", ",").replace("\\,", " ")
    text = " ".join(unicodedata.normalize("NFC", text.casefold()).split())
    bare = text.lstrip("\"'*` ").rstrip("\"'*`. ")
    if wrapped := re.fullmatch(r"\$++([^$]++)\$++|\\[(\[](.+)\\[)\]]|\((\w)\)", bare):
        bare = wrapped[wrapped.lastindex or 0].strip()
    # Other spellings of a number stay apart, since 007 may be a code and 3.10 a version.
    if whole := re.fullmatch(r"(-?[1-9]\d{0,2}(?:,\d{3})++|-?\d++)(?:\.0++)?", bare):
        return whole[1].replace(",", "")
    return bare or text


def number(reply: str, task: Any, *, key: str = "answer", tolerance: float | None = None) -> float:
    """1 if the final answer is the task's number, within a relative `tolerance`.

    Without one, a whole number must be met exactly, and any other to within the rounding of a float.
    """
    wanted = [_gold_number(str(gold)) for gold in _references(task, key)]
    given = stated_number(find_answer(reply))
    for ours, theirs in (pair for gold in wanted if given for pair in given.beside(gold)):
        allowed = 1e-9 * (theirs.denominator > 1) if tolerance is None else tolerance
        if abs(ours - theirs) <= Fraction(allowed) * abs(theirs):
            return 1.0
    return 0.0


def _gold_number(text: str) -> Number:
    if (gold := lone_number(text)) is None:
        raise UsageError(f"the answer {text!r:.80} is not a number; write it like -1234.5, 1,234.5 or 3/4")
    return gold


def math(reply: str, task: Any, *, key: str = "answer") -> float:
    """1 if the final answer has the value of the task's, as a number, a formula, a set or the like."""
    wanted = [_gold_formula(gold) for gold in _references(task, key)]
    if after_reasoning(reply).strip() in wanted:
        return 1.0
    return float(bounded(has_value, answer, wanted)) if (answer := find_answer(reply)).text else 0.0


def _gold_formula(gold: Any) -> str:
    text = str(gold).replace("inf", "\\infty") if isinstance(gold, float) else str(gold)
    braces = re.sub(r"\\.", "", text)
    if braces.count("{") != braces.count("}"):
        raise UsageError(f"the answer {text!r:.80} cannot be graded, as its braces do not pair up")
    if len(text) > LONGEST or (len(text.split()) > 12 and is_prose(text)):
        raise UsageError(f"the answer {text!r:.80} is a whole solution; mark its result with \\boxed{{}} or ####")
    return text


_GRADERS = exact, number, math
_BUILT_IN: dict[str, Callable[..., float]] = {"exact": exact, "number": number, "math": math, "judge": judge}


def answer_columns(reward: functools.partial[Any]) -> Columns:
    """The column in which a built-in grader looks for the answer."""
    key = reward.keywords.get("key", "answer")
    if reward.func not in _GRADERS or re.search(r"\w\.\w", key):  # A path cannot be told from a name with a dot.
        return Columns()
    return Columns(numbers=(key,)) if reward.func is number else Columns(answers=(key,))


def check_answer(reward: functools.partial[Any], task: Any) -> None:
    """Refuse a task in which a built-in reward finds no answer that it can read."""
    if reward.func in _GRADERS:
        reward("", task)


def load_reward(reward: Any) -> functools.partial[Any]:
    """A built-in name, `file.py:function` or a function; or a dict of such a `name` and its keyword arguments."""
    options = dict(reward) if isinstance(reward, Mapping) else {"name": reward}
    name = options.pop("name", None)
    if name is None or (isinstance(name, str) and ":" not in name and name not in _BUILT_IN):
        hint = suggestion(str(name), _BUILT_IN)
        raise UsageError(f"reward must be {', '.join(_BUILT_IN)} or file.py:function, not {name!r}{hint}")
    function = _BUILT_IN[name] if isinstance(name, str) and name in _BUILT_IN else load_object(name)
    if function is math:
        require("math_verify", "math")
    if not callable(function) or inspect.isclass(function):
        raise UsageError(f"the reward {name_of(name)} must be a function of (reply, task)")
    check_arguments(function, options, f"the reward {name_of(name)} is called with (reply, task)", positional=2)
    if function is judge:
        judge(Action(stop="length"), None, **options)
    return functools.partial(function, **options)
