"""The built-in sampler: each step is one flat batch of the uncached tokens of every generation that is waiting.

The oldest generation is always served, so a pool that holds one context is enough to finish.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from ...envs import UsageError
from ..model.attention import Segment
from ..model.network import Runner
from ..types import TokenSequence, Transcript
from .cache import Path, PrefixCache
from .drawing import Guide, draw
from .generation import Generation


class Scheduler:
    def __init__(self, runner: Runner, guide: Guide | None = None) -> None:
        self.runner, self.guide = runner, guide
        self.cache = PrefixCache(runner.capacity)
        self._paths: WeakKeyDictionary[Transcript, tuple[TokenSequence, Path]] = WeakKeyDictionary()
        """An episode's slots are held between its turns, and let go when its transcript is."""

    def step(self, generations: list[Generation]) -> None:
        """Advance as many of `generations`, oldest first, as one pass has room for."""
        hidden, ready = self.read(
            [generation.tokens for generation in generations], [self._path(generation) for generation in generations]
        )
        draw(self.runner.network, hidden, [generations[index] for index in ready], self.guide)

    def read(
        self, contexts: list[list[int]], paths: list[Path], tails: Sequence[list[int]] = ()
    ) -> tuple[Tensor, list[int]]:
        """Run one pass. Gives the last hidden states [N, H] of the contexts that are now read whole, and which.

        `tails` follow the contexts, and lie past the paths.
        """
        tokens: list[int] = []
        segments: list[Segment] = []
        row_of: dict[int, int] = {}  # the slot at the end of each segment -> its row in the batch
        ready: list[int] = []
        rows: list[int] = []
        for index, (context, path) in enumerate(zip(contexts, paths, strict=True)):
            room = self.runner.max_tokens - len(tokens)
            if not room:
                break
            unread = self.cache.match(path, context[path.length :] + (tails[index] if tails else []))
            missing = len(unread)
            if not (self.cache.has(missing) or self.cache.reserve(missing, paths[: index + 1], paths[index + 1 :])):
                if index:
                    break
                raise UsageError(
                    f"a context of {len(context)} tokens does not fit the sampler's pool of "
                    f"{self.cache.capacity}: lower max_prompt_length, or raise memory_fraction"
                )
            if missing:
                self.cache.extend(path, fed := unread[:room])
            else:  # only keys are cached, so the last token is run again unless this pass already has it
                fed = [] if path.last in row_of else context[-1:]
            if fed:
                tokens += fed
                segments.append(Segment(path.slots, len(fed)))
                row_of[path.last] = len(tokens) - 1
            if missing <= room:
                ready.append(index)
                rows.append(row_of[path.last])
        return self.runner.forward(tokens, segments, rows), ready

    def _path(self, generation: Generation) -> Path:
        held = self._paths.get(generation.request.transcript)
        if held is None or held[0] is not generation.sequence:
            held = self._paths[generation.request.transcript] = generation.sequence, self.cache.new_path()
        return held[1]
