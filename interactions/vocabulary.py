"""The tokenizer kept beside a run's episodes, so that their tokens can be read without the model or a network."""

import os
from pathlib import Path
from typing import Any

from ..agents.types import common_length


def tokenizer_file(folder: Path, fingerprint: str) -> Path:
    return Path(folder).expanduser() / f"tokenizer-{fingerprint}.json"


def keep_tokenizer(folder: Path, agent: Any) -> None:
    """Save the agent's tokenizer, once, if it has one of the `tokenizers` library."""
    backend = getattr(getattr(agent, "tokenizer", None), "backend_tokenizer", None)
    if backend and hasattr(agent, "fingerprint") and not (file := tokenizer_file(folder, agent.fingerprint)).exists():
        partial = file.with_suffix(f".{os.getpid()}.tmp")
        partial.write_text(backend.to_str(), encoding="utf-8")
        partial.replace(file)


def spell(tokenizer: Any, tokens: list[int]) -> list[str]:
    """The text that each token adds. A character of several tokens goes to the last of them."""
    pieces, start = [], 0
    for at in range(len(tokens)):
        # Decoded after a few earlier tokens, since a tokenizer may drop the space that begins a text.
        before, after = (tokenizer.decode(tokens[max(start - 4, 0) : end], False) for end in (start, at + 1))
        unfinished = after.endswith("\ufffd") and at - start < 3 and at + 1 < len(tokens)
        pieces.append("" if unfinished else after[common_length(before, after) :])
        start = start if unfinished else at + 1
    return pieces
