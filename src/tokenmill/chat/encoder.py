"""The encoder of `sft`, which turns a batch of records into documents with loss masks.

1. Read each record as an example, and hash it for deduplication and the validation split.
2. Make the example's sample, or with `--per-turn` one sample for each assistant turn. A record
   with several assembly listings has a sample for each.
3. Encode and mask the samples together.
4. Reject or truncate those that do not fit a row, and count the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.build.encoder import Reject
from tokenmill.build.field_tally import FieldTally
from tokenmill.build.groups import group_hash
from tokenmill.build.shard_writer import Documents
from tokenmill.chat.counters import ChatCounters
from tokenmill.chat.examples import Chat, Example, RecordExamples
from tokenmill.chat.longest_turn import turns_that_may_be_longest
from tokenmill.chat.mask.tokens import MaskedSamples, Masker, Sample
from tokenmill.chat.matching import example_hashes, example_texts
from tokenmill.chat.read.records import ShapeReader
from tokenmill.chat.reasons import LENGTH_REASONS, NOTHING_TO_TRAIN, TOO_LONG
from tokenmill.chat.samples import SampleMaker, SampleOptions
from tokenmill.core.errors import RecordError
from tokenmill.sources.records import Record
from tokenmill.tokenizer import Tokenizer

# With --per-turn, samples are encoded once they have this much text, which bounds the memory.
_MOST_PENDING_CHARACTERS = 2**20
# A sample with more characters than this for each token of a row may well not fit.
_FEWEST_CHARACTERS_PER_TOKEN = 2


class ChatOptions(SampleOptions, frozen=True, kw_only=True):
    """All the options of `sft` that decide a record's ids, mask and hashes.

    Attributes:
        group_by: A field or dotted path. Records that agree on it stay in one split.
        overlong: "reject" or "truncate": what happens to a sample that is longer than a row.
        seq_len: The number of tokens in a row.
    """

    masked: ClassVar[bool] = True
    paired: ClassVar[bool] = False
    side_tables: ClassVar[tuple[str, ...]] = ()

    group_by: str | None = None
    overlong: str = "reject"
    seq_len: int = 2048

    def new_counters(self) -> ChatCounters:
        return ChatCounters()

    def encoder(self, tokenizer: Tokenizer) -> "SampleEncoder":
        return ChatEncoder(tokenizer, self)


class HashedRecord(msgspec.Struct, gc=False):
    """A record that has been read, and what has become of its samples so far.

    Attributes:
        record: The record.
        content_hash: Records with the same one are duplicates.
        group_hash: Records with the same one stay in one split.
        sample_count: How many samples it should give.
        kept_count: How many of them have been kept.
        error: Why one of them failed, or None.
        chat: With `--per-turn`, the chat whose turns they are. No turn after a failed one is kept.
    """

    record: Record
    content_hash: bytes
    group_hash: bytes
    sample_count: int = 1
    kept_count: int = 0
    error: RecordError | None = None
    chat: Chat | None = None


class SampleEncoder(ABC):
    """The base of the encoders of `sft` and `preference`. It fits masked samples to a row.

    It follows the `Encoder` protocol of `tokenmill.build.encoder`.
    """

    bulk_field: str | None = None

    def __init__(self, tokenizer: Tokenizer, options: ChatOptions) -> None:
        """Set up reading, rendering and masking. Raises TokenmillError for an invalid option."""
        self._options = options
        self._reader = ShapeReader(options)
        self._maker = SampleMaker(tokenizer, options)
        self.eos_id = self._maker.eos_id
        self._masker = Masker(tokenizer, self.eos_id)
        self._unk_id = tokenizer.unk_id

    @abstractmethod
    def __call__(
        self, records: list[Record], reject: Reject, counters: ChatCounters, fields: FieldTally
    ) -> Iterator[Documents]:
        """Yield the documents of `records`, in order, and call `reject` for each that gives none.

        Adds to `counters`, and enters each record's used and unread fields in `fields`. Each item
        is a batch of documents. The caller must exhaust the iterator, since the work is lazy.
        """

    @abstractmethod
    def texts(self, record: Record) -> Iterable[str]:
        """Return a record's own texts, for decontamination. Raises RecordError for a bad record."""

    def _fit_to_row(
        self, masked: MaskedSamples
    ) -> tuple[NDArray[np.int64], dict[int, RecordError]]:
        """Return how many tokens of each sample fit a row, and the errors of unusable samples.

        Each length is the sample's own or `seq_len`, whichever is less, even if the sample has an
        error. The errors are keyed by sample index. They are those of `masked`, and one for each
        other sample that is too long (unless it may be truncated), or has no trained token in the
        row other than its very first.
        """
        seq_len = self._options.seq_len
        full_lengths = np.diff(masked.offsets)
        lengths: NDArray[np.int64] = np.minimum(full_lengths, seq_len)
        errors = dict(masked.errors)
        if self._options.overlong != "truncate":
            for index in np.flatnonzero(full_lengths > lengths).tolist():
                detail = f"{full_lengths[index]:,} tokens, in rows of {seq_len:,}"
                errors.setdefault(index, RecordError(TOO_LONG, detail))

        starts = masked.offsets[:-1]
        trained_positions = np.flatnonzero(masked.mask)
        # Nothing predicts a document's first token, so that one does not count as trained.
        trained_before_second_token = trained_positions.searchsorted(starts + 1)
        trained_before_end = trained_positions.searchsorted(starts + lengths)
        for index in np.flatnonzero(trained_before_end <= trained_before_second_token).tolist():
            detail = f"no trained token among the first {seq_len:,}"
            errors.setdefault(index, RecordError(NOTHING_TO_TRAIN, detail))
        return lengths, errors

    def _cut_and_count(
        self,
        samples: list[Sample],
        masked: MaskedSamples,
        lengths: NDArray[np.int64],
        counters: ChatCounters,
    ) -> MaskedSamples:
        """Return `masked` with sample `i` cut to `lengths[i]` tokens, and removed if that is 0.

        `masked` has the ids and loss masks of `samples`, in the same order, and is not changed. The
        samples that remain are added to `counters`. The result's `errors` is empty.
        """
        ids, offsets, mask, _ = masked
        full_lengths = np.diff(offsets)
        kept = np.flatnonzero(lengths).tolist()
        if not np.array_equal(lengths, full_lengths):
            # Each sample is a stretch of tokens to keep, and then a stretch to drop.
            stretch_lengths = np.column_stack([lengths, full_lengths - lengths]).ravel()
            is_kept_token = np.tile([True, False], len(lengths)).repeat(stretch_lengths)
            ids = ids[is_kept_token]
            mask = mask[is_kept_token]
            offsets = np.append(0, lengths[kept].cumsum())
            counters.truncated_samples += int(np.count_nonzero((lengths < full_lengths)[kept]))
        for index in kept:
            sample = samples[index]
            if sample.is_completion:
                counters.completions += 1
            else:
                counters.chats += 1
            if sample.escaped:
                counters.samples_spelling_control_tokens += 1
            if sample.counters is not None:
                counters.add(sample.counters)
        # Some tokenizers use the EOS as their unknown token, and an EOS is no lost character.
        if self._unk_id not in (None, self.eos_id):
            counters.unknown_tokens += int(np.count_nonzero(ids == self._unk_id))
        return MaskedSamples(ids, offsets, mask, errors={})


class ChatEncoder(SampleEncoder):
    """The encoder of `sft`. Each sample becomes one document."""

    def __call__(
        self, records: list[Record], reject: Reject, counters: ChatCounters, fields: FieldTally
    ) -> Iterator[Documents]:
        """Yield the documents of `records`, in order, and call `reject` for each that gives none.

        Adds to `counters`, and enters each record's used and unread fields in `fields`. Some
        rejections come after the last yield, so the caller must exhaust the iterator.

        Each item is a batch of documents, and may be empty. A record may give several documents,
        one for each turn or assembly listing. `reject` is called with the record and its
        RecordError.
        """
        # Finishing one step for all the records before the next keeps its code in the CPU's caches.
        read_records = []
        for record in records:
            try:
                read_records.append(self._read(record, fields))
            except RecordError as error:
                reject(record, error)

        per_turn = self._options.per_turn
        longest_likely_to_fit = _FEWEST_CHARACTERS_PER_TOKEN * self._options.seq_len
        # The samples that are not encoded yet, and the record of each.
        pending: list[Sample] = []
        owners: list[HashedRecord] = []
        pending_characters = 0
        for examples, hashed in read_records:
            # The example of each sample to make, and the turn at which it ends, if any.
            planned: list[tuple[Example, int | None]]
            if isinstance(examples, list):
                planned = [(example, None) for example in examples]
            elif per_turn and isinstance(examples, Chat):
                planned = [(examples, turn) for turn in examples.turns]
                hashed.chat = examples
            else:
                planned = [(examples, None)]
            hashed.sample_count = len(planned)
            for example, turn in planned:
                try:
                    sample = self._maker.sample(example, turn)
                except RecordError as error:
                    hashed.error = error
                    if turn is None:
                        continue
                    break
                pending.append(sample)
                owners.append(hashed)
                if turn is None:
                    continue
                # Each turn's sample repeats all the turns before it. So once a sample may be too
                # long, find out before rendering the still longer ones after it.
                pending_characters += len(sample.text)
                may_be_too_long = len(sample.text) > longest_likely_to_fit
                if may_be_too_long or pending_characters > _MOST_PENDING_CHARACTERS:
                    yield self._encode_samples(pending, owners, counters)
                    pending = []
                    owners = []
                    pending_characters = 0
                    if hashed.error:
                        break
        if pending:
            yield self._encode_samples(pending, owners, counters)
        for _, hashed in read_records:
            if hashed.error is not None:
                self._report_failure(hashed, hashed.error, reject, counters)

    def texts(self, record: Record) -> Iterable[str]:
        """Return a record's own texts, for decontamination. Raises RecordError for a bad record."""
        examples, _ = self._reader.read(record, {})
        return example_texts(examples)

    def _read(self, record: Record, fields: FieldTally) -> tuple[RecordExamples, HashedRecord]:
        """Return a record's example or list of examples, and the record with its hashes.

        The hashes are for deduplication and the validation split. The record's used and unread
        fields are added to `fields`. Raises RecordError if it is to be rejected or left out.
        """
        examples, usage = self._reader.read(record, fields.renamed)
        content, group = example_hashes(examples)
        if self._options.group_by is not None:
            group = group_hash(record, content, self._options.group_by)
        if usage.passed_to_template:
            listed = examples if isinstance(examples, list) else [examples]
            self._maker.account_for_extra_keys(listed, usage)
        fields.add(record, usage.shape, usage.used, usage.unread)
        return examples, HashedRecord(record, content, group)

    def _encode_samples(
        self, samples: list[Sample], owners: list[HashedRecord], counters: ChatCounters
    ) -> Documents:
        """Encode and mask `samples`, and return the documents of those that are kept.

        `owners[i]` is the record of `samples[i]`, and its `kept_count` or `error` is updated. Once
        one of a chat's turns fails, its later ones are dropped too. Adds to `counters`.
        """
        masked = self._masker.mask(samples)
        lengths, errors = self._fit_to_row(masked)
        full_lengths = np.diff(masked.offsets)
        kept = []
        failed_owner = None
        for index, owner in enumerate(owners):
            if owner is failed_owner:
                lengths[index] = 0
                # Whether it was rendered at all depends on the batching, so it must not count.
                full_lengths[index] = 0
            elif index in errors:
                lengths[index] = 0
                owner.error = errors[index]
                if owner.chat is not None:
                    failed_owner = owner
            else:
                owner.kept_count += 1
                kept.append(owner)
        longest = full_lengths.max(initial=counters.tokens_in_longest_sample)
        counters.tokens_in_longest_sample = int(longest)
        fitted = self._cut_and_count(samples, masked, lengths, counters)
        return Documents(
            ids=fitted.ids,
            offsets=fitted.offsets,
            records=[owner.record for owner in kept],
            contents=[owner.content_hash for owner in kept],
            groups=[owner.group_hash for owner in kept],
            mask=fitted.mask,
        )

    def _report_failure(
        self, hashed: HashedRecord, error: RecordError, reject: Reject, counters: ChatCounters
    ) -> None:
        """Account for a record of which at least one sample failed with `error`.

        If none of its samples was kept, `reject` is called. Otherwise the lost turns or assembly
        listings are added to `counters`. If a `--per-turn` sample was too long, the chat's later
        turns are encoded too, to find the length that would hold them.
        """
        is_too_long = error.reason in LENGTH_REASONS
        if is_too_long and hashed.chat is not None:
            self._measure_longest_turn(hashed.chat, counters)
        lost_count = hashed.sample_count - hashed.kept_count
        if hashed.kept_count == 0:
            reject(hashed.record, error)
        elif hashed.chat is None:
            counters.dropped_listings += lost_count
        elif is_too_long:
            counters.turns_past_the_row += lost_count
        else:
            counters.turns_past_a_fault += lost_count

    def _measure_longest_turn(self, chat: Chat, counters: ChatCounters) -> None:
        """Update `counters.tokens_in_longest_sample` with the longest per-turn sample of `chat`.

        The turns after one that does not fit are otherwise never encoded, yet the `--seq-len` that
        is advised must hold them too. A turn that cannot be rendered is skipped.
        """
        for turn in turns_that_may_be_longest(chat):
            with suppress(RecordError):
                length = len(self._masker.mask([self._maker.sample(chat, turn)]).ids)
                counters.tokens_in_longest_sample = max(counters.tokens_in_longest_sample, length)
