"""The tokenizer kept beside a run's episodes, so that their tokens can be read without the model or a network."""

import os
from pathlib import Path
from typing import Any


def tokenizer_file(folder: Path, fingerprint: str) -> Path:
    return Path(folder).expanduser() / f"tokenizer-{fingerprint}.json"


def keep_tokenizer(folder: Path, agent: Any) -> None:
    """Save the agent's tokenizer, once, if it has one of the `tokenizers` library."""
    backend = getattr(getattr(agent, "tokenizer", None), "backend_tokenizer", None)
    if backend and hasattr(agent, "fingerprint") and not (file := tokenizer_file(folder, agent.fingerprint)).exists():
        partial = file.with_suffix(f".{os.getpid()}.tmp")
        partial.write_text(backend.to_str(), encoding="utf-8")
        partial.replace(file)
