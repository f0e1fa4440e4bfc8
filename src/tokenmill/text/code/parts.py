"""Encode the parts of samples, so that the only markers in them are those that we put there.

Some tokenizers match a marker in any text, because it is an added token that is not special. A text
that gets such an id is cut inside each spelling of a marker, and encoded again in stretches. The
cut follows the marker's first word, where pre-tokenizers split anyway. So the ids are normally
those of the same tokenizer without the marker, and every engine can give them.
"""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer import Encoded, Tokenizer
from tokenmill.tokenizer.literal_patterns import any_of
from tokenmill.tokenizer.long_texts import LONG_TEXT, encode_with_context

Ids = NDArray[np.uint32]

# Characters that hardly ever merge with the text after them. Code Llama's own code uses the first.
_LEADS = ("☺", "\n", "§")
_FIRST_WORD = re.compile(r"[^\W\d_]+(?=[\W\d_])")


class TextPart(NamedTuple):
    """A text that is encoded on its own.

    With `continues`, it does not get the dummy prefix: the leading space that SentencePiece and
    some other tokenizers add to the start of a text.
    """

    text: str
    continues: bool = False


def as_ids(ids: Sequence[int]) -> Ids:
    return np.array(ids, np.uint32)


class PartEncoder:
    """Encodes texts, with every special token and every marker in them as ordinary text."""

    def __init__(self, tokenizer: Tokenizer, marker_ids: Collection[int]) -> None:
        """Prepare to encode texts so that none of `marker_ids` occurs in their ids.

        Markers are the tokens that give a sample its structure, such as those for
        fill-in-the-middle and the EOS. The unknown token may still occur, even if it is among them.
        """
        self._tokenizer = tokenizer
        # The unknown token may double as the EOS, and any character may become it.
        guarded = sorted(set(marker_ids) - {tokenizer.unk_id})
        self._marker_ids = as_ids(guarded)
        self._lowest_marker_id = min(guarded, default=tokenizer.vocab_size)
        spellings = tokenizer.byte_table.bytes_of(self._marker_ids)
        stripped = (spelling.decode(errors="ignore").strip() for spelling in spellings)
        self._spelling_pattern = any_of(spelling for spelling in stripped if len(spelling) > 1)

        # The reference, so that these probes do not count as text in the engine's report.
        probes = tokenizer.file_kind.encode(["a", *_LEADS], parse_special=False)
        self._adds_dummy_prefix = tokenizer.byte_table.joined_bytes(probes.of(0)).startswith(b" ")
        self._lead_ids = {lead: probes.of(number) for number, lead in enumerate(_LEADS, 1)}

    def encode(self, parts: Sequence[TextPart]) -> tuple[list[Ids], list[int]]:
        """Return the ids of each part, and the indices of those that still have a marker's id.

        That takes a marker of one character, or a normalizer that turns look-alikes into a marker.
        """
        return self._without_markers(self._encode_unguarded(parts), parts)

    def encode_whole(self, texts: Sequence[str]) -> tuple[list[Ids], list[int]]:
        """Return what `encode` does, for texts that continue nothing. A `TextBatch` is reused."""
        return self._without_markers(self._encode_texts(texts), list(map(TextPart, texts)))

    def _without_markers(
        self, encoded: Encoded, parts: Sequence[TextPart]
    ) -> tuple[list[Ids], list[int]]:
        """Return each part's ids free of markers, and the indices of the parts where that failed.

        `encoded` has the ids that the tokenizer itself gives `parts`. A part that has a marker's id
        there is encoded again, cut inside each spelling of a marker.
        """
        part_ids = [encoded.ids[start:end] for start, end in pairwise(encoded.offsets.tolist())]
        with_marker = []
        for index in self._indices_with_marker(encoded):
            stretches = self._encode_unguarded(self._cut_inside_spellings(parts[index]))
            part_ids[index] = stretches.ids
            if self._indices_with_marker(stretches):
                with_marker.append(index)
        return part_ids, with_marker

    def _indices_with_marker(self, encoded: Encoded) -> list[int]:
        """Return the indices of the texts that have the id of a marker, in order."""
        # Markers are usually the last tokens, so this leaves few ids to look up.
        candidates = np.flatnonzero(encoded.ids >= self._lowest_marker_id)
        positions = candidates[np.isin(encoded.ids[candidates], self._marker_ids)]
        return sorted(set((encoded.offsets.searchsorted(positions, "right") - 1).tolist()))

    def _cut_inside_spellings(self, part: TextPart) -> list[TextPart]:
        """Cut `part` inside each occurrence of a marker's text, and return the stretches."""
        cuts = [0]
        for match in self._spelling_pattern.finditer(part.text):
            first_word = _FIRST_WORD.search(match[0])
            cuts.append(match.start() + (first_word.end() if first_word else len(match[0]) // 2))
        return [
            TextPart(part.text[start:end], continues=part.continues or start > 0)
            for start, end in pairwise([*cuts, len(part.text)])
        ]

    def _encode_unguarded(self, parts: Sequence[TextPart]) -> Encoded:
        """Return a batch with the ids of each part, which may still include those of markers.

        A part with `continues` does not get the leading space that some tokenizers add to a text.
        """
        if not self._adds_dummy_prefix:
            return self._encode_texts([part.text for part in parts])

        # A lead character takes the dummy prefix, and its ids are then dropped.
        part_ids: dict[int, Ids] = {}
        for lead, lead_ids in (*self._lead_ids.items(), ("", as_ids([]))):
            pending = [index for index in range(len(parts)) if index not in part_ids]
            pending_parts = [parts[index] for index in pending]
            texts = [lead + part.text if part.continues else part.text for part in pending_parts]
            encoded = self._encode_texts(texts)
            for number, index in enumerate(pending):
                ids = encoded.of(number)
                if not parts[index].continues:
                    part_ids[index] = ids
                elif np.array_equal(ids[: len(lead_ids)], lead_ids):
                    part_ids[index] = ids[len(lead_ids) :]
        return _as_batch([part_ids[index] for index in range(len(parts))])

    def _encode_texts(self, texts: Sequence[str]) -> Encoded:
        """Return a batch with the ids of each text, which may still include those of markers.

        Special tokens are encoded as ordinary text, and no BOS or EOS is added. A very long text is
        encoded in stretches, to save memory.
        """
        if not texts:
            return _as_batch([])
        if max(map(len, texts)) <= LONG_TEXT:
            return self._tokenizer.encode_batch(texts)
        return _as_batch([encode_with_context(self._tokenizer, False, "", t) for t in texts])


def _as_batch(arrays: Sequence[Ids]) -> Encoded:
    """Return a batch with each of `arrays` as one text."""
    return Encoded(np.concatenate([as_ids([]), *arrays]), np.cumsum([0, *map(len, arrays)]))
