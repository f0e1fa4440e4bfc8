"""The earlier stage that `mix --after` continues from.

A later stage stores what all its earlier stages used, beside all their shards. So it is complete in
itself: those stages may be deleted, and a source that is dropped and added again still continues.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from tokenmill.build.output import DatasetOutput
from tokenmill.build.stored_documents import StoredDocuments
from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn
from tokenmill.core.scratch import scratch_array
from tokenmill.dataset.manifest import USED_FILE, StageInfo
from tokenmill.dataset.mapping import map_table
from tokenmill.dataset.order import shuffled_rows
from tokenmill.dataset.tables import CHUNK, ROW_END, SPAN, Table, read_chunks
from tokenmill.tools.derived import TakenOrigin
from tokenmill.tools.mixing.matching import first_equal_shards
from tokenmill.tools.mixing.sources import MixSource
from tokenmill.tools.mixing.usage import TokenUsage

# In bytes. A loader's state has about a hundred.
_LARGEST_STATE_FILE = 2**20


class LoaderState(Protocol):
    """What `Loader.state_dict` returns."""

    def keys(self) -> Any: ...

    def __getitem__(self, key: str, /) -> Any: ...


class _SavedState(msgspec.Struct):
    """The parts of a loader's state that say which rows it has given out."""

    dataset: str
    seed: int
    position: int


class StageIdentity(msgspec.Struct):
    """What `--after` and `--state` add to a job's identity.

    Attributes:
        after: The checksum of the earlier stage's manifest.
        state: The `seed` and `position` of the loader's state.
    """

    after: str | None = None
    state: dict[str, int] | None = None


class EarlierStage:
    """The dataset given to `--after`, and how far training on it got.

    Attributes:
        source: The dataset, whose shards keep their numbers in the next stage.
        identity: What it adds to the next stage's job.
    """

    def __init__(self, folder: str | Path, state: str | Path | LoaderState | None) -> None:
        """Open the dataset in `folder`, and read `state`: a loader's state, or a JSON file of one.

        With no state, every row counts as used once. Raises `TokenmillError` if the state is
        invalid, or is not of this dataset's training split.
        """
        self.source = MixSource.open(folder)
        self._dataset = self.source.train
        self._manifest = self._dataset.manifest
        self._state = None if state is None else _read_state(state)
        self.identity = StageIdentity(self._manifest.checksum)
        if self._state:
            self._require_own_state(self._state)
            self.identity.state = {"seed": self._state.seed, "position": self._state.position}

    def _require_own_state(self, state: _SavedState) -> None:
        """Raise `TokenmillError` unless a loader of this dataset's training split saved `state`."""
        if state.dataset == self._manifest.loader_fingerprint("train") and len(self._dataset):
            return
        name = self.source.name
        if state.dataset == self._manifest.loader_fingerprint("val"):
            raise TokenmillError(
                f"--state is of the validation split of {name}. Give the training loader's state."
            )
        raise TokenmillError(
            f"--state is of another dataset than {name}, or {name} has been rebuilt since. "
            "Give --after the dataset that the loader was reading."
        )

    def next_stage(self, scratch: Path) -> StageInfo:
        """Return the next stage's entry for its manifest. `scratch` is for temporary files."""
        number = self._manifest.stage.number if self._manifest.stage else 1
        stage = StageInfo(number=number + 1, after=self.source.name, position=None)
        if self._state:
            stage.position = self._state.position
            stage.tokens_left = self._tokens_left(self._state, scratch)
        return stage

    def _tokens_left(self, state: _SavedState, scratch: Path) -> int:
        """Return the number of tokens in the rows that the loader had never given out."""
        if state.position >= len(self._dataset):
            return 0
        given = self._spans_of_first_rows(state.seed, 0, state.position, scratch)
        return self._dataset.info.tokens - sum(int(spans["length"].sum()) for spans in given)

    def warn_of_dropped_filters(self, *, dedup: bool, exclude: bool) -> None:
        """Warn if this stage was mixed with `--dedup` or `--exclude`, and the next one is not.

        The arguments say whether the next stage has each option.
        """
        if self._manifest.job.command != "mix":
            return
        for option, is_given in (("dedup", dedup), ("exclude", exclude)):
            if self._manifest.job.options.get(option) and not is_given:
                warn(
                    f"{self.source.name} was mixed with --{option}. Pass that again, or this stage "
                    "may train on the records that it left out."
                )

    def validation_spans(self) -> Iterator[Table]:
        """Yield the spans of its validation documents, in chunks."""
        return self._dataset.other_split("val").document_spans()

    def write_usage(
        self, output: DatasetOutput, documents: StoredDocuments, origins: list[TakenOrigin]
    ) -> TokenUsage:
        """Return how often this stage and those before it trained on each token.

        The result is finished, so `pieces` can be called on it. The counts are also staged as
        `used.spans` in `output`. `output`, `documents` and `origins` are all the next stage's.
        Without a loader's state, every row of this stage counts as used once.
        """
        history = self._manifest.files.get(USED_FILE)
        history_spans = history.size // SPAN.itemsize if history else 0
        # Each row may cut a document in two.
        usage = TokenUsage(
            documents, first_equal_shards(origins), history_spans + 2 * len(self._dataset)
        )
        if history:
            for spans in read_chunks(self._dataset.folder / USED_FILE, SPAN):
                usage.add(spans, spans["copy"])

        whole_epochs = 1
        rows_given = 0
        if self._state:
            whole_epochs, rows_given = divmod(self._state.position, len(self._dataset))
        if whole_epochs:
            for spans in self._dataset.document_spans():
                usage.add(spans, whole_epochs)
        if self._state and rows_given:
            seed = self._state.seed
            for spans in self._spans_of_first_rows(
                seed, whole_epochs, rows_given, documents.scratch
            ):
                usage.add(spans, 1)

        with output.stage(USED_FILE) as file:
            usage.finish(file.write)
        return usage

    def _spans_of_first_rows(
        self, seed: int, epoch: int, count: int, scratch: Path
    ) -> Iterator[Table]:
        """Yield, in chunks, the spans of the first `count` rows that a loader gives in an epoch.

        They come in stored order, not in the loader's. `seed` is the loader's, `epoch` counts from
        0, and `scratch` is a folder for temporary files.
        """
        dataset = self._dataset
        is_given = scratch_array(scratch, len(dataset), np.bool_)
        for start in range(0, count, CHUNK):
            rows = shuffled_rows(len(dataset), seed, epoch, start, min(start + CHUNK, count))
            is_given[rows] = True
        # The spans are read in their stored order, which is far faster than row by row.
        row_ends = map_table(dataset.folder / "train.rows", ROW_END)
        first_span = 0
        for spans in read_chunks(dataset.folder / "train.spans", SPAN):
            numbers = np.arange(first_span, first_span + len(spans), dtype=np.uint64)
            yield spans.compress(is_given[row_ends.searchsorted(numbers, "right")])
            first_span += len(spans)


def _read_state(state: str | Path | LoaderState) -> _SavedState:
    """Return a loader's state, given as what `Loader.state_dict` returned or as a JSON file of it.

    Raises `TokenmillError` if the file cannot be read, or if the state is malformed.
    """
    advice = "Save it with json.dump(loader.state_dict(), file)."
    name = "--state"
    try:
        if isinstance(state, str | Path):
            name = f"--state {state}"
            with open(state, "rb") as file:
                values = json.loads(file.read(_LARGEST_STATE_FILE))
        else:
            values = dict(state)
        saved = msgspec.convert(values, _SavedState)
    except (ValueError, TypeError) as error:
        raise TokenmillError(
            f"{name} is not a loader's state in JSON ({error}). {advice}"
        ) from None
    except OSError as error:
        raise TokenmillError(f"{name} cannot be read: {error.strerror}.") from None
    if saved.position < 0:
        raise TokenmillError(f"{name} has a negative position. {advice}")
    return saved
