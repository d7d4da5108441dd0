"""Finds the final answer in a reply, for every grader, in time linear in the reply's length.

A reply that was cut off, or that denies its answer, has none. Answers that are offered side by side are returned
together, as "41 or 42", so that a grader sees the hedge and not only its last part.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

HEDGE = re.compile(r"\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|(?:could|might|may)(?: also)? be)\b", re.I)
_REVISION = re.compile(r"\b(?:wait|actually|rather|mistake|wrong|incorrect|correction|instead|final|no(?=,))\b", re.I)
_NEAR = 200
"""Characters within which two answers can stand side by side."""
_MOST_PARTS = 32

_NOT = r"(?:\bnot|\bcannot|n['\u2019]t|\bnever|\bnor)"
_DOUBT = (
    rf"(?:{_NOT} (?:think|believe|say|mean|know|sure|certain|true)|\b(?<!no )(?<!n't )(?<!not )doubt|\bunlikely"
    r"|\bimpossible|\bsuppose|\bassume|\bif(?= the answer))(?: that| if| whether)?"
    r" (?:it|this|that|[a-z]|the(?: \w++){1,2}?)(?:['\u2019]s| is| equals| ?=| \w++ be)"
)
_DENIAL_BEFORE = re.compile(
    rf"(?:{_NOT}(?: be)?(?: equal(?: to)?| exactly)?|{_DOUBT}|\banything but|\banswer is at (?:least|most))"
    r"(?:[ (\[{$*]|\\[(\[])*+\Z",
    re.I,
)
_DENIAL_AFTER = re.compile(
    rf"[ )}}$*]*+(?:\?|or not\b|(?:, which )?is(?: wrong| incorrect| ?{_NOT} (?:the answer|right|correct))\b)", re.I
)

_STATEMENT = re.compile(rf"((?:\s|{HEDGE.pattern})*+(?:\w[.)] |- )?)((?:(?!\. | or the )[^\n])*+\.?)", re.I)
"""A line or a sentence, after what leads up to it, such as a bullet."""
_PROSE = r"(?:[^\W\d]|[ #$*:=,.!()]|\\[()\[\]])*+"
_ONE_NUMBER = re.compile(rf"({_PROSE})(-?\d++(?:[,./]\d++)*+%?)({_PROSE})")
_ONE_WORD = re.compile(r"((?:the )?(?:final )?answer(?: is|:) )(\w++)(\.?)", re.I)
_FILLER = {"the", "final", "answer", "is", "it", "or", "could", "might", "be"}

_TAG = re.compile(r"<(/?)answer>", re.I)
_BOX = re.compile(r"(\\(?:boxed|fbox) ?\{)|\\.|[{}]", re.S)
_BARE_BOX = re.compile(r"\\boxed ++([^\s${]++)")
_LIST_GAP = re.compile(r"(?:\band\b|\\[a-z]++|\b[a-z](?:_\d)? ?=|[^\w=])*+", re.I)
_WRAPPING = r"(?:[\s,($*{}]|\\[()\[\] ,]|\\text|\\q?quad)*+"
_OR_AFTER = re.compile(rf"{_WRAPPING}(?:{HEDGE.pattern}{_WRAPPING})++(-?\d[\d,./]*+%?)", re.I)
_OR_BEFORE = re.compile(rf"(?<![\w,./^{{])(-?\d[\d,./]*+%?){_WRAPPING}(?:{HEDGE.pattern}{_WRAPPING})++\Z", re.I)

_HASHES = re.compile(r"(?<!#)####(?!#)([^\n]*+)")
_HEADING = re.compile(
    r"\W*+(?:\d++[.):]\W++[^\W\d]|(?:step|part|case|method|option|day|example)s?\b ?(?:\d|\W*+\Z)"
    r"|(?:final )?(?:answer|solution|result|reasoning|explanation|conclusion|summary)\W*+\Z)",
    re.I,
)
_LABEL = re.compile(
    r"\b(final )?answer(?:[* ]{0,4}[:=\N{FULLWIDTH COLON}]|[* ]{1,4}(is)\b[* ]{0,4}:?|(?<=[#*] answer)\**+(?=\n)"
    r"|(?<=final answer)\**+(?=\n))(?:\*\*(?=\s))?\s*+",
    re.I,
)
_CLAUSE_END = re.compile(
    r"(?:(?<=\w{4})|(?<=[\d*$)}\"])|(?<=\b[A-Z]))[.!] |,? (?:because|since)\b|, (?:as|which|not)\b"
)
_VALUE = re.compile(r"(?:about|approximately|exactly|\w ?=|[^\w\\])*+[\d\\]|\W*+\w\b[^ ]", re.I)
_FIGURE = re.compile(r"\d|\\[a-z]|\A\W*+[a-z](?:[-+*/^ ]++[a-z])*+\W*+\Z")


class Answer(NamedTuple):
    text: str
    found: Literal["marked", "labelled", "nowhere"]
    """In tags, a box or a `####` line; after words such as "the answer is"; or not at all, so `text` is the reply."""


def final_answer(text: str) -> str:
    r"""What is in the last `<answer>` tags, `\boxed{}` or `####` line, or follows "the answer is"; else all of `text`.

    It is empty if the length limit cut the reply off, or its last box is not closed.
    """
    return find_answer(text).text


def was_cut(reply: str) -> bool:
    return getattr(reply, "stop", None) == "length"


def after_reasoning(reply: str) -> str:
    """The reply without any reasoning that an API left in it; nothing, if it was cut off."""
    return "" if was_cut(reply) else reply.rpartition("</think>")[2]


def find_answer(reply: str, words: bool = False) -> Answer:
    """`words` says that the answer may well be words. Otherwise words with figures after them only lead up to it."""
    reply = after_reasoning(reply)
    if not _TAG.search(reply) and "\\boxed" not in reply:  # What those hold is one answer, however many lines it has.
        reply = _with_lists_joined(reply)
    if (marked := marked_answer(reply, words)) is not None:
        return Answer(marked, "marked")
    if (labelled := _labelled(reply, words)) is not None:
        return Answer(labelled, "labelled")
    return Answer(reply.strip(), "nowhere")


def marked_answer(text: str, words: bool = False) -> str | None:
    """What tags, a box or a `####` line hold, or None if `text` has no such mark."""
    if (tagged := _tagged(text)) is not None:
        return _with_rivals(tagged, boxes) if (boxes := _last_boxes(tagged)) else tagged.removeprefix("#### ")
    if boxes := _last_boxes(text):
        later = _after_hashes(text[boxes[-1].end :], words=False)
        return later if later and _FIGURE.search(later) else _with_rivals(text, boxes)
    return _after_hashes(text, words)


def is_denied(text: str, start: int, end: int | None = None) -> bool:
    """Whether the words before `start`, or after `end`, say that what stands there is not the answer, or doubt it."""
    return bool(_DENIAL_BEFORE.search(text, max(start - 80, 0), start) or (end and _DENIAL_AFTER.match(text, end)))


def _with_lists_joined(text: str) -> str:
    """Lines or sentences in a row that say the same of different values become one, as in "It is 41 or 42"."""
    pieces, values, previous = [], {}, None
    for lead, statement in _STATEMENT.findall(text):
        found = _ONE_NUMBER.fullmatch(statement) or _ONE_WORD.fullmatch(statement)
        before, value, after = found.groups() if found else (statement, "", "")
        wording = found and (found.re, set(re.findall(r"\w++", f"{before} {after}".lower())) - _FILLER)
        if not wording or wording != previous:
            pieces.append((lead + before, values := {}, after))
        values[value], previous = None, wording
    return "".join(before + " or ".join(values) + after for before, values, after in pieces)


class _Mark(NamedTuple):
    start: int
    end: int
    text: str


def _tagged(text: str) -> str | None:
    marks, opened = deque[_Mark](maxlen=_MOST_PARTS), None
    for tag in _TAG.finditer(text):
        if opened and tag[1]:
            marks.append(_Mark(opened.start(), tag.end(), text[opened.end() : tag.start()].strip()))
        opened = None if tag[1] else tag
    if opened:  # The reply ended of itself, or at a closing tag that a server dropped as its stop sequence.
        return text[opened.end() :].strip()
    return _with_rivals(text, marks) if marks else None


def _last_boxes(text: str) -> deque[_Mark]:
    if "\\boxed" not in text and "\\fbox" not in text:
        return deque()
    bare = (_Mark(*box.span(), box[1].rstrip(".")) for box in _BARE_BOX.finditer(text))
    return deque(_boxes(text), _MOST_PARTS) or deque(bare, _MOST_PARTS)


def _boxes(text: str) -> Iterator[_Mark]:
    """The innermost boxes that hold something. One that is never closed is given as empty."""
    opened, depth = None, 0
    for token in _BOX.finditer(text):
        if token[1]:
            opened, depth = token, 1
        elif opened and not (depth := depth + (token[0] == "{") - (token[0] == "}")):
            if inside := text[opened.end() : token.start()].strip():
                yield _Mark(opened.start(), token.end(), inside)
            opened = None
    if opened:
        yield _Mark(opened.start(), len(text), "")


def _with_rivals(text: str, marks: deque[_Mark]) -> str:
    """The last mark's answer, with those that stand beside it. One that the reply went on to revise is left out."""
    first = last = marks.pop()
    if not last.text or is_denied(text, last.start):  # Words after a mark may be the question's: which one is wrong?
        return ""
    parts, joint = [last.text], ", "
    while marks and len(gap := text[marks[-1].end : first.start]) <= _NEAR:
        if HEDGE.search(gap) and not _REVISION.search(gap) and not re.search(r"[.\n]\s*+(?:So|Thus|Therefore)\b", gap):
            joint = " or "
        elif not _LIST_GAP.fullmatch(gap):
            break
        parts.insert(0, (first := marks.pop()).text)
    if len(set(parts)) > 1 and joint == " or ":  # Two lists that are offered must not read as one.
        parts = [f"({part})" if re.match(r"[^([{]*,(?!\d{3})", part) else part for part in parts]
    if rival := _OR_BEFORE.search(text, max(first.start - _NEAR, 0), first.start):
        parts, joint = [rival[1].rstrip(",."), *parts], " or "
    if rival := _OR_AFTER.match(text, last.end, last.end + _NEAR):
        parts, joint = [*parts, rival[1].rstrip(",.")], " or "
    return joint.join(dict.fromkeys(parts))


def _after_hashes(text: str, words: bool) -> str | None:
    """GSM8K's mark, which is also a heading in Markdown."""
    marks = deque((_Mark(*line.span(), line[1].strip()) for line in _HASHES.finditer(text)), _MOST_PARTS)
    while marks:
        line, rest = marks[-1].text, text[marks[-1].end :].strip()
        if not line and marks[-1].start == text.rfind("####") and "\n" not in rest:
            return rest
        if labelled := _labelled(line, words):
            return labelled
        if line and _is_answer_line(line, rest, words):
            return _with_rivals(text, marks)
        marks.pop()
    return None


def _is_answer_line(line: str, rest: str, words: bool) -> bool:
    """Whether a `####` line gives the answer, or is the heading of the `rest`."""
    if not rest:
        return True
    if line.endswith(":") or _HEADING.match(line):
        return False
    is_value = bool(_FIGURE.search(line) and _VALUE.match(f"{line}."))
    if is_value and len(re.findall(r"(?<!\\)\b[^\W\d]{2,}", line)) <= 1:
        return True
    return (is_value or words or not re.search(r"[\d\\$]", rest)) and _labelled(rest, words) is None


def _labelled(text: str, words: bool) -> str | None:
    """The clause after the last "the answer is" or "Answer:", unless that only opens the working."""
    if not (labels := deque(_LABEL.finditer(text), 1)):
        return None
    label = labels[0]
    rest = re.sub(r"\A(\\\[|\$\$)\s++", r"\1", text[label.end() :].strip())
    line = rest.partition("\n")[0]
    clause = line[: end.start()] if (end := _CLAUSE_END.search(line)) else line
    after = rest[len(clause) :]
    if not clause or _REVISION.search(after) or is_denied(text, label.end()):
        return None
    if HEDGE.match(after.lstrip(".!,\n ")):
        return " ".join(rest[: len(clause) + _NEAR].split())
    if words or not re.search(r"\d", rest):
        return clause.strip()
    is_sure = label[1] or label[2] or not re.search(r"\d", after) or len(clause.split()) <= 2
    return clause.strip() if is_sure and _VALUE.match(f"{clause}.") else None
