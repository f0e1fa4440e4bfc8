"""What a worker does for `count`: draw a sample of a shard's records, and encode it.

Every record is read, so the number and size of all of them are known. Each is drawn with a known
probability, and then has a *weight*: the number of records that it stands for. Without `--sample`,
all are drawn, with a weight of 1.
"""

from collections import Counter, defaultdict
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.build.encoder import Encoder, EncoderOptions, fields_read_by_options
from tokenmill.build.field_tally import FieldTally
from tokenmill.build.shard_task import ProcessShard
from tokenmill.build.shard_writer import Documents
from tokenmill.core.errors import RecordError
from tokenmill.core.permutation import derive_key, scramble
from tokenmill.runner.receipts import TaskFiles
from tokenmill.sources.accounting import RecordCounts
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.plan import Shard
from tokenmill.sources.reader import ShardReader
from tokenmill.sources.records import Record
from tokenmill.text.encoder import TextEncoder, TextOptions
from tokenmill.tokenizer import Tokenizer

# In bytes. A larger record is drawn more often, since a few of them can hold much of a corpus.
_LARGE_RECORD = 2**14

# Each drawn record's weight, by the record's `id()`.
_Weights = dict[int, float]


class SampleSums(msgspec.Struct, kw_only=True):
    """Sums over some records and over the sample that was drawn from them.

    Attributes:
        readable: The number of records that could be read.
        readable_bytes: Their size in the input.
        sampled: How many of them were drawn. All the sums below are over those, times their weight.
        records: The sum of the weights.
        record_bytes: Their size in the input.
        tokens: Their tokens.
        bytes_squared: A term of the estimate's variance, weighted by `weight * (weight - 1)`.
        bytes_times_tokens: Another such term.
        tokens_squared: Another such term.
        text_bytes: The size of the text that was encoded.
        trained_tokens: The tokens that have loss.
        lengths: The number of documents of each length in tokens.
        reasons: The number of records that the encoder rejected for each reason.
    """

    readable: int = 0
    readable_bytes: int = 0
    sampled: int = 0
    records: float = 0
    record_bytes: float = 0
    tokens: float = 0
    bytes_squared: float = 0
    bytes_times_tokens: float = 0
    tokens_squared: float = 0
    text_bytes: float = 0
    trained_tokens: float = 0
    lengths: defaultdict[int, float] = msgspec.field(default_factory=lambda: defaultdict(float))
    reasons: defaultdict[str, float] = msgspec.field(default_factory=lambda: defaultdict(float))

    def add(self, other: "SampleSums") -> None:
        """Add every sum of `other` to this one's, in place."""
        for name in self.__struct_fields__:
            ours = getattr(self, name)
            theirs = getattr(other, name)
            if isinstance(ours, dict):
                for key, count in theirs.items():
                    ours[key] += count
            else:
                setattr(self, name, ours + theirs)


class LongestInShard(msgspec.Struct):
    """A shard's longest document: its `tokens`, and the `file` and `line` of its `Record`."""

    tokens: int
    file: int
    line: int


class CountedShard(msgspec.Struct, kw_only=True):
    """The result of counting one shard.

    Attributes:
        sums: The sums over its records.
        reader_counts: The account of its records without the encoder's rejections, which are known
            only for the sample.
        fields: The sample's used and unread fields.
        counters: The encoder's counters for the sample.
        longest: The sample's longest document, or None if it has none.
    """

    sums: SampleSums
    reader_counts: RecordCounts
    fields: FieldTally
    counters: Any
    longest: LongestInShard | None


class CountShard(msgspec.Struct):
    """The `ShardWork` of `count`.

    Attributes:
        options: The options of the encoder of `pretrain` or `sft`.
        share: The probability with which a record of ordinary size is drawn.
        seed: The seed of the sample.
    """

    options: EncoderOptions[Any]
    share: float
    seed: int

    @property
    def parse_special(self) -> bool:
        return self.options.parse_special

    def extra_dependencies(self, shard: Shard, files: list[InputFile]) -> tuple[int, int]:
        """Return the shard's place in the input, on which its sample depends."""
        return shard[0].file, shard[0].start

    def start(self, tokenizer: Tokenizer) -> ProcessShard[CountedShard]:
        """Make the encoder, and return the function that counts one shard with it."""
        encoder: Encoder[Any]
        if isinstance(self.options, TextOptions):
            encoder = TextEncoder(tokenizer, self.options, with_ids=False)
        else:
            encoder = self.options.encoder(tokenizer)
        return partial(self._count, tokenizer, encoder)

    def _count(
        self, tokenizer: Tokenizer, encoder: Encoder[Any], reader: ShardReader, files: TaskFiles
    ) -> CountedShard:
        """Read all of `reader`'s records, encode a random sample, and return the weighted sums.

        With a `share` of 1, every record is encoded. Records that the encoder cannot use are passed
        to `reader.reject`. `files` is not used.
        """
        first_part = reader.shard[0]
        sample_key = derive_key("count", self.seed, first_part.file, first_part.start)
        sums = SampleSums()
        counters = self.options.new_counters()
        fields = FieldTally(first_part.file)
        rejected_by_encoder = Counter[str]()
        longest = None

        def reject(record: Record, error: RecordError) -> None:
            sums.reasons[error.reason] += weights[id(record)]
            rejected_by_encoder[error.reason] += 1
            reader.reject(record, error)

        for records in reader.batches():
            drawn, weights = self._draw(records, sums, sample_key)
            tokens = dict.fromkeys(weights, 0)
            for documents in encoder(drawn, reject, counters, fields):
                _add_documents(sums, tokens, documents, weights, tokenizer, encoder)
                longest = _longer_of(longest, documents)
            _add_records(sums, drawn, weights, tokens)
        fields.count_as_used(fields_read_by_options(reader, group_by=None))
        reader_reasons = Counter(reader.counts.reasons) - rejected_by_encoder
        return CountedShard(
            sums=sums,
            reader_counts=RecordCounts.of(reader.counts.read, reader_reasons),
            fields=fields,
            counters=counters,
            longest=longest,
        )

    def _draw(
        self, records: list[Record], sums: SampleSums, sample_key: int
    ) -> tuple[list[Record], _Weights]:
        """Draw a random sample of a batch, and return those records with their weights.

        A weight is 1 over the probability of being drawn, and is keyed by the record's `id()`.
        Large records are drawn more often. The whole batch is added to `sums.readable` and
        `sums.readable_bytes`. A draw depends on the seed `sample_key` and on that running count, so
        pass each batch once, in order.
        """
        places = np.arange(sums.readable, sums.readable + len(records), dtype=np.uint64)
        sizes = _sizes(records)
        sums.readable += len(records)
        sums.readable_bytes += int(sizes.sum())

        probabilities = np.minimum(self.share * np.maximum(sizes / _LARGE_RECORD, 1), 1)
        uniform_draws = (scramble(places, sample_key) >> np.uint64(11)) / 2**53
        chosen = np.flatnonzero(uniform_draws < probabilities)
        drawn = [records[index] for index in chosen.tolist()]
        weights = (1 / probabilities[chosen]).tolist()
        return drawn, dict(zip(map(id, drawn), weights, strict=True))


def _sizes(records: list[Record]) -> NDArray[np.float64]:
    """Return each record's size in the input, plus one so that none is zero."""
    return np.array([record.size + 1 for record in records], np.float64)


def _longer_of(longest: LongestInShard | None, documents: Documents) -> LongestInShard | None:
    """Return the length and place of the longest document so far, after the batch `documents`.

    `longest` is the previous result, or None at first. It is kept if there is a tie.
    """
    lengths = np.diff(documents.offsets)
    if lengths.max(initial=0) <= (longest.tokens if longest else 0):
        return longest
    record = documents.records[lengths.argmax()]
    return LongestInShard(int(lengths.max()), record.file, record.line)


def _add_documents(
    sums: SampleSums,
    tokens_by_record: dict[int, int],
    documents: Documents,
    weights: _Weights,
    tokenizer: Tokenizer,
    encoder: Encoder[Any],
) -> None:
    """Add sampled `documents` to the totals in `sums`, each scaled by its sampling weight.

    `documents` are a batch that `encoder` gave for the drawn records, and their lengths are also
    added to `tokens_by_record`. That and `weights` are keyed by each drawn record's `id()`.
    """
    record_ids = [id(record) for record in documents.records]
    lengths = np.diff(documents.offsets).tolist()
    for record_id, length in zip(record_ids, lengths, strict=True):
        sums.lengths[length] += weights[record_id]
        tokens_by_record[record_id] += length
    document_weights = np.array([weights[record_id] for record_id in record_ids])
    sums.trained_tokens += float(document_weights @ documents.trained_tokens())
    sums.text_bytes += float(document_weights @ _text_bytes(documents, tokenizer, encoder))


def _add_records(
    sums: SampleSums, drawn: list[Record], weights: _Weights, tokens_by_record: dict[int, int]
) -> None:
    """Add the weighted sizes and tokens of the `drawn` records to `sums`, with the variance terms.

    `weights` and `tokens_by_record` must each have one entry for every record, in the order of
    `drawn`. Their keys are not used.
    """
    weight = np.array(list(weights.values()), np.float64)
    tokens = np.array(list(tokens_by_record.values()), np.float64)
    sizes = _sizes(drawn)
    variance_weight = weight * (weight - 1)
    sums.sampled += len(drawn)
    sums.records += float(weight.sum())
    sums.record_bytes += float(weight @ sizes)
    sums.tokens += float(weight @ tokens)
    sums.bytes_squared += float(variance_weight @ (sizes * sizes))
    sums.bytes_times_tokens += float(variance_weight @ (sizes * tokens))
    sums.tokens_squared += float(variance_weight @ (tokens * tokens))


def _text_bytes(documents: Documents, tokenizer: Tokenizer, encoder: Encoder[Any]) -> list[int]:
    """Return each document's size in UTF-8: that of its text, or for a chat, of its rendering."""
    if isinstance(encoder, TextEncoder):
        texts = (text for record in documents.records for text in encoder.texts(record))
        return [len(text) if text.isascii() else len(text.encode()) for text in texts]
    byte_offsets = tokenizer.byte_table.byte_offsets(documents.ids)[documents.offsets]
    sizes: list[int] = np.diff(byte_offsets).tolist()
    return sizes
