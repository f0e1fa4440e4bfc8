"""Call fastokens and gigatoken through one interface: `prepare` a batch, then `encode` it."""

import re
import tempfile
import unicodedata
from functools import cached_property
from typing import Any

import numpy as np

from tokenmill.core.arrays import delete_at, sparse_nonzero
from tokenmill.core.memory import resident_bytes, return_freed_memory
from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.fast.character_set import CharacterSet
from tokenmill.tokenizer.fast.fast_spec import FastSpec
from tokenmill.tokenizer.fast.punctuation_swap import swap_punctuation
from tokenmill.tokenizer.fast.word_cache import word_cache_allowance
from tokenmill.tokenizer.kinds.kind import Kind
from tokenmill.tokenizer.literal_patterns import any_of
from tokenmill.tokenizer.text_batch import DIVIDER, TextBatch

# The errors of fastokens that one text causes: it has a byte that the vocabulary lacks, or it
# exceeds a limit of the regex library.
_SINGLE_TEXT_ERRORS = re.compile("has no token in vocabulary|PCRE2.*limit")

_BYTES_BETWEEN_CHECKS = 4 * 2**20
# The process is first measured when the probes are over, but the word cache is still nearly empty.
_BYTES_BEFORE_BASELINE = 2**18
# With more than this, the text is mostly in a script such as Chinese, at three bytes a character.
_MOST_NON_ASCII_CHARACTERS_PER_BYTE = 1 / 6


class UnencodableText(Exception):
    """The engine cannot encode one of the texts in a batch, and does not say which."""


class SwitchToFastokens(Exception):
    """gigatoken has found that fastokens is faster on this kind of text."""


class Fastokens:
    """The fastokens engine. Its private class is used, as the public one gives no flat arrays."""

    def __init__(self, spec: FastSpec) -> None:
        from fastokens._native import Tokenizer

        self._native = Tokenizer.from_json_str(spec.content.decode())

    def prepare(self, texts: TextBatch) -> tuple[TextBatch, set[int]]:
        """Return the texts unchanged, and no indices of texts that need the reference."""
        return texts, set()

    def encode(self, texts: TextBatch, parse_special: bool) -> Encoded:
        """Encode `texts` with fastokens. Special tokens get their ids only with `parse_special`.

        This engine does not need `prepare` to be called first.

        Raises:
            UnencodableText: fastokens cannot encode one of the texts, and does not say which.
        """
        try:
            ids, offsets = self._native.encode_batch_flat(
                texts.strings, split_special_tokens=not parse_special
            )
        except ValueError as error:
            if _SINGLE_TEXT_ERRORS.search(str(error)):
                raise UnencodableText from None
            raise
        return Encoded(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8"))


class Gigatoken:
    """The gigatoken engine.

    Its own batch calls are slow to start, so a batch is encoded as one text, with the added token
    `DIVIDER` between its texts.
    """

    def __init__(self, spec: FastSpec, kind: Kind) -> None:
        self._spec = spec
        self._kind = kind
        self._nfc_sensitive = CharacterSet(lambda new: filter(_may_change_in_nfc, new.characters))
        self._load()

    @cached_property
    def _added_token_pattern(self) -> re.Pattern[str]:
        return any_of(self._kind.added_tokens)

    def _load(self) -> None:
        """Load the engine anew, with an empty word cache, and reset the counts of encoded text."""
        import gigatoken

        # Free any earlier engine first, so that two are never in memory at once.
        self._native: Any = None
        return_freed_memory()

        spec = self._spec
        if spec.tiktoken_scheme:
            with tempfile.NamedTemporaryFile(suffix=".tiktoken") as file:
                file.write(spec.content)
                file.flush()
                self._native = gigatoken.Tokenizer.from_tiktoken(
                    file.name, spec.tiktoken_scheme, spec.added_token_ids
                )
        else:
            self._native = gigatoken.Tokenizer.from_json(spec.content)

        self._encoded_bytes = 0
        self._prepared_bytes = 0
        self._non_ascii_characters = 0
        self._encoded_bytes_at_last_check = 0
        self._memory_limit = 0

    def prepare(self, texts: TextBatch) -> tuple[TextBatch, set[int]]:
        """Get a batch ready for `encode`, by normalizing it to NFC if the tokenizer does that.

        Returns:
            The normalized batch, and the indices of the texts that gigatoken would get wrong. The
            caller must replace those by empty strings before calling `encode`, and encode them with
            the tokenizer's own library. `texts` itself is not changed.
        """
        # This batch has been scanned already, whereas the one that `encode` gets may be a copy.
        self._prepared_bytes += texts.size
        self._non_ascii_characters += len(texts.non_ascii_code_points)
        for_reference = texts.indices_containing(DIVIDER)
        if not self._spec.needs_nfc:
            return texts, for_reference

        normalized_texts = {}
        for index in self._nfc_sensitive.found_in(texts):
            original = texts[index]
            normalized = _to_nfc(original)
            if normalized == original:
                continue
            normalized_texts[index] = normalized
            # The reference matches added tokens before it normalizes, so the order would matter.
            pattern = self._added_token_pattern
            if pattern.search(original) or pattern.search(normalized):
                for_reference.add(index)
        return texts.with_replaced(normalized_texts), for_reference

    def encode(self, texts: TextBatch, parse_special: bool) -> Encoded:
        """Encode a batch that has been through `prepare`, with gigatoken.

        No text may contain `DIVIDER`, the control character that joins the texts. `parse_special`
        is ignored, because the engine was built for one of its values. The engine may be reloaded
        first, to free its word cache.

        Raises:
            SwitchToFastokens: The text so far is of a kind that fastokens encodes faster.
        """
        self._limit_word_cache(texts)
        joined = swap_punctuation(texts.joined) if self._spec.swaps_punctuation else texts.joined
        ids = self._native.encode(joined)
        if len(texts) == 1:
            return Encoded(ids, np.array([0, len(ids)], np.int64))

        dividers = sparse_nonzero(ids == self._spec.divider_id)
        # Removing the dividers moves each text's end back by the number of them before it.
        ends = np.append(dividers, len(ids)) - np.arange(len(dividers) + 1)
        return Encoded(delete_at(ids, dividers), np.append(0, ends[: len(texts)]))

    def _limit_word_cache(self, texts: TextBatch) -> None:
        """Count the size of `texts`, and every 4 MiB reload the engine if its cache is too large.

        gigatoken caches every word that it has seen, and only a new engine has an empty cache.

        Raises:
            SwitchToFastokens: The tokenizer is byte-level, and the text since the engine was loaded
                is mostly not ASCII. This too is only tested every 4 MiB.
        """
        if self._encoded_bytes >= self._encoded_bytes_at_last_check + _BYTES_BETWEEN_CHECKS:
            # In scripts without spaces, words seldom repeat, and the cache only fills up.
            most_non_ascii = _MOST_NON_ASCII_CHARACTERS_PER_BYTE * self._prepared_bytes
            if self._kind.byte_level and self._non_ascii_characters > most_non_ascii:
                raise SwitchToFastokens

            self._encoded_bytes_at_last_check = self._encoded_bytes
            if self._memory_used() > self._memory_limit:
                self._load()

        if not self._memory_limit and self._encoded_bytes + texts.size >= _BYTES_BEFORE_BASELINE:
            baseline = self._memory_used()
            self._memory_limit = baseline + word_cache_allowance(baseline)
        self._encoded_bytes += texts.size

    def _memory_used(self) -> int:
        """Return the process's resident memory in bytes.

        Where that cannot be measured, the bytes encoded since the engine loaded stand in for it.
        """
        return resident_bytes() or self._encoded_bytes


def _may_change_in_nfc(character: str) -> bool:
    """Return True if NFC can change this character, move it, or join it to the one before."""
    is_combining_hangul_jamo = "\u1160" <= character <= "\u11ff"
    is_mark = unicodedata.category(character).startswith("M")
    return is_combining_hangul_jamo or is_mark or not unicodedata.is_normalized("NFC", character)


def _to_nfc(text: str) -> str:
    """Normalize to NFC with the `tokenizers` library, whose Unicode tables are older than Python's.

    What Python takes as normalized is normalized for the library too. So only the other lines go
    through the library, which is slower.
    """
    from tokenizers.normalizers import NFC

    if unicodedata.is_normalized("NFC", text):
        return text
    normalize = NFC().normalize_str
    return "\n".join(
        line if unicodedata.is_normalized("NFC", line) else normalize(line)
        for line in text.split("\n")
    )
