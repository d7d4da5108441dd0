"""Rewards for a final reply: functions `(reply, task) -> float`, and the built-in ones by name."""

import functools
import inspect
import logging
import re
import unicodedata
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from .bounded import bounded
from .errors import UsageError
from .judge import judge, judge_api
from .loading import check_arguments, load_object, name_of, require, suggestion

_NUMBER = re.compile(
    r"(?:(?<![\w)])-\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+/0*[1-9]\d*|\d*\.?\d+(?:[eE][-+]?\d{1,3}(?!\d))?)"
)


def final_answer(text: str) -> str:
    r"""What is in the last `<answer>` tags or `\boxed{}`, or after the last `####`; without these, all of `text`."""
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    if "\\boxed{" in text:
        text, depth = text.rpartition("\\boxed{")[2], 1
        for brace in re.finditer("[{}]", text):
            depth += 1 if brace[0] == "{" else -1
            if not depth:
                return text[: brace.start()].strip()
    marked = re.search(r"####(.*)\Z", text.rstrip())  # On the last line only: elsewhere it is a heading.
    return (marked[1] if marked else text).strip()


def column(task: Any, key: str, setting: str) -> Any:
    """A value that the task must have."""
    if not isinstance(task, Mapping) or task.get(key) is None or (isinstance(task[key], str) and not task[key].strip()):
        keys = f": its keys are {', '.join(map(str, task))}" if isinstance(task, Mapping) and key not in task else ""
        raise UsageError(
            f"the task {task!r:.200} has no {key!r}{keys}. Mend the row, or name another key with {setting}"
        )
    return task[key]


def references(task: Any, key: str) -> list[str]:
    """The right answers to a task, which has one or a list of them."""
    answers = column(task, key, "reward = {name = ..., key = ...}")
    answers = answers.tolist() if hasattr(answers, "tolist") else answers
    return [final_answer(str(answer)) for answer in (answers if isinstance(answers, list | tuple) else [answers])]


def exact(reply: str, task: Any, *, key: str = "answer") -> float:
    """1 if the final answer is the task's, apart from case, spacing, quotes and a full stop."""
    given = _normalized(final_answer(reply))
    return float(given in map(_normalized, references(task, key)) and bool(given))


def _normalized(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).lstrip("\"'*` ").rstrip("\"'*`. ")


def number(reply: str, task: Any, *, key: str = "answer", tolerance: float = 1e-9) -> float:
    """1 if the last number in the final answer is the task's, within a relative `tolerance`."""
    wanted = []
    for answer in references(task, key):
        if not _NUMBER.fullmatch(plain := _plain_digits(answer).lstrip("$€£+").rstrip("%. ")):
            raise UsageError(f"the answer {answer!r:.80} is not a number; write it like -1234.5, 1,234.5 or 3/4")
        wanted.append(_value(plain))
    found = _NUMBER.findall(_plain_digits(final_answer(reply)))
    if not found or len(found[-1]) > 1000:
        return 0.0
    given = _value(found[-1])
    return float(any(given == x or (x.denominator > 1 and abs(given - x) <= tolerance * abs(x)) for x in wanted))


def _plain_digits(text: str) -> str:
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\$", "$").replace("\\!", "")
    return re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)


def _value(text: str) -> Fraction:
    return Fraction(text.replace(",", "").replace("$", ""))


def math(reply: str, task: Any, *, key: str = "answer") -> float:
    """1 if math-verify finds the reply's answer equal to the task's."""
    return bounded(_verify, reply, references(task, key))


def _verify(reply: str, answers: list[str]) -> float:
    verifier = require("math_verify", "math")
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own timeouts are off.
    answer = final_answer(reply)
    given = verifier.parse(reply if answer == reply.strip() else _boxed(answer), parsing_timeout=None)
    wanted = [verifier.parse(_boxed(answer), parsing_timeout=None) for answer in answers]
    return float(any(verifier.verify(gold, given, timeout_seconds=None) for gold in wanted))


def _boxed(answer: str) -> str:
    return "\\boxed{" + answer.strip("$") + "}"


_BUILT_IN: dict[str, Callable[..., float]] = {"exact": exact, "number": number, "math": math, "judge": judge}


def check_answer(reward: functools.partial[Any], task: Any) -> None:
    """Refuse a task in which a built-in reward finds no answer that it can read."""
    if reward.func in (exact, math):
        references(task, reward.keywords.get("key", "answer"))
    elif reward.func is number:
        reward("", task)


def load_reward(reward: Any) -> functools.partial[Any]:
    """A built-in name, `file.py:function` or a function; or a dict of such a `name` and its keyword arguments."""
    options = dict(reward) if isinstance(reward, Mapping) else {"name": reward}
    name = options.pop("name", None)
    if name is None or (isinstance(name, str) and ":" not in name and name not in _BUILT_IN):
        raise UsageError(
            f"reward must be {', '.join(_BUILT_IN)} or file.py:function, not {name!r}{suggestion(str(name), _BUILT_IN)}"
        )
    function = _BUILT_IN[name] if isinstance(name, str) and name in _BUILT_IN else load_object(name)
    if function is math:
        require("math_verify", "math")
    if not callable(function) or inspect.isclass(function):
        raise UsageError(f"the reward {name_of(name)} must be a function of (reply, task)")
    check_arguments(function, options, f"the reward {name_of(name)} is called with (reply, task)", positional=2)
    if function is judge:
        judge_api(**options)
    return functools.partial(function, **options)
