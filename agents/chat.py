"""Messages to tokens and back. The model always sees what its chat template renders, and content is never control.

Text is rendered whole each turn. Where it extends what the last sequence spells, only the added part is tokenised, so
sampled ids stay as they were. A special token spelled in content is split by a mark, at which tokenising restarts.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from ..envs import Message, UsageError
from .draft import Choices
from .types import ContextFullError, TokenSequence, Transcript, common_length

Tools = list[dict[str, Any]] | None

_MARK = "\ufdd0"  # a noncharacter, which Unicode reserves for such internal use
_NOT_TEXT = re.compile(f"[\ud800-\udfff{_MARK}]")
_SHORT = 256


def _unmarked(text: str) -> str:
    return text.replace(_MARK, "")


def _skip(marked: str, count: int) -> str:
    """`marked` without its first `count` characters, not counting marks."""
    mark = marked.find(_MARK)
    while 0 <= mark <= count:
        count, mark = count + 1, marked.find(_MARK, mark + 1)
    return marked[count:]


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        template: str | None = None,
        template_kwargs: dict[str, Any] | None = None,
        end_ids: Iterable[int] = (),
        seq2seq: bool = False,
    ) -> None:
        self.tokenizer, self.template, self.seq2seq = tokenizer, template, seq2seq
        self.template_kwargs = template_kwargs or {}
        self.has_template = bool(template or tokenizer.chat_template)
        self._specials = {id: token for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        spellings = sorted(re.escape(token.content) for token in self._specials.values())
        self._spelled = re.compile(f"(?={'|'.join(spellings)})(.)" if spellings else "(?!)(.)", re.DOTALL)
        # Tokenizers add or drop a space at the start of a text. Behind this token, a text is in the middle.
        anchors = (token.content for token in self._specials.values() if not token.rstrip and not seq2seq)
        self._anchor = next(anchors, "")
        self._anchor_ids = self._tokenize(self._anchor)
        self._encode_short = lru_cache(1 << 16)(self._encode)
        self.choices = lru_cache(256)(self._choices)
        self.end_of_turn = self._find_end_of_turn()
        self.end_ids = frozenset({self.end_of_turn, tokenizer.eos_token_id, *end_ids} - {None})
        self.pad_id: int = self.end_of_turn if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary."""
        return hashlib.sha256(json.dumps(self.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = True) -> str:
        """What the template makes of `messages`; with `prompt`, up to where the next reply goes on."""
        return _unmarked(self._render(messages, tools, prompt))

    def _render(self, messages: list[Message], tools: Tools, prompt: bool) -> str:
        is_open = prompt and len(messages) > 1 and messages[-1]["role"] == "assistant"
        if is_open:
            return self._render(messages[:-1], tools, True) + self._escape(messages[-1]["content"])
        if not self.has_template:
            return self._concatenate(messages)
        return self.tokenizer.apply_chat_template(
            self._escape(messages),
            tools=self._escape(tools) or None,
            chat_template=self.template,
            add_generation_prompt=prompt,
            tokenize=False,
            **self.template_kwargs,
        )

    def _concatenate(self, messages: list[Message]) -> str:
        parts, text = [], ""
        for message in messages:
            text += message.get("content") or ""
            if message["role"] == "assistant":
                parts.append(self._escape(text) + ("\n" if self.seq2seq else self.decode([self.end_of_turn])))
                text = ""
        return "".join([self._wrapping[0], *parts, self._escape(text), self._wrapping[1]])

    @cached_property
    def _wrapping(self) -> tuple[str, str]:
        """The special tokens that the tokenizer puts before a text, and for an encoder after it."""
        ids, bare = self.tokenizer.encode("a"), self._tokenize("a")
        start = ids.index(bare[0])
        return self.decode(ids[:start]), self.decode(ids[start + len(bare) :]) if self.seq2seq else ""

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            text = value if value.isascii() else _NOT_TEXT.sub("\ufffd", value)
            return self._spelled.sub(rf"\1{_MARK}", text) if self._might_spell.search(text) else text
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list | tuple) else value

    @cached_property
    def _might_spell(self) -> re.Pattern[str]:
        """A quick test that spares most text the search for every special token."""
        return re.compile("|".join({re.escape(token.content[:2]) for token in self._specials.values()}))

    def _tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)

    def _encode(self, marked: str, at_start: bool = False) -> list[int]:
        tokens: list[int] = []
        for piece in marked.split(_MARK):
            tokens += (
                self._tokenize(piece) if at_start else self._tokenize(self._anchor + piece)[len(self._anchor_ids) :]
            )
            at_start = False
        return tokens

    def _encode_marked(self, marked: str, at_start: bool = False) -> list[int]:
        return list(self._encode_short(marked, at_start)) if len(marked) < _SHORT else self._encode(marked, at_start)

    def encode(self, text: str) -> list[int]:
        """The tokens of content that stands in the middle of a context."""
        return self._encode_marked(self._escape(text))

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

    def _find_end_of_turn(self) -> int:
        if self.has_template:
            talk = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
            for messages in (talk, [*talk, talk[0]]):  # some templates end a turn only by starting the next
                try:
                    after = self.render(messages, prompt=False).rpartition("Goodbye")[2].lstrip()
                except TemplateError as error:
                    raise UsageError(f"the chat template cannot render a conversation: {error}") from error
                if ends := [id for id, token in self._specials.items() if after.startswith(token.content)]:
                    return ends[0]
        if self.tokenizer.eos_token_id is None:
            raise UsageError("the tokenizer has no end-of-turn token: set its eos_token")
        return self.tokenizer.eos_token_id

    def _choices(self, texts: tuple[str, ...]) -> Choices:
        options = {(*self.encode(text), self.end_of_turn): text for text in reversed(texts)}
        return Choices(sorted((list(tokens), text) for tokens, text in options.items()))

    def advance(self, transcript: Transcript, messages: list[Message], tools: Tools, most: int) -> None:
        """Bring the transcript up to where the next reply begins. If that takes over `most` tokens, change nothing."""
        self._advance(transcript, self._render(messages, tools, True), most)

    def _advance(self, transcript: Transcript, marked: str, most: int | None = None) -> None:
        text = _unmarked(marked)
        if most is not None and len(text) > most * 8 and len(text) > most * self._longest_token:
            raise ContextFullError
        last = transcript.sequences[-1] if transcript.sequences and not self.seq2seq else None
        if last and text.startswith(transcript.text):
            added = self._encode_marked(_skip(marked, len(transcript.text)))
        else:
            added = self._encode_marked(marked, at_start=True) or [self.tokenizer.bos_token_id or self.end_of_turn]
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
            context = self._render(messages[:at], tools, messages[at - 1]["role"] != "assistant")
            if self.has_template and not self.seq2seq:
                whole = self._render(messages[: at + 1], tools, False)
                context, reply = whole[: (shared := common_length(context, whole))], whole[shared:]
            else:
                reply = self._escape(messages[at].get("content") or "")
            self._advance(transcript, context)
            tokens = self._encode_marked(reply)
            end = max((at for at, token in enumerate(tokens) if token in self.end_ids), default=None)
            tokens = [*tokens, self.end_of_turn] if end is None else tokens[: end + 1]
            for token in tokens:
                transcript.sequences[-1].append(token, 1, 0.0, turn)
            transcript.text += self.spell(tokens)
        return transcript.sequences
