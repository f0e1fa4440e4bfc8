"""`tokenmill inspect`: show a dataset, its rows as text, or the batch of a training step."""

import os
import sys
from pathlib import Path
from typing import Annotated, SupportsIndex

import numpy as np

from tokenmill.build.summary import summarise
from tokenmill.core.errors import TokenmillError
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import DatasetFolder, Flag, Page
from tokenmill.dataset.lengths import LengthBin
from tokenmill.dataset.location import public_name
from tokenmill.dataset.manifest import REJECTED_FILE, SPLITS
from tokenmill.dataset.reader import Dataset, open_dataset
from tokenmill.runner.file_output import PageOutput
from tokenmill.sources.accounting import Rejection, read_rejections
from tokenmill.tools.inspection.order import (
    find_run,
    loader_steps,
    open_dataset_of_run,
    parse_steps,
    run_steps,
)
from tokenmill.tools.inspection.page import dataset_page
from tokenmill.tools.inspection.provenance import provenance_of
from tokenmill.tools.inspection.result import InspectedSplit, ShownRow
from tokenmill.tools.inspection.rows import RowDecoder
from tokenmill.tools.inspection.step_views import steps_page, steps_text
from tokenmill.tools.inspection.steps import show_step
from tokenmill.tools.inspection.text import overview, row_text

_MOST_EQUAL_BINS = 16
_SAMPLE_ROWS = 5
_EXAMPLES_OF_EACH_REASON = 3


class Inspection(InspectedSplit):
    """The result of `inspect`: the dataset's `summary`, and a closer look at one `split`.

    `lengths` is a histogram of its documents, and `rejections` has the first few records for each
    reason. `rows` has the row that was asked for as `row`, or the samples on the `html` page.

    Without `row` or `step`, `provenance` has the `inputs`, the `bos` and `eos`, and the `command`
    that builds the dataset again.

    With `step`, there are only `steps`, each with its `rows`, its `pieces`, and its
    tokens by `sources` and `files`, and `batches` has the settings that decided them.
    """

    def describe(self) -> str:
        """Return the result as the command prints it, in colour if the output is a terminal."""
        if self.steps:
            return steps_text(self)
        if self.row is None:
            return overview(self)
        return row_text(self, colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))


@with_shared_help
def inspect(
    dataset: DatasetFolder,
    *,
    split: Annotated[str, Flag(choices=SPLITS)] = "train",
    row: int | None = None,
    step: Annotated[SupportsIndex | range | str | None, Flag("N[-M]")] = None,
    batch_size: int | None = None,
    seed: int | None = None,
    trained_on: Annotated[str | Path | None, Flag("DIR")] = None,
    html: Page = None,
) -> Inspection:
    """Show a dataset and how it was made, one row with its mask, or a training step's batch.

    >>> piece = inspect("out", row=0).rows[0].pieces[0]
    >>> piece.file, piece.line, "".join(token.text for token in piece.tokens if token.trained)
    >>> inspect("out", step=40, batch_size=64, seed=0).steps[0].files[0].file

    Args:
        dataset: A dataset's folder or URL, or the output folder of `model train`.
        split: The split to show.
        row: Print this row as text, and mark the tokens that have loss.
        step: List the contents of the batch at this training step, or at a range of steps such as
            40-42. Steps count from 0, but the log of `model train` counts from 1, so pass 49 for
            its step 50.
        batch_size: With `step`, the global batch size of the `Loader` that you trained with. It is
            not needed for the output of `model train`, which records it.
        seed: With `step`, the seed of the `Loader` that you trained with. It is not needed for the
            output of `model train`.
        trained_on: For the output of `model train`: the dataset that it trained on. It is needed
            only if the dataset has moved, or the run did not record its path.
        html: Write a self-contained HTML report with a few sample rows. An existing file is
            replaced only if it is an earlier report.
    """
    page = None if html is None else PageOutput(html)
    steps = None if step is None else parse_steps(step)
    if steps and row is not None:
        raise TokenmillError("Give either --row or --step, not both.")
    has_loader_options = batch_size is not None or seed is not None
    if has_loader_options and not steps:
        raise TokenmillError("--batch-size and --seed are for --step. Give that too.")

    run = find_run(dataset)
    if run:
        location, opened = open_dataset_of_run(dataset, run, trained_on, split)
    else:
        location, opened = dataset, open_dataset(dataset, split)
        if trained_on:
            raise TokenmillError(
                f"{public_name(dataset)} is a dataset, not a run. Leave out --trained-on."
            )
    inspection = Inspection(
        summary=summarise(opened.url or Path(location), opened.manifest),
        split=split,
        lengths=[],
        rejections=[],
        rows=[],
        row=row,
    )

    if steps:
        if not run:
            inspection.batches, step_rows = loader_steps(opened, steps, batch_size, seed)
        elif has_loader_options or split != "train":
            raise TokenmillError(
                f"{dataset} is a run, which decides its own batches. "
                "Leave out --batch-size, --seed and --split."
            )
        else:
            inspection.batches, step_rows = run_steps(dataset, run, opened, steps)
        decoder = RowDecoder(opened)
        inspection.steps = [show_step(decoder, each) for each in step_rows]
    else:
        inspection.rows = _shown_rows(opened, _rows_to_show(opened, row, for_page=bool(page)))
        inspection.lengths = _length_bins(opened)
        inspection.rejections = _example_rejections(opened)
        if row is None:
            inspection.provenance = provenance_of(opened)

    if page:
        with page.open(inputs=[public_name(dataset), opened.folder]):
            page.write(steps_page(inspection) if steps else dataset_page(inspection))
        inspection.html = str(html)
    return inspection


def _rows_to_show(dataset: Dataset, row: int | None, *, for_page: bool) -> list[int]:
    """Return the indices of the rows to decode: just `row`, if it is given.

    Otherwise they are the first few with `for_page`, and none without. A negative `row` counts from
    the end, and one that is out of range raises `TokenmillError`.
    """
    if row is not None:
        return [_checked_row_index(dataset, row)]
    # Rows are shuffled, so the first few are a fair sample.
    return list(range(min(len(dataset), _SAMPLE_ROWS))) if for_page else []


def _checked_row_index(dataset: Dataset, row: int) -> int:
    """Return the index of `row`, which counts from the end if negative. Raises if there is none."""
    if not -len(dataset) <= row < len(dataset):
        held = f"rows 0 to {len(dataset) - 1:,}" if len(dataset) else "no rows"
        raise TokenmillError(f"There is no row {row}: the {dataset.split} split has {held}.")
    return row % len(dataset)


def _shown_rows(dataset: Dataset, indices: list[int]) -> list[ShownRow]:
    """Decode the rows at `indices`. The tokenizer is loaded only if there are any."""
    if not indices:
        return []
    decoder = RowDecoder(dataset)
    return [decoder.show(index) for index in indices]


def _length_bins(dataset: Dataset) -> list[LengthBin]:
    """Return a histogram of the split's document lengths, from the first bin that is not empty.

    The bins have equal widths, or doubling ones if some documents are far longer than a row.
    """
    longest = dataset.info.longest_document
    if longest > 2 * dataset.seq_len:
        upper_bounds = 2 ** np.arange((longest - 1).bit_length() + 1)
    else:
        width = 2 ** (max(longest - 1, 0) // _MOST_EQUAL_BINS).bit_length()
        upper_bounds = np.arange(width, longest + width, width)
    counts = np.zeros(len(upper_bounds), np.int64)
    for spans in dataset.document_spans():
        counts += np.bincount(upper_bounds.searchsorted(spans["length"]), minlength=len(counts))

    edges = [0, *upper_bounds.tolist()]
    bins = [
        LengthBin(least=edges[index] + 1, most=edges[index + 1], documents=count)
        for index, count in enumerate(counts.tolist())
    ]
    return bins[int(np.argmax(counts > 0)) :] if bins else []


def _example_rejections(dataset: Dataset) -> list[Rejection]:
    """Return examples of the records that were not kept, in input order.

    They are the first three for each reason, or fewer if there are no more.
    """
    if REJECTED_FILE not in dataset.manifest.files:
        return []
    still_wanted = {
        reason: min(count, _EXAMPLES_OF_EACH_REASON)
        for reason, count in dataset.manifest.records.reasons.items()
    }
    examples = []
    for rejection in read_rejections(dataset.folder / REJECTED_FILE):
        if not any(still_wanted.values()):
            break
        if still_wanted.get(rejection.reason):
            still_wanted[rejection.reason] -= 1
            examples.append(rejection)
    return examples
