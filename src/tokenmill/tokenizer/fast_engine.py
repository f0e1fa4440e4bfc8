"""fastokens, through its private native class: the public one gives no flat arrays."""

import re
from collections.abc import Sequence

import numpy as np

from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.kinds.kind import FastSpec, Kind

# A byte that the vocabulary lacks, and a text that is too much for a pattern.
_ERRORS_OF_ONE_TEXT = re.compile("has no token in vocabulary|PCRE2.*limit")


class FastEngine:
    """Encodes by `spec`, and hands to the reference the texts that the engine refuses."""

    def __init__(self, spec: FastSpec, kind: Kind) -> None:
        from fastokens._native import Tokenizer

        self._native = Tokenizer.from_json_str(spec.json.decode())
        self._first_stand_in, self._stand_ins = spec.first_stand_in, spec.stand_ins
        self._kind = kind

    def encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        try:
            return self._encode(texts, parse_special)
        except ValueError as error:
            if not _ERRORS_OF_ONE_TEXT.search(str(error)):
                raise
        if len(texts) == 1:
            return self._kind.encode(texts, parse_special)
        halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
        return Encoded.join([self.encode(half, parse_special) for half in halves])

    def _encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        ids, offsets = self._native.encode_batch_flat(
            list(texts), split_special_tokens=not parse_special
        )
        encoded = Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))
        if self._stand_ins is None:
            return encoded
        places = np.flatnonzero(encoded.ids >= self._first_stand_in)
        return encoded.replace(places, self._stand_ins, encoded.ids[places] - self._first_stand_in)
