"""The built-in sampler: each step is one flat batch of the uncached tokens of every generation that is waiting.

The oldest generation is always served, so a pool that holds one context is enough to finish.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from ...envs import UsageError
from ..model.attention import Segment
from ..model.network import Runner
from ..model.recurrent import Recurrence
from ..types import TokenSequence, Transcript
from .cache import Path, PrefixCache
from .drawing import Guide, draw
from .generation import Generation
from .states import StateCache


class Scheduler:
    def __init__(self, runner: Runner, guide: Guide | None = None, most_states: int = 0) -> None:
        """A model with recurrent layers needs room for some states too."""
        self.runner, self.guide = runner, guide
        self.cache = PrefixCache(runner.capacity)
        self.states = StateCache(most_states, self.cache) if most_states else None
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
            if not room or (self.states and not self.states.has_room(len(segments) + 1)):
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
            length = end = path.length + missing
            if missing or path.last not in row_of:
                # Only keys are cached, so the last token is run again, and so is all that follows the last state.
                start = min(cached := path.length, length - 1)
                start = self.states.resume(path.slots[:start]) if self.states else start
                end = min(length, start + room)
                if new := unread[: max(0, end - cached)]:
                    self.cache.extend(path, new)
                tokens += context[start : min(end, cached)] + new
                segments.append(Segment(path.slots[:end], end - start))
                row_of[path.slots.item(end - 1)] = len(tokens) - 1
                if self.states:
                    self.states.add(segments[-1])
            if end == length:
                ready.append(index)
                rows.append(row_of[path.last])
        recur = self.states and Recurrence(self.runner.network.kernels, self.states.plan(segments), self.states.pool)
        return self.runner.forward(tokens, segments, rows, recur), ready

    def _path(self, generation: Generation) -> Path:
        held = self._paths.get(generation.request.transcript)
        if held is None or held[0] is not generation.sequence:
            held = self._paths[generation.request.transcript] = generation.sequence, self.cache.new_path()
        return held[1]
