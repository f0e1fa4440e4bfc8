"""Encode text in which some spellings of a control token are control tokens and others are text."""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import RecordError
from tokenmill.tokenizer.core import Tokenizer
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.files import JSON_FILE, SENTENCEPIECE_FILE
from tokenmill.tokenizer.spm_json import USER_DEFINED, parse_model

_STEM = "<|6057382941"


def marker_tokens(tokenizer: Tokenizer) -> list[str]:
    """The tokens that match as a whole, special or not, less those that are ordinary text."""
    tokens = list(tokenizer.added_tokens)
    if tokenizer.kind == "sentencepiece":
        pieces = parse_model(tokenizer.files[SENTENCEPIECE_FILE]).pieces
        tokens += [piece.piece for piece in pieces if piece.type == USER_DEFINED]
    special = set(tokenizer.special_tokens)
    return [t for t in tokens if t in special or (len(t) > 2 and re.search(r"[^\w\s▁]", t))]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class Guard:
    """`escape` hides the guarded tokens in a user's text; `encode` then spells them as text.

    The ids are those of the whole text. Encoding its parts apart would give others wherever the
    tokenizer adds a dummy prefix, or strips the space around a token.
    """

    def __init__(self, tokenizer: Tokenizer, tokens: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._stand_ins = {token: f"{_STEM}{n}|>" for n, token in enumerate(sorted(tokens))}
        self._originals = {stand_in: token for token, stand_in in self._stand_ins.items()}
        self.triggers = [*tokens, _STEM]
        self.search = any_of(self.triggers).search
        self._tokens = any_of(tokens)
        self._hidden = any_of(self._originals)
        # Any character may become the unknown token, so that one cannot be counted.
        ids = {token: tokenizer.token_to_id(token) for token in tokens}
        counted = {token: i for token, i in ids.items() if i not in (None, tokenizer.unk_id)}
        self._counted = any_of(counted)
        self._is_counted = np.zeros(tokenizer.vocab_size, bool)
        self._is_counted[list(counted.values())] = True

    def escape(self, value: Any) -> Any:
        """Return a text, or any JSON value, with stand-ins for the guarded tokens."""
        if isinstance(value, str):
            if not self.search(value):
                return value
            if _STEM in value:
                raise RecordError("reserved text", f"it contains {_STEM}")
            return self._tokens.sub(lambda found: self._stand_ins[found[0]], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def restore(self, text: str) -> str:
        return self._hidden.sub(lambda found: self._originals[found[0]], text)

    def is_forged(self, text: str, ids: NDArray[np.uint32]) -> bool:
        """Whether `ids` has more guarded tokens than `text` spells, as a normaliser can cause."""
        return int(self._is_counted[ids].sum()) > len(self._counted.findall(text))

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Slow, and meant for the few texts with something escaped."""
        if self._tokenizer.kind != "json":
            return Encoded.from_lists([self._encode_stretches(text) for text in texts])
        renamed, original_ids = self._renamed
        swap = self._stand_ins | self._originals
        swapped = [self._either.sub(lambda found: swap[found[0]], text) for text in texts]
        ids, offsets = renamed.encode_batch(swapped, parse_special=True)
        return Encoded(original_ids[ids], offsets)

    @cached_property
    def _either(self) -> re.Pattern[str]:
        return any_of([*self._stand_ins, *self._originals])

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, NDArray[np.uint32]]:
        """The tokenizer with the guarded tokens under their stand-ins' names, and its ids' map."""
        tokenizer = self._tokenizer
        parts: dict[str, Any] = msgspec.json.decode(
            tokenizer.files[JSON_FILE], type=dict[str, msgspec.Raw]
        )
        parts["added_tokens"] = [
            {**token, "content": self._stand_ins.get(token["content"], token["content"])}
            for token in msgspec.json.decode(parts["added_tokens"])
        ]
        renamed = Tokenizer({JSON_FILE: msgspec.json.encode(parts)}, tokenizer.name, "reference")
        original_ids = np.arange(tokenizer.vocab_size + len(self._stand_ins), dtype=np.uint32)
        added = tokenizer.added_tokens
        new_ids = [renamed.token_to_id(self._stand_ins.get(token, token)) for token in added]
        original_ids[np.array(new_ids, int)] = np.array([*map(tokenizer.token_to_id, added)], int)
        return renamed, original_ids

    def _encode_stretches(self, text: str) -> list[int]:
        """SentencePiece and Nano treat each stretch between special tokens as a text of its own."""
        ids: list[int] = []
        for number, part in enumerate(any_of(self._tokenizer.special_tokens).split(text)):
            ids += self._tokenizer.encode(self.restore(part), parse_special=number % 2 == 1)
        return ids
