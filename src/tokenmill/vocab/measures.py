"""What a tokenizer does to a text, beside what another does."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer import Tokenizer
from tokenmill.vocab.passages import batches, cut_passages
from tokenmill.vocab.specs import token_bytes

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


class Spelling:
    """The bytes that each id of a tokenizer stands for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = set(tokenizer.added_tokens)
        space = tokenizer.token_to_id("Ġ")
        self._byte_level = space is not None and tokenizer.decode([space]) != "Ġ"
        self._known: dict[int, bytes] = {}

    def __getitem__(self, token_id: int) -> bytes:
        if token_id not in self._known:
            token = self._tokenizer.id_to_token(token_id) or ""
            literal = token in self._added or self._tokenizer.kind == "nano"
            self._known[token_id] = (
                token.encode() if literal else token_bytes(token, byte_level=self._byte_level)
            )
        return self._known[token_id]

    def placed(self, ids: NDArray[np.uint32]) -> set[tuple[int, int, bytes]]:
        """Each token with its id and its offset."""
        texts = [self[token_id] for token_id in ids.tolist()]
        ends = np.cumsum([len(text) for text in texts]).tolist()
        return set(zip(ends, ids.tolist(), texts, strict=True))


def changed_share(before: Tokenizer, after: Tokenizer, texts: Sequence[str]) -> float | None:
    """The share of `before`'s tokens that `after` lacks at the same place with the same id."""
    old, new = Spelling(before), Spelling(after)
    changed = total = 0
    for batch in batches(texts):
        first, second = before.encode_batch(batch), after.encode_batch(batch)
        total += len(first.ids)
        same_meaning = all(old[i] == new[i] for i in np.unique(first.ids).tolist())
        for index in range(len(batch)):
            if not (same_meaning and np.array_equal(first.of(index), second.of(index))):
                changed += len(old.placed(first.of(index)) - new.placed(second.of(index)))
    return changed / total if total else None
