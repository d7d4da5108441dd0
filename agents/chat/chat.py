"""Messages to tokens and back. The model always sees what its chat template renders.

Text is rendered whole each turn. Where it extends what the last sequence spells, only the added part is tokenised, so
sampled ids stay as they were.
"""

import hashlib
import json
import re
from array import array
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import groupby
from typing import Any

from ...envs import Message
from ...envs.messages import normalised
from ..types import ContextFullError, TokenSequence, Tools, Transcript, is_open
from .choices import Choices
from .omissions import outline, require_whole
from .template import INSERT, MARK, Template, unmarked
from .writing import write_last

_LONGEST_CACHED = 1 << 14


def _skip(marked: str, count: int) -> str:
    """`marked` without its first `count` characters, not counting marks."""
    mark = marked.find(MARK)
    while 0 <= mark <= count:
        count, mark = count + 1, marked.find(MARK, mark + 1)
    return marked[count:]


class Chat:
    """A tokenizer with its template. `end_ids` are the model's own, to which the template's ends of turn are added."""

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
        self.end_of_calls: int = tokenizer.convert_tokens_to_ids(self.template.ending_of_calls)
        self.end_ids = frozenset({self.end_of_turn, self.end_of_calls, tokenizer.eos_token_id, *end_ids} - {None})
        self.pad_id: int = self.end_of_turn if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self._controls = {tokenizer.convert_tokens_to_ids(control): control for control in self.template.controls}
        self._endings = tuple(control for token, control in self._controls.items() if token in self.end_ids)
        self._whole: set[Hashable] = set()
        """The outlines of conversations that the template was found to render whole."""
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

    def decode_marked(self, tokens: list[int]) -> str:
        """Marked text, in which only the control tokens themselves stand whole."""
        runs = ((is_control, self.decode([*run])) for is_control, run in groupby(tokens, self._controls.__contains__))
        return "".join(text if is_control else self.template.escape(text) for is_control, text in runs)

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

    def encode_dialogue(
        self, messages: list[Message], tools: Tools = None, learned: Sequence[int] | None = None
    ) -> list[TokenSequence]:
        """A conversation as if the model had written the messages at `learned`, by default all of the assistant's.

        Their tokens have mask 1. One that follows a message of the assistant's that is not learned goes on with it.
        """
        transcript, messages = Transcript(), normalised(messages)
        if tools:
            self.template.warn_of_unlisted_tools()
        if learned is None:
            learned = [at for at, message in enumerate(messages) if at and message["role"] == "assistant"]
        for turn, at in enumerate(learned):
            goes_on = is_open(messages[:at]) and at - 1 not in learned
            self._require_written(messages[: at + 1], tools, not turn, goes_on)
            context, reply = write_last(self.template, messages[: at + 1], tools, goes_on)
            self.advance(transcript, context.replace(INSERT, MARK))
            pieces = reply.split(INSERT)
            for number, piece in enumerate(pieces[:-1]):
                is_own = number % 2 == 0
                for token in self._encode(piece):
                    transcript.sequences[-1].append(token, int(is_own), 0.0, turn if is_own else -1)
                transcript.text += unmarked(piece)
            if len(pieces) % 2 == 0:  # The episode ended before the model went on.
                continue
            tokens = self._encode(pieces[-1])
            end = next((at for at, token in enumerate(tokens) if token in self.end_ids), None)
            # A template may not tell calls in the content from text, but the result that follows does.
            calls = "tool_calls" in messages[at] or any(each["role"] == "tool" for each in messages[at + 1 : at + 2])
            tokens = [*tokens, self.end_of_calls if calls else self.end_of_turn] if end is None else tokens[: end + 1]
            for token in tokens:
                transcript.sequences[-1].append(token, 1, 0.0, turn)
            transcript.text += self.spell(tokens[:-1]) + self.decode(tokens[-1:])
        return transcript.sequences

    def require_shown(self, messages: list[Message], tools: Tools, given: bool) -> None:
        """Refuse a context of which the template leaves something out. With `given`, the model wrote none of it."""
        if (key := (outline(messages), bool(tools), given)) not in self._whole:
            require_whole(messages, partial(self.template.render, tools=tools), 0 if given else len(messages))
            self._whole.add(key)

    def _require_written(self, messages: list[Message], tools: Tools, given: bool, goes_on: bool) -> None:
        """The same for a context and its reply, all of which must come before the end of the turn."""

        def written(labelled: list[Message]) -> str:
            context, reply = write_last(self.template, labelled, tools, goes_on)
            return context + min((reply.partition(end)[0] for end in self._endings), key=len, default=reply)

        if (key := (outline(messages), bool(tools), given, goes_on)) not in self._whole:
            require_whole(messages, written, 0 if given else len(messages) - 1)
            self._whole.add(key)

    def encode_text(self, text: str) -> TokenSequence:
        """A whole text to learn, between a start token, if the model has one, and an end token.

        A text that begins with one of the template's control tokens, or ends with an end token, was written with them.
        """
        if self._begins_as_templated(text) or text.rstrip().endswith(self._endings):
            tokens = self._encode_templated(self._with_ending(text))
        else:
            tokens = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
            tokens = [self.tokenizer.bos_token_id, *tokens, self.tokenizer.eos_token_id]
            tokens = [token for token in tokens if token is not None]
        return _learned_after(tokens[:1], tokens[1:])

    def encode_completion(self, prompt: str, completion: str) -> TokenSequence | None:
        """A completion to learn after a prompt that the template has already rendered; None for any other prompt."""
        header = self.template.tags.findall(self.template.frame[1])
        if self.seq2seq or not self._begins_as_templated(prompt) or not all(tag in prompt for tag in header[:2]):
            return None
        context = self._encode_templated(prompt)
        return _learned_after(context, self._encode_after(context[-1], self._with_ending(completion)))

    def without_ending(self, reply: str) -> str:
        """A reply without the end token that its writer may have put after it."""
        end = next((end for end in self._endings if reply.rstrip().endswith(end)), None)
        return reply.rstrip().removesuffix(end) if end else reply

    def _begins_as_templated(self, text: str) -> bool:
        first = self.template.tags.match(text.lstrip())
        return bool(first) and first[0] in self.template.frame[0]

    def _with_ending(self, text: str) -> str:
        return text.rstrip() if text.rstrip().endswith(self._endings) else text + self.template.ending[1]

    def _encode_templated(self, text: str) -> list[int]:
        """Its control tokens count. Many leave out the start token, and expect the tokenizer to add it."""
        start = self.tokenizer.bos_token or ""
        is_missing = self.template.frame[0].startswith(start) and not text.lstrip().startswith(start)
        return self._encode_whole(start * is_missing + text)


def _learned_after(context: list[int], reply: list[int]) -> TokenSequence:
    sequence = TokenSequence()
    sequence.feed(context)
    for token in reply:
        sequence.append(token, 1, 0.0, 0)
    return sequence
