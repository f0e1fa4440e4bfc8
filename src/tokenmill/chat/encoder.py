"""The work that `sft` does on each batch of records."""

from typing import ClassVar

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.chat.masks import Masked, Masker, Sample
from tokenmill.chat.notes import NOTHING_TO_TRAIN, TOO_LONG, ChatNotes
from tokenmill.chat.samples import SampleMaker, SampleOptions
from tokenmill.chat.shapes import Chat, Completion, ShapeReader
from tokenmill.core.errors import RecordError
from tokenmill.dataset.encoding import Reject
from tokenmill.dataset.holdout import group_hash
from tokenmill.dataset.writer import Documents
from tokenmill.sources.records import Record, content_hash
from tokenmill.tokenizer import Tokenizer

_canonical_json = msgspec.json.Encoder(order="deterministic", enc_hook=str).encode


class _Source(msgspec.Struct, gc=False):
    record: Record
    content: bytes
    group: bytes


class ChatOptions(SampleOptions, frozen=True):
    """The parameters of `sft` that decide a record's ids and mask."""

    masked: ClassVar[bool] = True

    rename: dict[str, str] = msgspec.field(default_factory=dict)
    group_by: str | None = None
    overlong: str = "reject"
    seq_len: int = 2048

    def new_notes(self) -> ChatNotes:
        return ChatNotes()

    def encoder(self, tokenizer: Tokenizer) -> "ChatEncoder":
        return ChatEncoder(tokenizer, self)


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, options: ChatOptions) -> None:
        self._shapes = ShapeReader(options.rename)
        self._maker = SampleMaker(tokenizer, options)
        self.eos_id = self._maker.eos_id
        self._masker = Masker(tokenizer, self.eos_id)
        self._unk_id = tokenizer.unk_id
        self._group_by, self._seq_len = options.group_by, options.seq_len
        self._truncate = options.overlong == "truncate"

    def __call__(self, records: list[Record], reject: Reject, notes: ChatNotes) -> Documents:
        sources: list[_Source] = []
        samples: list[Sample] = []
        for record in records:
            try:
                example = self._shapes.read(record)
                source = self._source(record, example)
                made = self._maker.samples(example)
            except RecordError as error:
                reject(record, error)
                continue
            samples += made
            sources += [source] * len(made)
        masked = self._masker.mask(samples)
        lengths = self._fit(masked, sources, reject, notes)
        kept = np.flatnonzero(lengths).tolist()
        ids, offsets, mask, _ = masked
        whole = np.diff(offsets)
        if not np.array_equal(lengths, whole):
            runs = np.column_stack([lengths, whole - lengths]).ravel()
            chosen = np.tile([True, False], len(whole)).repeat(runs)
            ids, mask, offsets = ids[chosen], mask[chosen], np.append(0, lengths[kept].cumsum())
            notes.truncated_samples += int(np.count_nonzero((lengths < whole)[kept]))
            sources = [sources[index] for index in kept]
        for index in kept:
            notes.chats += not samples[index].bare
            notes.samples_spelling_control_tokens += samples[index].escaped
            if noted := samples[index].notes:
                notes.add(noted)
        if self._unk_id not in (None, self.eos_id):
            notes.unknown_tokens += int(np.count_nonzero(ids == self._unk_id))
        return Documents(
            ids,
            offsets,
            [source.record for source in sources],
            [source.content for source in sources],
            [source.group for source in sources],
            mask,
        )

    def _source(self, record: Record, example: Chat | Completion) -> _Source:
        """The hashes depend on neither tokenizer nor template, and so the split does not."""
        said: object = example
        tied = None
        if isinstance(example, Completion):
            said, tied = (example.prompt, example.completion), example.group
        try:
            content = xxhash.xxh3_128_digest(_canonical_json(said))
        except UnicodeEncodeError:
            raise RecordError("broken Unicode", "it spells half of a surrogate pair") from None
        except TypeError as error:
            raise RecordError("malformed message", str(error)) from None
        if self._group_by is not None:
            return _Source(record, content, group_hash(record, content, self._group_by))
        return _Source(record, content, content if tied is None else content_hash(tied))

    def _fit(
        self, masked: Masked, sources: list[_Source], reject: Reject, notes: ChatNotes
    ) -> NDArray[np.int64]:
        """How many of each sample's tokens to keep. A record that keeps none is rejected."""
        whole, starts = np.diff(masked.offsets), masked.offsets[:-1]
        notes.tokens_in_longest_sample = int(whole.max(initial=notes.tokens_in_longest_sample))
        lengths: NDArray[np.int64] = np.minimum(whole, self._seq_len)
        trained = np.flatnonzero(masked.mask)
        # Nothing predicts a document's first token, so that one does not count.
        idle = trained.searchsorted(starts + lengths) <= trained.searchsorted(starts + 1)
        errors = dict(masked.errors)
        if not self._truncate:
            for index in np.flatnonzero(whole > lengths).tolist():
                detail = f"{whole[index]:,} tokens, in rows of {self._seq_len:,}"
                errors.setdefault(index, RecordError(TOO_LONG, detail))
        if not errors and not idle.any():
            return lengths
        failed = {id(sources[index]): error for index, error in sorted(errors.items())}
        useful = {id(sources[index]) for index in np.flatnonzero(~idle).tolist()}
        for source in {id(source): source for source in sources}.values():
            if id(source) not in useful:
                detail = f"no trained token among the first {self._seq_len:,}"
                failed.setdefault(id(source), RecordError(NOTHING_TO_TRAIN, detail))
            if id(source) in failed:
                reject(source.record, failed[id(source)])
        rejected = np.array([id(source) in failed for source in sources])
        notes.turns_past_the_row += int(np.count_nonzero(idle & ~rejected))
        return np.where(idle | rejected, 0, lengths)
