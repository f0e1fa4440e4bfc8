"""The encoder of `pretrain`, which turns each record's text into one document.

A document is the tokenizer's BOS (if it adds one), the text's ids, and the EOS. A plain text of
over 4 MiB arrives as several records, its *sections*. Only the first of those gets the BOS, and
only the last the EOS. Under `--parse-special`, a text that already starts with the BOS or ends
with the EOS gets no second one.
"""

from collections import Counter
from itertools import zip_longest
from typing import ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from tokenmill.build.encoder import Encoder, Reject
from tokenmill.build.field_tally import FieldTally
from tokenmill.build.groups import group_hash
from tokenmill.build.shard_writer import Documents
from tokenmill.core.arrays import with_gaps
from tokenmill.core.counters import Counters
from tokenmill.core.errors import RecordError
from tokenmill.core.options import OptionGroup
from tokenmill.listings.forms import LISTING_STARTS, without_addresses
from tokenmill.sources.records import BulkRecords, Record, content_hash
from tokenmill.text.code.markers import markers_matched_in_text
from tokenmill.text.fields import TextExtractor
from tokenmill.text.spelt_tokens import SpeltTokenFinder
from tokenmill.tokenizer import Encoded, Tokenizer
from tokenmill.tokenizer.long_texts import LONG_TEXT, encode_with_context
from tokenmill.tokenizer.text_batch import TextBatch

# In a summary's counters, this and a token name the number of documents that spell that token.
SPELLING_PREFIX = "documents_spelling:"
_MOST_SPELT_TOKENS_SHOWN = 5


class TextCounters(Counters):
    """What `pretrain` counts for its warnings.

    Attributes:
        documents_spelling_eos: Documents whose text spells the EOS, which stayed plain text.
        documents_spelling_special_tokens: Those that spell any special token, or the EOS.
        documents_by_spelt_token: How many of them spell each token.
        documents_with_a_code_marker: Those whose text produced a FIM or repository marker.
        unknown_tokens: Occurrences of the tokenizer's unknown token.
    """

    ALWAYS_SHOWN: ClassVar[tuple[str, ...]] = ("documents_spelling_eos", "unknown_tokens")

    documents_spelling_eos: int = 0
    documents_spelling_special_tokens: int = 0
    documents_by_spelt_token: dict[str, int] = msgspec.field(default_factory=dict)
    documents_with_a_code_marker: int = 0
    unknown_tokens: int = 0

    def count_spellings(
        self,
        texts: TextBatch,
        finder: SpeltTokenFinder,
        eos: str,
        markers: frozenset[str] = frozenset(),
    ) -> None:
        """Add to these counters the `texts` that contain the text of one of `finder`'s tokens.

        `eos` is the EOS's text, and has a counter of its own. `markers` are the tokens that the
        tokenizer recognises even in plain text, such as those for fill-in-the-middle. They count
        only towards `documents_with_a_code_marker`.
        """
        by_token = self.documents_by_spelt_token
        for found in finder.find(texts).values():
            tokens = found - markers
            self.documents_with_a_code_marker += len(tokens) < len(found)
            self.documents_spelling_special_tokens += bool(tokens)
            self.documents_spelling_eos += eos in tokens
            for token in sorted(tokens):  # a set's order would make the stored receipts vary
                by_token[token] = by_token.get(token, 0) + 1

    def add(self, other: Self) -> None:
        """Add the counts of `other` to these, in place."""
        super().add(msgspec.structs.replace(other, documents_by_spelt_token={}))
        by_token = self.documents_by_spelt_token
        for token, count in other.documents_by_spelt_token.items():
            by_token[token] = by_token.get(token, 0) + count

    def shown(self) -> dict[str, int]:
        """Return the counters as a flat mapping from name to count, for a summary.

        A counter that is 0 is left out, unless it is in `ALWAYS_SHOWN`. The five special tokens
        that the most documents contain each get an entry, named `documents_spelling:TOKEN`, in
        place of `documents_by_spelt_token`.
        """
        shown = super().shown()
        shown.pop("documents_by_spelt_token", None)
        by_token = Counter(dict(sorted(self.documents_by_spelt_token.items())))
        for token, count in by_token.most_common(_MOST_SPELT_TOKENS_SHOWN):
            shown[SPELLING_PREFIX + token] = count
        return shown


class TextOptions(OptionGroup, frozen=True, kw_only=True):
    """The options of `pretrain` that decide a record's ids and hashes.

    Attributes:
        field: The dotted path of the text, or several to join. None means `text` or `content`.
        group_by: A field or dotted path. Records that agree on it stay in one split.
        eos: The text of the token that ends a document.
        parse_special: Whether text that spells a special token becomes that token.
        text: A Jinja template that builds the text from a record's fields.
    """

    masked: ClassVar[bool] = False
    paired: ClassVar[bool] = False

    field: str | list[str] | None
    group_by: str | None
    eos: str
    parse_special: bool
    text: str | None = None

    @property
    def side_tables(self) -> tuple[str, ...]:
        return ()

    def new_counters(self) -> TextCounters:
        return TextCounters()

    def encoder(self, tokenizer: Tokenizer) -> Encoder[TextCounters]:
        return TextEncoder(tokenizer, self)


class TextEncoder:
    """Turns records into documents. It follows the `Encoder` protocol of `tokenmill.build`."""

    def __init__(
        self, tokenizer: Tokenizer, options: TextOptions, *, with_ids: bool = True
    ) -> None:
        """Prepare to encode each record's text as one document, with its BOS and EOS.

        With `with_ids=False`, the documents have their offsets but no ids, which suffices for
        counting. Unknown tokens are then not counted.
        """
        self._tokenizer = tokenizer
        self._options = options
        self._with_ids = with_ids
        self._extractor = TextExtractor(options.field, options.text)
        self.bulk_field = None if options.group_by else self._extractor.single_field
        self._markers = markers_matched_in_text(tokenizer)
        self._spelt_tokens = SpeltTokenFinder(
            [*tokenizer.special_tokens, *self._markers, options.eos]
        )
        self.eos_id = tokenizer.token_to_id(options.eos)

    def texts(self, record: Record) -> list[str]:
        """Return the record's text as a list of one. Raises `RecordError` if it has none."""
        return [self._extractor.text(record)]

    def __call__(
        self, records: list[Record], reject: Reject, counters: TextCounters, fields: FieldTally
    ) -> list[Documents]:
        """Return a list of one batch, which has a document for each usable record and may be empty.

        `records` are ordinary records, or a single `BulkRecords`. Calls `reject(record, error)` for
        each unusable one. Adds to `counters`, and enters the kept records' used and unread fields
        in `fields`.
        """
        if records and isinstance(records[0], BulkRecords):
            return [self._encode_bulk(records[0], reject, counters, fields)]

        kept = []
        texts = []
        contents = []
        groups = []
        # Looked up once, because the loop runs for every record.
        text_of = self._extractor.text
        group_by = self._options.group_by
        for record in records:
            try:
                text = text_of(record)
                content = content_hash(without_addresses(text))
                group = group_hash(record, content, group_by)
            except RecordError as error:
                reject(record, error)
                continue
            kept.append(record)
            texts.append(text)
            contents.append(content)
            groups.append(group)

        contexts = [record.context for record in kept]
        gets_eos = np.array([not record.unfinished for record in kept], np.bool_)
        encoded, empty_indices = self._encode_texts(TextBatch(texts), contexts, gets_eos, counters)
        for index in reversed(empty_indices):
            reject(kept[index], no_tokens_error())
            del kept[index], contents[index], groups[index]
        self._extractor.tally(kept, fields)
        return [Documents(encoded.ids, encoded.offsets, kept, contents, groups)]

    def _encode_bulk(
        self, bulk: BulkRecords, reject: Reject, counters: TextCounters, fields: FieldTally
    ) -> Documents:
        """Encode each of `bulk.texts` as one document, with its BOS and EOS, and return the batch.

        `bulk` stands for records on consecutive lines of one file. A text that gives no token is
        passed to `reject`, as a record with only its file and line. `counters` and `fields` are
        updated.
        """
        texts = TextBatch.from_utf8(bulk.texts)
        contents = list(map(xxh3_128_digest, texts.utf8))
        for index in texts.indices_starting_with(LISTING_STARTS):
            contents[index] = content_hash(without_addresses(texts[index]))

        gets_eos = np.ones(len(texts), np.bool_)
        encoded, empty_indices = self._encode_texts(texts, [], gets_eos, counters)
        for index in reversed(empty_indices):
            reject(Record({}, bulk.line + index, file=bulk.file), no_tokens_error())
            del contents[index]
        lines = np.delete(np.arange(bulk.line, bulk.line + len(texts)), empty_indices)
        if contents:
            first_kept = Record(bulk.fields, int(lines[0]), file=bulk.file)
            self._extractor.tally_alike(first_kept, len(contents), fields)
        return Documents(encoded.ids, encoded.offsets, [bulk], contents, contents, lines=lines)

    def _encode_texts(
        self,
        texts: TextBatch,
        contexts: list[str],
        gets_eos: NDArray[np.bool_],
        counters: TextCounters,
    ) -> tuple[Encoded, list[int]]:
        """Return the encoded `texts` with their BOS and EOS, and the indices of the empty ones.

        A text is empty if it gives no token, and is then missing from the first value. Only a text
        that starts a document gets the BOS. With `--parse-special`, a text that has its own BOS or
        EOS gets no second one.

        Args:
            texts: The texts to encode.
            contexts: For each text, the end of the section before it, or "" if it starts a
                document. An empty list means that all do.
            gets_eos: For each text, whether it ends a document.
            counters: The counters to add to.
        """
        tokenizer = self._tokenizer
        parse_special = self._options.parse_special
        gets_bos = np.ones(len(texts), np.bool_)
        if any(contexts) or texts.has_text_longer_than(LONG_TEXT):
            encoded = self._encode_one_by_one(texts, contexts)
            gets_bos[: len(contexts)] = [not context for context in contexts]
        else:
            encoded = tokenizer.encode_batch(texts, parse_special=parse_special)

        if parse_special:
            has_bos, has_eos = self._find_own_bos_and_eos(encoded)
            gets_bos = gets_bos & ~has_bos
            gets_eos = gets_eos & ~has_eos
        else:
            counters.count_spellings(texts, self._spelt_tokens, self._options.eos, self._markers)
        # Some tokenizers use the EOS as their unknown token, and an EOS is no lost character.
        if self._with_ids and tokenizer.unk_id not in (None, self.eos_id):
            counters.unknown_tokens += int(np.count_nonzero(encoded.ids == tokenizer.unk_id))
        empty_indices = np.flatnonzero(encoded.lengths == 0).tolist()
        return self._add_bos_and_eos(encoded, gets_bos, gets_eos), empty_indices

    def _find_own_bos_and_eos(
        self, encoded: Encoded
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return two masks: the texts whose ids start with the BOS, and those ending in the EOS.

        If the tokenizer adds no BOS, the first mask is all True. A text's only token counts as its
        EOS if the BOS and the EOS are the same token.
        """
        prefix_ids = self._tokenizer.prefix_ids
        starts = encoded.offsets[:-1]
        ends = encoded.offsets[1:]
        has_eos = encoded.lengths > 0
        has_eos[has_eos] = encoded.ids[ends[has_eos] - 1] == self.eos_id
        # Where one token is both, a text of only that token has its EOS, and still needs a BOS.
        has_bos = encoded.lengths - has_eos >= len(prefix_ids)
        for offset, token_id in enumerate(prefix_ids):
            has_bos[has_bos] = encoded.ids[starts[has_bos] + offset] == token_id
        return has_bos, has_eos

    def _encode_one_by_one(self, texts: TextBatch, contexts: list[str]) -> Encoded:
        """Encode each text as it would be after its context, without a BOS or an EOS.

        A context is the text just before it, whose own ids are not returned. `contexts` may be
        shorter than `texts`, and the missing ones count as "". `texts` must not be empty.
        """
        parse_special = self._options.parse_special
        parts = [
            encode_with_context(self._tokenizer, parse_special, context, text)
            for context, text in zip_longest(contexts, texts, fillvalue="")
        ]
        return Encoded(np.concatenate(parts), np.cumsum([0, *map(len, parts)]))

    def _add_bos_and_eos(
        self, encoded: Encoded, gets_bos: NDArray[np.bool_], gets_eos: NDArray[np.bool_]
    ) -> Encoded:
        """Return the texts that have any token, with a BOS and an EOS where the two masks say so.

        The masks have an entry for every text of `encoded`, including the empty ones. An encoder
        that was made with `with_ids=False` returns the offsets, and no ids.
        """
        prefix_ids = self._tokenizer.prefix_ids
        lengths = encoded.lengths
        has_tokens = lengths > 0
        gets_bos = gets_bos[has_tokens]
        gets_eos = gets_eos[has_tokens]
        full_lengths = lengths[has_tokens] + gets_bos * len(prefix_ids) + gets_eos
        offsets = np.append(0, full_lengths.cumsum())
        if not self._with_ids:
            return Encoded(encoded.ids[:0], offsets)

        # A row for each text that gets a BOS, and a column for each of `prefix_ids`.
        bos_positions = offsets[:-1][gets_bos, None] + np.arange(len(prefix_ids))
        eos_positions = offsets[1:][gets_eos] - 1
        gaps = np.sort(np.append(bos_positions, eos_positions), kind="stable")
        ids = with_gaps(encoded.ids, gaps)
        ids[bos_positions] = prefix_ids
        ids[eos_positions] = np.array(self.eos_id)
        return Encoded(ids, offsets)


def no_tokens_error() -> RecordError:
    """Return the error for a text that encodes to nothing, as white space does under WordPiece."""
    return RecordError("no tokens", "the tokenizer drops all of it")
