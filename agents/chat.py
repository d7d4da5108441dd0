"""Messages to tokens and back. The model always sees what its chat template renders.

Text is rendered whole each turn. Where it extends what the last sequence spells, only the added part is tokenised, so
sampled ids stay as they were.
"""

import hashlib
import json
import re
from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from ..envs import Message
from .draft import Choices
from .template import MARK, Template, unmarked
from .types import ContextFullError, TokenSequence, Tools, Transcript

_LONGEST_CACHED = 1 << 14


def _skip(marked: str, count: int) -> str:
    """`marked` without its first `count` characters, not counting marks."""
    mark = marked.find(MARK)
    while 0 <= mark <= count:
        count, mark = count + 1, marked.find(MARK, mark + 1)
    return marked[count:]


class Chat:
    """A tokenizer with its template. `end_ids` are the model's own, to which the template's end of turn is added."""

    def __init__(
        self,
        tokenizer: Any,
        template: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
        end_ids: Iterable[int] = (),
        seq2seq: bool = False,
    ) -> None:
        self.tokenizer, self.seq2seq = tokenizer, seq2seq
        self.template = Template(tokenizer, template, template_kwargs or {}, seq2seq)
        end = self.template.ending[1]
        self.end_of_turn: int = tokenizer.convert_tokens_to_ids(end)
        self.end_ids = frozenset({self.end_of_turn, tokenizer.eos_token_id, *end_ids} - {None})
        self.pad_id: int = self.end_of_turn if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self._controls = {tokenizer.convert_tokens_to_ids(control): control for control in self.template.controls}
        # Text is tokenised a message at a time, so that a prompt that many episodes share is tokenised once.
        divisible = end in self.template.controls and not self.template.controls[end].lstrip
        self._boundary = re.compile(f"{MARK}|(?={re.escape(end)})" if divisible else MARK)
        self._anchor = self._find_anchor()
        self._anchor_ids = self._tokenize(self._anchor)
        self._cached_piece = lru_cache(4096)(self._piece)
        self._cached_choices = lru_cache(256)(self._choices)
        self._last_choices: tuple[Sequence[str], bool, Choices] | None = None
        self.spell_token = lru_cache(None)(lambda token: self.spell([token]))

    def _find_anchor(self) -> str:
        """Tokenizers add or drop a space at the start of a text. Behind the anchor, a text is in the middle."""
        tags = [control for control, token in self.template.controls.items() if not token.rstrip][:1]
        exact = (anchor for anchor in (*tags, "\n") if self.decode(self._tokenize(anchor + "a")) == anchor + "a")
        return "" if self.seq2seq else next(exact, "".join(tags))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary."""
        return hashlib.sha256(json.dumps(self.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = True) -> str:
        """What the template makes of `messages`; with `prompt`, up to where the next reply goes on."""
        return unmarked(self.template.render(messages, tools, prompt))

    def _tokenize(self, text: Any) -> Any:
        """The tokens of a text, or of each of a list of texts."""
        options = {"split_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(text, add_special_tokens=False, **options)["input_ids"]

    def _piece(self, text: str, at_start: bool) -> Sequence[int]:
        tokens = self._tokenize(text) if at_start else self._tokenize(self._anchor + text)[len(self._anchor_ids) :]
        return array("i", tokens)

    def _encode(self, marked: str, at_start: bool = False) -> list[int]:
        tokens: list[int] = []
        for piece in filter(None, self._boundary.split(marked)):
            tokens += (self._cached_piece if len(piece) < _LONGEST_CACHED else self._piece)(piece, at_start)
            at_start = False
        return tokens

    def _encode_whole(self, marked: str) -> list[int]:
        """At least one token. Without a template, the text behind a BOS is still tokenised as a beginning."""
        head, bos = "" if self.template.exists else self.template.wrapping[0], self.tokenizer.bos_token_id
        tokens = self._encode(head, at_start=True) + self._encode(marked[len(head) :], at_start=True)
        return tokens or [self.end_of_turn if bos is None else bos]

    def _encode_after(self, token: int, marked: str) -> list[int]:
        """A control token may take up the white space that follows it, or add some."""
        control = self._controls.get(token)
        return self._encode(control + marked)[1:] if control else self._encode(marked)

    def encode(self, text: str) -> list[int]:
        """The tokens of content that stands in the middle of a context."""
        return self._encode(self.template.escape(text))

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def spell(self, tokens: list[int]) -> str:
        """What `tokens` add to a context, with a leading space that `decode` might drop."""
        return self.decode(self._anchor_ids + tokens).removeprefix(self._anchor)

    def cut(self, text: str, most: int) -> str:
        """`text`, or its head with `...`, in at most `most` tokens."""
        tokens = self.encode(text[: (most + 1) * self._longest_token])
        if len(tokens) <= most:
            return text
        heads = (self.decode(tokens[:keep]).rstrip("\ufffd") + "..." for keep in range(most - 1, 0, -1))
        return next((head for head in heads if len(self.encode(head)) <= most), "...")

    def choices(self, texts: Sequence[str], whole_reply: bool = True) -> Choices:
        """Each text as the end of a reply; as a `whole_reply`, after what the template puts before any."""
        last = self._last_choices  # comparing a long list is far cheaper than hashing it
        if last is None or last[1] != whole_reply or last[0] != texts:
            last = self._last_choices = texts[:], whole_reply, self._cached_choices(tuple(texts), whole_reply)
        return last[2]

    def _choices(self, texts: tuple[str, ...], whole_reply: bool) -> Choices:
        template, skip = self.template, len(self._anchor_ids)
        before = template.preamble if whole_reply else ""
        marked = [before + template.escape(text) + template.ending[0] for text in texts]
        batch = self._tokenize([self._anchor + text for text in marked])
        options: dict[tuple[int, ...], str] = {}
        for text, written, tokens in zip(texts, marked, batch, strict=True):
            options.setdefault((*(self._encode(written) if MARK in written else tokens[skip:]), self.end_of_turn), text)
        return Choices(sorted(options.items()))

    def advance(self, transcript: Transcript, marked: str, most: int | None = None) -> None:
        """Bring the transcript up to a rendered context. If that has over `most` tokens, change nothing and raise."""
        text = unmarked(marked)
        if most is not None and len(text) > most * 8 and len(text) > most * self._longest_token:
            raise ContextFullError
        last = transcript.sequences[-1] if transcript.sequences and not self.seq2seq else None
        if last and text.startswith(transcript.text):
            added = self._encode_after(last.tokens[-1], _skip(marked, len(transcript.text)))
        else:
            added = self._encode_whole(marked)
            # A tokenizer that loses white space can spell the same tokens otherwise than the template did.
            if last and added[: len(last.tokens)] == last.tokens:
                added = added[len(last.tokens) :]
            else:
                last = None
        if most is not None and len(added) + (len(last.tokens) if last else 0) > most:
            raise ContextFullError
        (last or transcript.begin()).feed(added)
        transcript.text = text

    def encode_dialogue(self, messages: list[Message], tools: Tools = None) -> list[TokenSequence]:
        """A conversation as if the model had written the assistant's part of it: those tokens have mask 1."""
        transcript = Transcript()
        replies = (at for at, message in enumerate(messages) if at and message["role"] == "assistant")
        for turn, at in enumerate(replies):
            context, reply = self.template.write(messages[: at + 1], tools)
            self.advance(transcript, context)
            tokens = self._encode(reply)
            end = next((at for at, token in enumerate(tokens) if token in self.end_ids), None)
            tokens = [*tokens, self.end_of_turn] if end is None else tokens[: end + 1]
            for token in tokens:
                transcript.sequences[-1].append(token, 1, 0.0, turn)
            transcript.text += self.spell(tokens[:-1]) + self.decode(tokens[-1:])
        return transcript.sequences
