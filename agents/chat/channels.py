"""Replies that are written in parts, each under a header: the channels of gpt-oss, the recipients of Muse."""

import re
from collections.abc import Callable

from .template import Template, unmarked


class Channels:
    """Learned from the template's header for reasoning, its header for an answer, and what stands between the two."""

    def __init__(self, template: Template) -> None:
        thinking, tags = template.thinking, template.tags
        self._opener, self._answer = thinking.opener, template.preamble.strip()
        self._header_ends = tags.findall(self._opener)[-1], tags.findall(self._answer)[-1]
        self._tags, self._separator = tags, thinking.closer
        # A model may leave out the role between two parts, or all that should stand before its answer.
        separators = map(re.escape, (thinking.closer, tags.findall(thinking.closer)[0]))
        self._boundary = re.compile("|".join([*separators, f"(?={re.escape(self._answer)})"]))

    @classmethod
    def of(cls, template: Template) -> Channels | None:
        """None for a template whose replies are one text, perhaps with reasoning in tags before it."""
        thinking = template.thinking
        marked = (template.tags.search(text) for text in (template.preamble, thinking.opener, thinking.closer))
        return cls(template) if thinking.key and thinking.closer not in template.preamble and all(marked) else None

    def read(self, text: str, is_call: Callable[[str], bool]) -> tuple[str | None, str, str]:
        """Of marked text: the reasoning, if any, and the text, without headers; and the calls as they were written.

        Commentary is the text of a reply that has no answer, and otherwise reasoning.
        """
        reasoning, answers, calls, others = [], [], [], []
        for part in filter(None, self._boundary.split(text)):
            header, body = self._divide(part)
            if header and _is_under(header, self._answer, self._header_ends[1]):
                answers.append(body)
            elif header.strip() != self._opener and is_call(unmarked(part)):
                calls.append(unmarked(part))
            elif body.strip() or header.strip() == self._opener:
                others.append((bool(header) and _is_under(header, self._opener, self._header_ends[0]), body))
        remarks = reasoning if answers else answers
        for is_reasoning, body in others:
            (reasoning if is_reasoning else remarks).append(body)
        return "\n\n".join(reasoning) if reasoning else None, "\n\n".join(answers), self._separator.join(calls)

    def _divide(self, part: str) -> tuple[str, str]:
        """A part's header and text. A part that was cut off in its header has no text."""
        ends = [at + len(end) for end in self._header_ends if (at := part.find(end)) >= 0]
        tag = self._tags.search(part)
        # Only a recipient or a tool's name comes before a header's first tag.
        has_header = len(part[: tag.start()].split()) <= 1 if tag else part.lstrip().startswith("to=")
        at = min(ends, default=len(part)) if has_header else 0
        return part[:at], unmarked(self._tags.sub("", part[at:]))


def _is_under(header: str, known: str, end: str) -> bool:
    """Whether `header` is the `known` one, perhaps with more before its `end`, such as a format."""
    return header.endswith(end) and known.removesuffix(end) in header
