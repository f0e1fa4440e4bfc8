"""Encode with a fast engine, and do in Python what it needs to give the reference's ids."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import chain, product

import numpy as np

from tokenmill.tokenizer.encoded import Encoded
from tokenmill.tokenizer.fast.fast_spec import FastSpec
from tokenmill.tokenizer.fast.native import Fastokens, Gigatoken, UnencodableText
from tokenmill.tokenizer.kinds.kind import Kind
from tokenmill.tokenizer.text_batch import DIVIDER, TextBatch
from tokenmill.tokenizer.token_bytes import SPACE

# An engine may look a whole word up before it merges, and so turn the text `<0x41>` or `<s>` into
# that token. This maps an example to the substring that finds all texts like it.
_BYTE_TOKEN_EXAMPLE = {"<0x41>": "<0x"}
_SPECIAL_TOKENS_TRIED = 4
_LEFT_CONTEXTS = ("", "a", "  ", ".\n")
_RIGHT_CONTEXTS = ("", "b", " c", "\n")

# Takes texts and `parse_special`.
EncodeFunction = Callable[[Sequence[str], bool], Encoded]


class FastEngine:
    """Encodes with the engine that a `FastSpec` names, and with the reference where it cannot.

    It works around known differences only. `ProbedEngine` and `CheckedEngine` look for others.
    """

    def __init__(self, spec: FastSpec, kind: Kind) -> None:
        """Load fastokens or gigatoken, whichever `spec` names, with the tokenizer in `spec`.

        `kind` is the same tokenizer in its own library, which encodes what the engine cannot. If
        the engine rejects `spec`, its own error is raised. The ids are not tested here.
        """
        self.spec = spec
        self._kind = kind
        self._native = Gigatoken(spec, kind) if spec.engine == "gigatoken" else Fastokens(spec)
        self._placeholder_expansions = Encoded.from_lists(spec.placeholder_expansions)

        # For each value of `parse_special`, the beginnings of texts that get no dummy prefix.
        self._starts_without_prefix: dict[bool, tuple[str, ...]] = {False: (), True: ()}
        if spec.dummy_prefix == "first":
            not_special = set(kind.added_tokens).difference(kind.special_tokens)
            self._starts_without_prefix[False] = (" ", SPACE, *not_special)
            self._starts_without_prefix[True] = (" ", SPACE, *kind.added_tokens)

        # For each value of `parse_special`, the substrings that send a text to the reference.
        self._unsafe_substrings: dict[bool, list[str]] = {False: [], True: []}

    @cached_property
    def _fallback_engine(self) -> "FastEngine":
        """The engine for `spec.fallback`, which is only loaded if some line needs it."""
        return FastEngine(self.spec.fallback or self.spec, self._kind)

    def find_unsafe_substrings(self, parse_special: bool) -> None:
        """Test whether the engine wrongly turns text such as `<0x41>` or `<s>` into that token.

        The substrings that fail are remembered. Later calls of `encode` with this `parse_special`
        give every text that contains one to the tokenizer's own library.
        """
        examples = dict(_BYTE_TOKEN_EXAMPLE)
        if not parse_special:
            for token in self._kind.special_tokens[:_SPECIAL_TOKENS_TRIED]:
                examples[token] = token
        for example, substring in examples.items():
            contexts = product(_LEFT_CONTEXTS, _RIGHT_CONTEXTS)
            texts = [left + example + right for left, right in contexts]
            encoded = self.encode(texts, parse_special)
            if not encoded.equals(self._kind.encode(texts, parse_special)):
                self._unsafe_substrings[parse_special].append(substring)

    def encode(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        """Encode `texts` with the fast engine, or with the tokenizer's own library where needed.

        The library gets the texts that the engine is known to get wrong, or cannot encode. Special
        tokens get their own ids only with `parse_special`.

        Raises:
            SwitchToFastokens: The engine is gigatoken, and the text suits fastokens better.
        """
        batch = TextBatch.of(texts)
        prepared, for_reference = self._native.prepare(batch)
        for substring in self._unsafe_substrings[parse_special]:
            for_reference |= batch.indices_containing(substring)

        blanked = prepared.with_replaced(dict.fromkeys(for_reference, ""))
        try:
            encoded = self._encode_prepared(blanked, parse_special)
        except UnencodableText:
            # Halve the batch until the text that causes it is alone.
            if len(texts) == 1:
                return self._kind.encode(texts, parse_special)
            middle = len(texts) // 2
            first_half = self.encode(texts[:middle], parse_special)
            second_half = self.encode(texts[middle:], parse_special)
            return Encoded.join([first_half, second_half])
        return reencode_at(encoded, texts, for_reference, self._kind.encode, parse_special)

    def _encode_prepared(self, texts: TextBatch, parse_special: bool) -> Encoded:
        """Encode `texts` with the native engine, and return the tokenizer's real ids.

        `texts` must have been through the native engine's `prepare`. Any leading space that the
        tokenizer adds is added here. Made-up ids in the engine's output are expanded to real ones,
        or their lines are encoded again by the fallback engine.
        """
        spec = self.spec
        if spec.dummy_prefix != "never":
            texts = texts.with_leading_spaces(self._starts_without_prefix[parse_special])
        encoded = self._native.encode(texts, parse_special)

        if spec.fallback:
            marked = encoded.indices_containing(spec.fallback_marker_id)
            return reencode_at(encoded, texts, marked, self._encode_by_lines, parse_special)
        if spec.placeholder_expansions:
            positions = np.flatnonzero(encoded.ids >= spec.first_placeholder_id)
            placeholders = encoded.ids[positions] - spec.first_placeholder_id
            return encoded.expand(positions, self._placeholder_expansions, placeholders)
        return encoded

    def _encode_by_lines(self, texts: Sequence[str], parse_special: bool) -> Encoded:
        """Encode `texts` line by line, and return the joined ids of each whole text.

        The main engine lacks some rare tokens. Only the lines that need one are encoded again, by
        the slower engine for `spec.fallback`. `texts` must already have any leading space that the
        tokenizer adds.
        """
        # `▁` in a token also stands for a space. `DIVIDER` keeps the class from being empty.
        continuations = self.spec.line_continuations.replace(SPACE, f"{SPACE} ") + DIVIDER
        line_start = re.compile(f"(?<=\n)(?![{re.escape(continuations)}])")
        lines_of_texts = list(map(line_start.split, texts))
        lines = TextBatch(chain.from_iterable(lines_of_texts))

        encoded = self._native.encode(lines, parse_special)
        marked = encoded.indices_containing(self.spec.fallback_marker_id)
        encoded = reencode_at(encoded, lines, marked, self._fallback_engine.encode, parse_special)
        first_lines = np.cumsum([0, *map(len, lines_of_texts)])
        return Encoded(encoded.ids, encoded.offsets[first_lines])


def reencode_at(
    encoded: Encoded,
    texts: Sequence[str],
    indices: Collection[int],
    encode: EncodeFunction,
    parse_special: bool,
) -> Encoded:
    """Return `encoded`, the ids of `texts`, with the texts at `indices` encoded again by `encode`.

    `encode` is called once, with those texts and `parse_special`, unless there are none. `encoded`
    itself is not changed.
    """
    if not indices:
        return encoded
    in_order = sorted(indices)
    replacements = encode([texts[index] for index in in_order], parse_special)
    return encoded.with_replaced(in_order, replacements)
