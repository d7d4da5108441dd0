r"""Reads the one number that an answer states, as an exact fraction, whether in plain text or in LaTeX.

A number is a decimal, a fraction, a mixed number or a power, with any sign, currency and unit. Part of a formula, such
as the 2 of `\sqrt{2}` or the 7 of `6*7`, is not one. Only a bounded stretch of text is read.
"""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

from .answers import HEDGE, Answer, is_denied

_LONGEST = 1000
"""Most digits in a number, and most characters in a marked answer."""
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:rm|bf|it|sf|tt)|mbox|boldsymbol|emph) ?\{([^{}]*+)\}")
_PLAIN = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (r"<<[^<>]*+>>", ""),  # GSM8K's calculator
        (r"</?[a-z]++>|<\|\w++\|>|\A ?\* ", " "),
        (r"[\u2010-\u2013\u2212]|(?<!\S)\u2014(?=\d)", "-"),
        (r"\{,\}|,\\!\s?", ","),
        (r"\\(?:left|right|displaystyle)\b|\\!", ""),
        (r"\\[,;: ]|\\q?quad\b|~|\\[()\[\]]|\u2014", " "),
        (r"\\?[$€£¥₹]|\\(?:euro|pounds)\b", ""),
        (r"\\%", "%"),
        (r"\^ ?\{?\\circ\}?|\\degree\b", "°"),
        (r"\\approx\b|≈", "="),
        (r"(?<=\d)\*\*(?=-?\d)", "^"),
        (r"\*\*|__|`", ""),
        (r"(?<![\w)])\*([^\s*][^*]*+)\*(?!\w)", r"\1"),
        (r"\\(?:times|cdot)(?![a-z])|[\u00d7·⋅]|(?<=\d) ?x ?(?=\d)", "*"),
        (r"\\[dtc]?frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\[dtc]?frac ?\{ *+(-?[\d.,]++) *+\} ?\{ *+(-?[\d.,]++) *+\}", r" \1/\2"),
        (r"(?<![\w)] )(?<![\w)])- ++(?=\d[\d.,]*+/)", "-"),
        (r"(?<![\w)] )(?<![\w)])- ++-(?=\d[\d.,]*+/)", ""),
        (r"\^ ?[{(] *+([-+]?\d++) *+[})]", r"^\1"),
        (r"(?<=[A-Za-z])\^-?\d\b", ""),  # of a unit
        (r"[^\S\n]++", " "),
    ]
]
_DECIMAL = (
    r"(?:(?:[1-9]\d{0,2}(?:(?:,\d\d(?=,))*+(?:,\d{3})++|(?: \d{3})++(?!/))(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)"
)
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)%])[-+])?(?:(?P<whole>\d++) (?:and )?(?=\d{{1,3}}/\d))?(?P<top>{_DECIMAL})"
    rf"(?: ?/ ?(?P<bottom>-?{_DECIMAL})|\^(?P<power>[-+]?\d++))?(?:(?:[eE]| ?\* ?10\^)(?P<tens>[-+]?\d++))?"
    rf"(?P<scales>(?: (?i:{'|'.join(_SCALES)})\b)*+)(?P<percent> ?%| per ?cent\b)?"
)
_FUNCTIONS = r"sqrt|log|ln|exp|sin|cos|tan|pi"
_BOUND_BEFORE = re.compile(
    rf"(?:[+*/^_√∛<>≤≥≠±÷|]|!=|[<>]=|\\[a-zA-Z]++|\}}\{{|\b(?:{_FUNCTIONS}|root of|than)"
    r"|(?:[\d)]|\b[b-z]) ?-|\d[:.](?! )|\b[a-z](?=\())[ ({\[]*+\Z"
)
_BOUND_AFTER = re.compile(
    rf"[ )}}]*+(?:[+*^_√<>≤≥±÷π∞]|\\[a-zA-Z]|-(?![a-zA-Z]{{2}}| (?:a )?[a-zA-Z]{{2}})|/(?! ?[a-zA-Z]{{2}}|[hs]\b)"
    rf"|(?:{_FUNCTIONS}|squared|cubed|factorial)\b|(?:or|and) (?:more|less|fewer|so|above|below|a half)\b)"
    r"|(?![mgshlLNJWVAKCF]\b)[a-zA-Z]\b|[:.]\d|\("
)
_NO_NUMBER = re.compile(
    r"\b(?:at (?:least|most)|up to|over|under|above|below)\b|\d!|\\infty|∞|\d ?[abcinxyz]{1,3}(?<!in)\Z"
)
"""What prose may say around a number, but a marked answer may not: a bound, a factorial, an interval or a variable."""
_LIST_GAP = re.compile(r"(?:[ ,;&()\[\]{}]|\b(?:and|to|vs|out of)\b|\b[A-Z]\)|\b[a-z] ?=)*+")
_WORD = re.compile(r" ?(?!(?:or|and|to|in|of|for|is)\b)([^\W\d]++)")
_UNIT = re.compile(
    r"(?: ?°[CF]?|(?: (?!abc|xyz)[^\W\d]{3,}+| ?(?:[ckm]m|[km]g|m[lLi]|ft|in|lbs?|oz|hr|sq))\b(?:/\w++)?\.?)*+"
)


class Number(NamedTuple):
    value: Fraction
    percent: bool = False
    rounded: bool = False
    """Whether it was written with a decimal point."""

    def beside(self, other: Number) -> list[tuple[Fraction, Fraction]]:
        """The pairs of values to compare. Beside a plain number, 50% may mean 50 or 0.5."""
        shares = [each.value / 100 if each.percent else each.value for each in (self, other)]
        return [(self.value, other.value), (shares[0], shares[1])]


def without_text_commands(text: str, pattern: str = r"\1") -> str:
    r"""`text` with what each `\text{}` and its kin hold in their place."""
    for _ in range(3):
        text = _TEXT.sub(pattern, text)
    return text


def stated_number(answer: Answer) -> Number | None:
    """The number that an answer gives: the only one in a mark, the first after a label, or the last in plain prose.

    None if there is none, or it is hedged, denied or part of a formula.
    """
    in_prose = answer.found == "nowhere"
    text = _last_statement(answer.text) if in_prose else answer.text
    if len(text) > 3 * _LONGEST:
        return None
    text = _plain(text)
    if not in_prose:
        text = re.sub(r"\A- (?=\d)", "-", text)
    if answer.found == "labelled" and not HEDGE.search(text):
        text = re.sub(r" \([^()]*+\)\.?\Z", "", text)  # an aside, such as the working
    if answer.found == "marked" and _NO_NUMBER.search(text):
        return None
    if not (found := list(_NUMBER.finditer(text))):
        return None
    at = len(found) - 1
    if not in_prose:  # The result of any working follows its last equals sign.
        several = HEDGE.search(text) or re.search(r"(?:\d[,;] |=[^=]*(?:[,;] |\band\b))[^=]*=", text)  # x = 1 or x = 2
        result = None if several else re.match(r".*(?<![<>!])=(?=.*\d)", text, re.S)
        at = next(at for at, each in enumerate(found) if each.start() >= (result.end() if result else 0))
    if (number := _value(found[at])) is None or _is_bound(text, found[at]):
        return None
    if answer.found == "marked":
        rivals = found[at + 1 :]
    else:
        rivals = _neighbours(text, found, at, -1) + _neighbours(text, found, at, 1)
    for rival in rivals:
        if (other := _value(rival)) is None or all(ours != theirs for ours, theirs in number.beside(other)):
            return None
    return number


def lone_number(text: str, units: bool = True) -> Number | None:
    """The number that `text` is, if it holds no more than that and a unit that cannot be taken for a variable."""
    if len(text) > 3 * _LONGEST:
        return None
    plain = _plain(re.sub(r"(?<=[\d} ,])\\(?:text|mathrm|mbox)\{ ?[a-zA-Z]{1,2}(?:/[a-z]++)?\}", " units", text))
    found = _NUMBER.match(plain := re.sub(r"\A- (?=\d)", "-", plain).removesuffix("."))
    if not found or _is_bound(plain, found) or HEDGE.search(plain):
        return None
    return _value(found) if (_UNIT.fullmatch(plain, found.end()) if units else found.end() == len(plain)) else None


def _last_statement(text: str) -> str:
    """The line with the last digit, or the bold part of its last sentence if that holds a number."""
    text = re.sub(r", not \S++\Z|(?<!\n)\n++(?=[Oo]r\b)|(?<=\bor)\n++", " ", text)
    last = re.match(r".*\d", text, re.S)
    end = last.end() if last else 0
    line = text[max(end - 2 * _LONGEST, 0) : end].rpartition("\n")[2] + text[end : end + 100].partition("\n")[0]
    sentence = re.split(r"\. (?=.*\d)", line)[-1]
    bold = [part for part in sentence.split("**")[1:-1:2] if re.search(r"\d", part)]
    return bold[0] if len(bold) == 1 and not re.search(rf"{HEDGE.pattern}|=|not\b|\d\*\*\d", sentence) else line


def _plain(text: str) -> str:
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴-⁹⁻]++", lambda raised: f"^{raised[0].translate(_SUPERSCRIPTS)}", text)
        text = unicodedata.normalize("NFKC", re.sub("([¼-¾⅐-⅞])", r" \1", text)).replace("\N{FRACTION SLASH}", "/")
    text = without_text_commands(text, r" \1")
    for pattern, plain in _PLAIN:
        text = pattern.sub(plain, text)
    return text.strip()


def _is_bound(text: str, number: re.Match[str]) -> bool:
    """Whether the number is only part of something: a formula, a range, a bound or a denial."""
    before = text[max(number.start() - 40, 0) : number.start()]
    return bool(
        _BOUND_BEFORE.search(before.replace("->", " ").replace("=>", " "))
        or _BOUND_AFTER.match(text, number.end())
        or is_denied(text, *number.span())
        or text.count("{", 0, number.start()) > text.count("}", 0, number.start()) + text.startswith("{")
    )


def _neighbours(text: str, found: list[re.Match[str]], at: int, step: int) -> list[re.Match[str]]:
    """The numbers that are offered beside `found[at]`, on one side of it."""
    rivals = []
    while 0 <= at + step < len(found):
        left, right = found[min(at, at + step)], found[max(at, at + step)]
        gap = text[left.end() : right.start()]
        units = [word and word[1] for word in (_WORD.match(text, left.end()), _WORD.match(text, right.end()))]
        restated = all(units) and units[0] != units[1]  # 120 minutes, or 2 hours
        is_hedge = HEDGE.search(gap) and len(gap.split()) <= 5 and not restated
        is_compound = restated and len(gap.split()) == 1  # 2 hours 30 minutes
        is_change = text.endswith("from ", 0, left.start())
        is_list = _LIST_GAP.fullmatch(gap) and not is_change and ("," in gap or not gap.endswith("= "))
        if not (is_hedge or is_list or (is_compound and gap.strip().isalpha())):
            break
        rivals.append(found[at := at + step])
    return rivals


def _value(number: re.Match[str]) -> Number | None:
    if len(number[0]) > _LONGEST:
        return None
    top, bottom = (Fraction(re.sub("[, ]", "", number[part] or "1")) for part in ("top", "bottom"))
    power, tens = int(number["power"] or 1), int(number["tens"] or 0)
    if not bottom or (not top and power <= 0) or max(abs(power) * len(number["top"]), abs(tens)) > 4 * _LONGEST:
        return None
    value = (int(number["whole"] or 0) + top**power / bottom) * Fraction(10) ** tens
    for scale in number["scales"].split():
        value *= _SCALES[scale.lower()]
    return Number(-value if number["sign"] == "-" else value, bool(number["percent"]), "." in number[0])
