"""Find where a text can be encoded in two parts without changing its ids."""

import numpy as np

from tokenmill.tokenizer.core import Tokenizer


def cuts_cleanly(tokenizer: Tokenizer, parse_special: bool, before: str, after: str) -> bool:
    """Whether what follows leaves the ids of `before` as they are.

    If so, the ids of `after` are those of both, less as many as `before` has. Encoding it with
    that context also spares it the dummy prefix that a text's start gets.
    """
    encoded = tokenizer.encode_batch([before, before + after], parse_special=parse_special)
    alone = encoded.of(0)
    return np.array_equal(alone, encoded.of(1)[: len(alone)])
