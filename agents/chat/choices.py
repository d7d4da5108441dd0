"""The legal replies of a turn, as tokens."""

from bisect import bisect_left
from functools import cached_property


class Choices:
    """The legal replies that share their first `depth` tokens: a trie that unfolds only where it is walked."""

    def __init__(self, options: list[tuple[tuple[int, ...], str]], depth: int = 0) -> None:
        """`options` are sorted pairs of tokens and text; no option's tokens are a prefix of another's."""
        self.options, self.depth = options, depth
        self._children: dict[int, Choices] = {}

    @cached_property
    def legal(self) -> tuple[int, ...]:
        """The tokens that may come next; none once a choice is complete."""
        return tuple(dict.fromkeys(tokens[self.depth] for tokens, _ in self.options if len(tokens) > self.depth))

    @cached_property
    def longest(self) -> int:
        return max(len(tokens) for tokens, _ in self.options)

    def after(self, token: int) -> Choices:
        if token not in self._children:
            first, last = (bisect_left(self.options, t, key=lambda o: o[0][self.depth]) for t in (token, token + 1))
            self._children[token] = Choices(self.options[first:last], self.depth + 1)
        return self._children[token]
