"""Compares a mathematical answer with the right ones. Plain numbers are compared here, and the rest by math-verify."""

import dataclasses
import logging
import re
from fractions import Fraction
from typing import Any

from ...support.loading import require
from .answers import HEDGE, Answer, is_denied
from .numerals import Number, lone_number, stated_number, without_text_commands

LONGEST = 4000
"""Most characters in a formula."""
_PLACES = 6
"""A decimal stands for an exact value if it is right to this many places, and to about as many significant digits."""
_SPAN = re.compile(r"(?<!\\)\$\$([^$]++)\$\$|(?<!\\)\$(?! )([^$\n]++)(?<! )\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.S)
_LIST_GAP = re.compile(r",? ?(?:and|or)? ?|.{0,20}\bor\b.{0,20}")
_NAMES = "sqrt|arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|cot|sec|csc|log|exp|ln|pi"
_WORD = re.compile(
    rf"(?<![\\\w{{])(?!(?:{_NAMES}|and|mod|inf|abc|xyz)\b)(?:[a-z]{{3,}}+|so|is|it|we|of|be)(?![\w(^]| ?\+)", re.I
)
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]")
"""Scripts that put no space between words."""
_LATEX = [
    (re.compile(pattern), latex)
    for pattern, latex in [
        (r"\\?\$|\\[()\[\]](?<!\\\\.)|\A\*\*|\*\*\.?\Z|(?<!\\right)\.\Z", ""),
        (r"[\u2010-\u2013\u2212]", "-"),
        (r"\*\*", "^"),
        ("²", "^2"),
        ("³", "^3"),
        (r"√ ?(\d++|\w|\([^()]*+\))", r"\\sqrt{\1}"),
        (r"\A\s*+(?:\\approx|≈|=)", ""),
        (r"(?<=\d)(?:\\,|\{,\}|,\\!)(?=\d{3}(?!\d))", ""),
        (r"(?<![\w.])(\d++(?:\.\d++)?)[eE]([-+]\d\d++|\d++)\b", r"(\1\\times10^{\2})"),
        # The parser would add up numbers that stand side by side.
        (r"(?<![\w^}.])(\d++) (\d++)/(\d++)", r"\1\\frac{\2}{\3}"),
        (r"(?<![\w^_.])([\d.]++)(?:\s|\\[,; ]|\\q?quad)++(?=\d)", r"\1, "),
    ]
]
_UNIT = re.compile(r"(?<=\S)(?:\s|\\[,; ]|~){0,4}\\(?:text|mathrm|mbox)\{(?![ei]\})([a-zA-Z ./]++)\}(?:\^\{?\d\}?)?\Z")


def is_prose(text: str) -> bool:
    text = without_text_commands(_SPAN.sub(" ", text[-LONGEST:]), "")
    return bool((" " in text and _WORD.search(text)) or _UNSPACED.search(text))


def has_value(answer: Answer, wanted: list[str]) -> bool:
    """Whether `answer` has the value of one of `wanted`. It may never return, so call it through `bounded`."""
    if answer.text in wanted:
        return True
    if not (given := _formula(answer)):
        return False
    formulas = []
    for text in wanted:
        gold = lone_number(text) or text
        # Beside a number, the m of "5 m" is a unit and not a variable.
        ours = given if isinstance(given, Number) else lone_number(re.sub(r" [mgs]\Z", "", given))
        if isinstance(gold, Number) and ours:
            if any(_is_close(*pair, rounded=ours.rounded or gold.rounded) for pair in ours.beside(gold)):
                return True
        elif _words(text):  # As a formula, a word would equal its anagrams.
            if _words(text) == _words(answer.text):
                return True
        elif not (isinstance(gold, Number) and _is_qualified(_latex(given))):
            formulas.append(_latex(gold))
    return bool(formulas) and _verify(_latex(given), formulas)


def _formula(answer: Answer) -> Number | str | None:
    """The part of an answer that is mathematics."""
    text = answer.text
    if answer.found == "nowhere":
        text = text[-LONGEST:]
        if "\n" in text and not is_prose(text) and "\\begin" not in text:  # Lines of working end in the result.
            text = re.sub(r"\s*+(?:\$\$|\\\])\Z", "", text).rpartition("\n")[2]
    if len(text) > LONGEST:
        return None
    if number := lone_number(text):
        return number
    if all(map(lone_number, text.split(" or "))) and (number := stated_number(answer)):  # 0.5 or 1/2
        return number
    if not is_prose(text):
        return text if len(text) < LONGEST else None
    spans = list(_SPAN.finditer(text))
    if not spans or re.search(r"\d", text[spans[-1].end() :]):
        return stated_number(answer) or _closing_formula(text) or text
    first = len(spans) - 1
    while first and _LIST_GAP.fullmatch(text, spans[first - 1].end(), spans[first].start()):
        first -= 1
    start, end = spans[first].start(), spans[-1].end()
    is_open = re.search(r"(?:\bthan|\d,? or) \Z", text[:start]) or HEDGE.match(text[end:].lstrip(", "))
    if is_open or is_denied(text, start, end):
        return None
    formula = ", ".join(span[span.lastindex or 0].strip() for span in spans[first:])
    return lone_number(formula) or formula


def _closing_formula(text: str) -> str:
    """What follows the last word, as in "So we get x^2 + 1", unless that word denies, bounds or hedges it."""
    if not (words := list(_WORD.finditer(text))):
        return ""
    word = words[-1]
    formula = text[word.end() :].lstrip(":, ")
    is_open = word[0].lower() in ("than", "least", "most") or HEDGE.search(text[-len(formula) - 20 :])
    return "" if is_open or is_denied(text, len(text) - len(formula)) or lone_number(formula) else formula


def _words(text: str) -> str:
    text = without_text_commands(text).strip("$*. ")
    is_words = re.fullmatch(r"[^\W\d_]{4,}+|[^\W\d_]{2,}+(?: [^\W\d_]{2,}+)++", text)
    return text.casefold() if is_words else ""


def _is_qualified(latex: str) -> bool:
    """Whether words stand beside a value. The parser takes them for factors, so that "not 0" would equal 0."""
    return "=" not in latex and is_prose(without_text_commands(latex, r" \1 "))


def _is_close(given: Fraction, gold: Fraction, rounded: bool) -> bool:
    return abs(given - gold) <= (min(1, 10 * abs(gold)) / 10**_PLACES if rounded and gold.denominator > 1 else 0)


def _latex(formula: Number | str) -> str:
    if isinstance(formula, Number):
        return _spelled(formula.value, formula.rounded) + "\\%" * formula.percent
    for pattern, latex in _LATEX:
        formula = pattern.sub(latex, formula).strip()
    # Words such as "million" and "or more" are no unit.
    if (unit := _UNIT.search(formula)) and lone_number(f"1 \\text{{{unit[1].strip()}}}") == Number(Fraction(1)):
        return formula[: unit.start()]
    return formula


def _spelled(value: Fraction, rounded: bool) -> str:
    if rounded and 1e-300 < abs(value) < 1e15:
        places = 16 + len(str(int(1 / abs(value))))
        return f"{value:.{places}f}".rstrip("0") + "0"
    return str(value) if value.denominator == 1 else f"\\frac{{{value.numerator}}}{{{value.denominator}}}"


def _verify(given: str, wanted: list[str]) -> bool:
    verifier = require("math_verify", "math")
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its own timeouts are off.
    # Its list of units would take the t from 2t.
    keep_units = dataclasses.replace(verifier.LatexExtractionConfig().normalization_config, units=False)
    config = [verifier.LatexExtractionConfig(boxed_match_priority=0, normalization_config=keep_units)]

    def parse(formula: str) -> list[Any]:
        return verifier.parse(f"\\boxed{{{formula}}}", config, extraction_mode="first_match", parsing_timeout=None)

    ours = parse(given)
    for formula in wanted:
        zeros = max(map(len, re.findall(r"(?<![\d.])0?\.(0*+)[1-9]", f"{given} {formula}")), default=0)
        gold, places = parse(formula), _PLACES + max(zeros - 1, 0)
        if verifier.verify(gold, ours, places, timeout_seconds=None) and not _differ(gold[0], ours[0]):
            return True
    return False


def _differ(gold: Any, given: Any) -> bool:
    """Whether two constants differ in proportion. math-verify takes any two that are tiny for equal."""
    if not all(getattr(each, "is_number", False) for each in (gold, given)):
        return False
    gold, given = (each.doit().evalf(30, maxn=200) for each in (gold, given))
    if not (gold.is_comparable and given.is_comparable and gold.is_finite and given.is_finite):
        return False
    return bool(1e-150 < max(abs(gold), abs(given)) < 1e-3 and abs(gold - given) > 1e-5 * abs(gold))
