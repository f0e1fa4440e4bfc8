"""Short runs of a text around each new token, in new tokens and in old ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer import Tokenizer

Ids = NDArray[np.int64]


class Snippet(NamedTuple):
    """One text twice. The token at place i of `new` ends where that at `ends[i]` of `old` does."""

    new: Ids
    old: Ids
    ends: Ids


class Snippets:
    """`count` snippets of about `length` old tokens, each decided by `seed` and its index.

    A snippet is drawn for a token, by the square root of its frequency, so that rare ones train
    too.
    """

    def __init__(
        self,
        passages: Sequence[str],
        tokenizer: Tokenizer,
        spellings: dict[int, list[int]],
        *,
        start: list[int],
        length: int,
        count: int,
        seed: int,
    ) -> None:
        self._spellings, self._start, self._length, self._seed = spellings, start, length, seed
        self._ids = tokenizer.encode_batch(passages).ids.astype(np.int64)
        widths, is_new = (
            np.ones(tokenizer.vocab_size, np.int64),
            np.zeros(tokenizer.vocab_size, bool),
        )
        widths[list(spellings)], is_new[list(spellings)] = list(map(len, spellings.values())), True
        self._old_ends = widths[self._ids].cumsum()
        places = np.flatnonzero(is_new[self._ids])
        self._places = places[np.argsort(self._ids[places], kind="stable")]
        self.counts = np.bincount(self._ids, minlength=tokenizer.vocab_size)
        self.tokens, self._firsts = np.unique(self._ids[self._places], return_index=True)
        self._shares = np.sqrt(self.counts[self.tokens]) / np.sqrt(self.counts[self.tokens]).sum()
        self._count = count if len(places) else 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Snippet:
        rng = np.random.default_rng([self._seed, range(self._count)[index]])
        token = rng.choice(len(self.tokens), p=self._shares)
        place = self._places[self._firsts[token] + rng.integers(self.counts[self.tokens[token]])]
        # Most of the snippet follows the token, since that is where reading it shows.
        begin = self._old_ends[place] - rng.integers(self._length // 2 + 1)
        first, stop = self._old_ends.searchsorted([begin, begin + self._length])
        new = [*self._start, *self._ids[first : max(stop, place + 1)].tolist()]
        spelled = [self._spellings.get(each, [each]) for each in new]
        ends = np.cumsum(list(map(len, spelled))) - 1
        return Snippet(np.array(new), np.concatenate(spelled), ends)
