"""The search tool: BM25 over a local corpus."""

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..support.errors import UsageError
from ..support.loading import require
from ..tasks.files.columns import Columns
from ..tasks.files.decoding import read_text
from ..tasks.files.reading import load_tasks

_indexing = threading.Lock()
_TEXTS = ".txt", ".md"
_COLUMNS = Columns(others=("text", "contents", "title"))


class Search:
    """Finds the `top_k` passages of `corpus` that best match a query, each cut to `max_chars`.

    `corpus` is a file or list of rows with `text` or `contents` and perhaps a `title`, or a folder of .txt and .md
    files, whose paragraphs are the passages. It is indexed once per process.
    """

    def __init__(self, corpus: Any, top_k: int = 3, max_chars: int = 1000) -> None:
        self.top_k, self.max_chars = top_k, max_chars
        with _indexing:
            if not isinstance(corpus, str | os.PathLike):
                self._passages, self._index = _indexed(tuple(_passages(corpus)))
            elif (path := Path(corpus).expanduser().resolve()).exists():
                self._passages, self._index = _indexed(path, path.stat().st_mtime_ns)
            else:
                raise UsageError(f"there is no corpus {path}")

    def __call__(self, query: str) -> str:
        """Search a collection of documents, and return the passages that match best.

        Args:
            query: Keywords to look for.
        """
        [words] = require("bm25s", "search").tokenize(query, return_ids=False, show_progress=False)
        scores = self._index.get_scores(words) if words else np.zeros(0)
        found = np.flatnonzero(scores > 0)
        if len(found) > self.top_k:
            found = found[scores[found] >= np.partition(scores[found], -self.top_k)[-self.top_k]]
        best = found[np.argsort(-scores[found], kind="stable")[: self.top_k]]
        lines = [f"[{rank}] {self._passages[at][: self.max_chars]}" for rank, at in enumerate(best, 1)]
        return "\n".join(lines) or "No results."


@functools.lru_cache(4)
def _indexed(corpus: Path | tuple[str, ...], changed: int = 0) -> tuple[Sequence[str], Any]:
    bm25s = require("bm25s", "search")
    passages = _passages(corpus) if isinstance(corpus, Path) else list(corpus)
    words = bm25s.tokenize(passages, show_progress=False)
    if not any(words.ids):
        raise UsageError("the corpus has no words to search")
    index = bm25s.BM25()
    index.index(words, show_progress=False)
    return passages, index


def _passages(corpus: Any) -> list[str]:
    if isinstance(corpus, Path) and (corpus.is_dir() or corpus.suffix in _TEXTS):
        files = sorted(path for path in (corpus, *corpus.rglob("*")) if path.suffix in _TEXTS and path.is_file())
        texts = ((path.stem, read_text(path).replace("\r\n", "\n")) for path in files)
        return [f"{title}: {part.strip()}" for title, text in texts for part in text.split("\n\n") if part.strip()]
    passages = []
    for number, row in enumerate(load_tasks(corpus, _COLUMNS), 1):
        row = row if isinstance(row, Mapping) else {"text": row}
        if not isinstance(text := row.get("text", row.get("contents")), str):
            raise UsageError(f"row {number} of the corpus has no `text` or `contents`; its keys are {', '.join(row)}")
        passages.append(f"{row['title']}: {text}" if row.get("title") else text)
    return passages
