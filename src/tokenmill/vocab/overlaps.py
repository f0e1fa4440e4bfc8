"""Which added tokens every library cuts out of a text alike.

`tokenizers` takes the leftmost match, and of those the longest. llama.cpp cuts out its longest
token everywhere, then the next longest. The two can differ only where one match ends inside
another, and the later one is at least as long. Without such a pair, whatever collides with the
leftmost longest match is shorter than it, so both take that match, and so on through any text.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator


class Overlaps:
    """A set of tokens, which says with which of them another would make the libraries disagree.

    No match may end inside one of `untouchable`, or start inside it, whatever its length.
    """

    def __init__(self, tokens: Iterable[bytes] = (), untouchable: Iterable[bytes] = ()) -> None:
        self._untouchable = set(untouchable)
        self._starting: dict[bytes, set[bytes]] = defaultdict(set)
        self._ending: dict[bytes, set[bytes]] = defaultdict(set)
        for token in (*tokens, *self._untouchable):
            self.add(token)

    def add(self, token: bytes) -> None:
        for cut in range(1, len(token)):
            self._starting[token[:cut]].add(token)
            self._ending[token[cut:]].add(token)

    def remove(self, token: bytes) -> None:
        for cut in range(1, len(token)):
            self._starting[token[:cut]].remove(token)
            self._ending[token[cut:]].remove(token)

    def disputes(self, token: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Each token that collides so with `token`, and the text in which they do."""
        for cut in range(1, len(token)):
            start, end = token[:cut], token[cut:]
            for later in self._starting.get(end, ()):
                if later != token and (len(later) >= len(token) or later in self._untouchable):
                    yield later, start + later
            for earlier in self._ending.get(start, ()):
                if earlier != token and (
                    len(earlier) <= len(token) or earlier in self._untouchable
                ):
                    yield earlier, earlier + end
