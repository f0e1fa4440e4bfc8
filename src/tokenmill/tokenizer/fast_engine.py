"""fastokens, through its private native class: the public one gives no flat arrays."""

import re
from collections.abc import Sequence

import numpy as np

from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.kinds.kind import FastSpec, Kind
from tokenmill.tokenizer.spelling import SPACE

# A byte that the vocabulary lacks, and a text that is too much for a pattern.
_ERRORS_OF_ONE_TEXT = re.compile("has no token in vocabulary|PCRE2.*limit")
# Samples of what the engine may misread, each with what marks a text that has it. PCRE2 takes
# U+180E for white space, and a word that spells a token is looked up before any merge.
_DISPUTED = {"\u180e": "\u180e", "<0x41>": "<0x"}
_SPECIALS_TRIED = 4


class FastEngine:
    """Encodes by `spec`, and hands to the reference the texts that the engine refuses."""

    def __init__(self, spec: FastSpec, kind: Kind) -> None:
        from fastokens._native import Tokenizer

        self._native = Tokenizer.from_json_str(spec.json.decode())
        self._first_stand_in, self._stand_ins = spec.first_stand_in, spec.stand_ins
        self._kind = kind
        # By mode, the starts of the texts that get no prefix.
        self._unprefixed: dict[bool, tuple[str, ...]] = {}
        if spec.prefix_first:
            plain = set(kind.added_tokens).difference(kind.special_tokens)
            self._unprefixed = {False: (" ", SPACE, *plain), True: (" ", SPACE, *kind.added_tokens)}
        self._misread: dict[bool, list[str]] = {False: [], True: []}

    def avoid_misreadings(self, parse_special: bool) -> None:
        """Try what this engine is known to misread. Texts with what it does go to the reference."""
        specials = {
            token: token
            for token in self._kind.special_tokens[:_SPECIALS_TRIED]
            if not parse_special
        }
        for sample, mark in (_DISPUTED | specials).items():
            texts = [a + sample + b for a in ("", "a", "  ", ".\n") for b in ("", "b", " c", "\n")]
            if not self.encode(texts, parse_special).equals(
                self._kind.encode(texts, parse_special)
            ):
                self._misread[parse_special].append(mark)

    def encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        try:
            if not any(mark in text for mark in self._misread[parse_special] for text in texts):
                return self._encode(texts, parse_special)
        except ValueError as error:
            if not _ERRORS_OF_ONE_TEXT.search(str(error)):
                raise
        if len(texts) == 1:
            return self._kind.encode(texts, parse_special)
        halves = texts[: len(texts) // 2], texts[len(texts) // 2 :]
        return Encoded.join([self.encode(half, parse_special) for half in halves])

    def _encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        if starts := self._unprefixed.get(parse_special):
            texts = [text if not text or text.startswith(starts) else f" {text}" for text in texts]
        ids, offsets = self._native.encode_batch_flat(
            list(texts), split_special_tokens=not parse_special
        )
        encoded = Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))
        if self._stand_ins is None:
            return encoded
        places = np.flatnonzero(encoded.ids >= self._first_stand_in)
        return encoded.replace(places, self._stand_ins, encoded.ids[places] - self._first_stand_in)
