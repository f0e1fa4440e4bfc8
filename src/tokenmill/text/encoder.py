"""The work that `pretrain` does on each batch of records."""

from typing import ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.core.counts import Counts
from tokenmill.core.errors import RecordError
from tokenmill.core.listings import without_addresses
from tokenmill.dataset.encoding import Reject
from tokenmill.dataset.fields import FieldTally
from tokenmill.dataset.holdout import group_hash
from tokenmill.dataset.writer import Documents
from tokenmill.sources.records import Record, content_hash
from tokenmill.text.fields import TextChoice
from tokenmill.tokenizer import Encoded, Tokenizer
from tokenmill.tokenizer.cuts import LONG_TEXT, encode_after


class TextNotes(Counts):
    """What `pretrain` warns of."""

    ALWAYS_SHOWN = ("documents_spelling_eos", "unknown_tokens")

    documents_spelling_eos: int = 0
    unknown_tokens: int = 0


class TextOptions(msgspec.Struct, frozen=True):
    """The parameters of `pretrain` that decide a record's ids."""

    masked: ClassVar[bool] = False
    paired: ClassVar[bool] = False

    field: str | list[str] | None
    group_by: str | None
    eos: str
    parse_special: bool
    text: str | None = None
    # Only for `verify`, on datasets from when a listing's addresses counted in its hash.
    hash_addresses: bool | None = None

    def new_notes(self) -> TextNotes:
        return TextNotes()

    def encoder(self, tokenizer: Tokenizer) -> "TextEncoder":
        return TextEncoder(tokenizer, self)


class TextEncoder:
    """Unless `with_ids`, its documents have only their offsets, which is enough to count them."""

    def __init__(
        self, tokenizer: Tokenizer, options: TextOptions, *, with_ids: bool = True
    ) -> None:
        self._tokenizer, self._with_ids = tokenizer, with_ids
        self._choice = TextChoice(options.field, options.text)
        self._group_by, self._parse_special = options.group_by, options.parse_special
        self._eos, self._hash_addresses = options.eos, options.hash_addresses
        self.eos_id = tokenizer.token_to_id(self._eos)

    def texts(self, record: Record) -> list[str]:
        return [self._choice.text(record)]

    def __call__(
        self, records: list[Record], reject: Reject, notes: TextNotes, fields: FieldTally
    ) -> list[Documents]:
        kept, texts, contents, groups = [], [], [], []
        text_of, group_by = self._choice.text, self._group_by
        for record in records:
            try:
                text = text_of(record)
                content = content_hash(text if self._hash_addresses else without_addresses(text))
                groups.append(group_hash(record, content, group_by))
            except RecordError as error:
                reject(record, error)
                continue
            kept.append(record)
            texts.append(text)
            contents.append(content)

        encoded, has_tokens = _frame(
            self._tokenizer,
            kept,
            texts,
            self.eos_id,
            parse_special=self._parse_special,
            with_ids=self._with_ids,
        )
        if not has_tokens.all():
            for index in np.flatnonzero(~has_tokens)[::-1]:
                reject(kept[index], RecordError("no tokens", "the tokenizer drops all of it"))
                del kept[index], contents[index], groups[index]
        if not self._parse_special:
            notes.documents_spelling_eos += sum([self._eos in text for text in texts])
        if (unk_id := self._tokenizer.unk_id) not in (None, self.eos_id):
            notes.unknown_tokens += int(np.count_nonzero(encoded.ids == unk_id))
        self._choice.tally(kept, fields)
        return [Documents(encoded.ids, encoded.offsets, kept, contents, groups)]


def _frame(
    tokenizer: Tokenizer,
    records: list[Record],
    texts: list[str],
    eos_id: int | None,
    *,
    parse_special: bool,
    with_ids: bool,
) -> tuple[Encoded, NDArray[np.bool_]]:
    """Encode each text between its BOS and EOS; a section of a huge one may have neither.

    Returns the documents of the texts that gave any token, and which texts those are.
    """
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
    if not with_ids:
        return Encoded(encoded.ids[:0], offsets), has_tokens
    ids = np.empty(offsets[-1], np.uint32)
    is_text = np.ones(len(ids), np.bool_)
    marks = [(offsets[:-1][begins] + n, token_id) for n, token_id in enumerate(prefix)]
    for positions, token_id in [*marks, (offsets[1:][ends] - 1, eos_id)]:
        ids[positions], is_text[positions] = token_id, False
    ids[is_text] = encoded.ids
    return Encoded(ids, offsets), has_tokens
