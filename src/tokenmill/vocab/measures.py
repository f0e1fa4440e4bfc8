"""What a tokenizer does to a text, beside what another does."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer import Tokenizer
from tokenmill.vocab.passages import batches, cut_passages

GENERAL_TEXT_NAME = "Python's language reference"


@cache
def general_text() -> list[str]:
    """English prose with a little code, which every Python installation carries."""
    try:
        from pydoc_data.topics import topics
    except ImportError:  # some minimal installations leave it out
        return []
    return [passage for text in sorted(set(topics.values())) for passage in cut_passages(text)]


def count_tokens(tokenizer: Tokenizer, texts: Sequence[str]) -> int:
    return sum(len(tokenizer.encode_batch(batch).ids) for batch in batches(texts))


def saving(tokens: int, baseline: int) -> float:
    return 1 - tokens / baseline if baseline else 0.0


def _placed(tokenizer: Tokenizer, ids: NDArray[np.uint32]) -> set[tuple[int, int, bytes]]:
    """Where each token ends, with its id and its bytes."""
    ends, texts = tokenizer.spelling.positions(ids)[1:], tokenizer.spelling.spell(ids)
    return set(zip(ends.tolist(), ids.tolist(), texts, strict=True))


def changed_share(before: Tokenizer, after: Tokenizer, texts: Sequence[str]) -> float | None:
    """The share of `before`'s tokens that `after` lacks at the same place with the same id."""
    old, new = before.file_kind.spell, after.file_kind.spell
    changed = total = 0
    for batch in batches(texts):
        first, second = before.encode_batch(batch), after.encode_batch(batch)
        total += len(first.ids)
        same_meaning = all(old(i) == new(i) for i in np.unique(first.ids).tolist())
        for index in range(len(batch)):
            if not (same_meaning and np.array_equal(first.of(index), second.of(index))):
                changed += len(_placed(before, first.of(index)) - _placed(after, second.of(index)))
    return changed / total if total else None


def touching(offsets: NDArray[np.int64], spans: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
    """Which tokens, each a row of start and end, share a character with one of `spans`."""
    inside = np.zeros(max(offsets.max(initial=0), *(end for _, end in spans)) + 1, bool)
    for start, end in spans:
        inside[start + 1 : end + 1] = True
    before = inside.cumsum()
    touches: NDArray[np.bool_] = before[offsets[:, 1]] > before[offsets[:, 0]]
    return touches
