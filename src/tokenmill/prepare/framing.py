"""Encode documents between their BOS and EOS, and sections of a huge one without them."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.records import Record
from tokenmill.tokenizer import Encoded, Tokenizer
from tokenmill.tokenizer.cuts import LONG_TEXT, encode_after


def frame(
    tokenizer: Tokenizer,
    records: list[Record],
    texts: list[str],
    eos_id: int | None,
    *,
    parse_special: bool,
) -> tuple[Encoded, NDArray[np.bool_]]:
    """Return the documents of the texts that gave any token, and which texts those are."""
    begins = np.array([not record.context for record in records], np.bool_)
    ends = np.array([not record.unfinished for record in records], np.bool_)
    if begins.all() and max(map(len, texts), default=0) <= LONG_TEXT:
        encoded = tokenizer.encode_batch(texts, parse_special=parse_special)
    else:
        parts = [
            encode_after(tokenizer, parse_special, record.context, text)
            for record, text in zip(records, texts, strict=True)
        ]
        encoded = Encoded(np.concatenate(parts), np.cumsum([0, *map(len, parts)]))
        del parts

    lengths = encoded.lengths
    has_tokens = lengths > 0
    lengths, begins, ends = lengths[has_tokens], begins[has_tokens], ends[has_tokens]
    prefix = tokenizer.prefix_ids
    offsets = np.append(0, (lengths + begins * len(prefix) + ends).cumsum())
    ids = np.empty(offsets[-1], np.uint32)
    is_text = np.ones(len(ids), np.bool_)
    marks = [(offsets[:-1][begins] + n, token_id) for n, token_id in enumerate(prefix)]
    for positions, token_id in [*marks, (offsets[1:][ends] - 1, eos_id)]:
        ids[positions], is_text[positions] = token_id, False
    ids[is_text] = encoded.ids
    return Encoded(ids, offsets), has_tokens
