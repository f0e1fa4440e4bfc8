"""The parts of what `inspect` returns, and the titles that both its views give them."""

from itertools import chain, pairwise, takewhile
from typing import Literal

import msgspec

from tokenmill.build.summary import DatasetSummary
from tokenmill.dataset.lengths import LengthBin
from tokenmill.sources.accounting import Rejection, record_place

# The heading for the records that were not kept, by whether they were left out without a fault.
NOT_KEPT_HEADINGS = {False: "Rejected", True: "Left out"}
_MOST_INPUTS_LISTED = 10


class ShownToken(msgspec.Struct):
    """A token with its text, or the few tokens that spell one character together.

    `trained` says whether it has loss, and `control` whether it is a special token or another
    marker, such as `<think>`, as opposed to text that spells one.
    """

    text: str
    ids: list[int]
    trained: bool
    control: bool


class TextLines(msgspec.Struct):
    """The range of lines, counted from 1, that a piece of a row takes its text from.

    `within` is `file` for the lines of a source file or a plain text file, and `record` for those
    of one record's text, such as a field of a JSON record.
    """

    first: int
    last: int
    within: Literal["file", "record"]


class ShownPiece(msgspec.Struct):
    """The part of a row that comes from the record at `line` of `file`.

    It is `length` tokens, from token `start` on, of a document of `of` tokens. In a pair, `side` is
    `chosen` or `rejected`. `source` is one of the dataset's `sources`. `lines` are the lines of
    text that it has, if they are known. `joined` says that `--join-by` made its document, so that
    `start` and `of` count other files' tokens too.
    """

    file: str
    line: int
    start: int
    length: int
    of: int
    tokens: list[ShownToken]
    side: str | None = None
    source: str = ""
    lines: TextLines | None = None
    joined: bool = False


class ShownRow(msgspec.Struct):
    """A row with its pieces. A pair has two, which share their first `prompt_length` tokens.

    `trained_tokens` counts the tokens whose loss mask is set. `predicted_tokens` counts the labels
    that are not -100 in a batch, which leaves out each document's first token in the row.
    """

    index: int
    trained_tokens: int
    padding: int
    pieces: list[ShownPiece]
    prompt_length: int | None = None
    predicted_tokens: int = 0


class BatchPiece(msgspec.Struct):
    """A piece of a row in a step's batch, with the start of its text.

    Attributes:
        row: The index of its row or pair in the split.
        source: One of the dataset's `sources`.
        file: The input file of its record.
        line: The line of that record.
        start: The offset of its first token in its document.
        length: Its length in tokens.
        of: The length of its document.
        trained_tokens: How many of its labels in the batch are not -100.
        text: The start of its text.
        trained_text: The start of its trained text, if it begins with untrained text.
        side: In a pair, `chosen` or `rejected`.
        control_spans: The start and end in `text` of each special token or other marker.
        trained_control_spans: The same for `trained_text`.
        lines: The lines of text that it has, if they are known.
        joined: Whether `--join-by` made its document, which may then have other files too.
    """

    row: int
    source: str
    file: str
    line: int
    start: int
    length: int
    of: int
    trained_tokens: int
    text: str
    trained_text: str | None
    side: str | None
    control_spans: list[tuple[int, int]] = []
    trained_control_spans: list[tuple[int, int]] = []
    lines: TextLines | None = None
    joined: bool = False


class TokenShare(msgspec.Struct):
    """How much of a step's batch comes from one `source`, or from one `file` of that source."""

    source: str
    file: str | None
    pieces: int
    tokens: int
    share: float


class LoggedLoss(msgspec.Struct):
    """A training `loss` in a run's log, at `log_step`, which counts from 1.

    It is the mean over the steps from `first_step` to `last_step`, which count from 0.
    """

    log_step: int
    loss: float
    first_step: int
    last_step: int


class ShownStep(msgspec.Struct):
    """The global batch of one training step.

    Attributes:
        step: Its number, counted from 0.
        epochs: The epochs that its rows are of, counted from 0.
        rows: The indices of its rows or pairs, in order.
        tokens: The tokens in those, without padding.
        trained_tokens: How many of them have loss, as in a `Batch`'s `trained_tokens`.
        sources: How the tokens divide among sources, the largest first.
        files: How they divide among files, the largest first.
        pieces: The pieces of all its rows, in order.
        logged: For a run, the logged loss that includes this step, if it is on disk yet.
    """

    step: int
    epochs: list[int]
    rows: list[int]
    tokens: int
    trained_tokens: int
    sources: list[TokenShare]
    files: list[TokenShare]
    pieces: list[BatchPiece]
    logged: LoggedLoss | None


class ShownRun(msgspec.Struct):
    """A run of `model train`, of `steps` steps in all. `batch_size` is that of one process."""

    folder: str
    finished: bool
    steps: int
    batch_size: int
    accumulate: int
    processes: int


class BatchSettings(msgspec.Struct):
    """What decides each step's rows. `batch_size` counts all ranks and accumulated batches."""

    batch_size: int
    seed: int
    run: ShownRun | None = None


class ShownInput(msgspec.Struct):
    """A file or dataset that was read: its `name`, its resolved `location`, and a file's `size`."""

    name: str
    location: str
    size: int


class BoundaryTokens(msgspec.Struct):
    """The text of the BOS and of the EOS in one `source` of a dataset. None means it has none."""

    source: str
    bos: str | None
    eos: str | None


class Provenance(msgspec.Struct):
    """How a dataset was made.

    Attributes:
        inputs: The files that were read, or the datasets that were mixed or repacked.
        bos: The token that starts its documents, or None. In a mix, that of the first source.
        eos: The token that ends them, likewise. A chat ends as its template has it.
        sources: The BOS and EOS of each source.
        command: The shell command that builds it again in a new folder, or None if none can.
        notes: Why there is no command, or why it might now build something else.
    """

    inputs: list[ShownInput]
    bos: str | None
    eos: str | None
    sources: list[BoundaryTokens]
    command: str | None
    notes: list[str]


class InspectedSplit(msgspec.Struct):
    """What `inspect` found in one split. `Inspection` describes the fields."""

    summary: DatasetSummary
    split: str
    lengths: list[LengthBin]
    rejections: list[Rejection]
    rows: list[ShownRow]
    html: str | None = None
    row: int | None = None
    batches: BatchSettings | None = None
    steps: list[ShownStep] = []
    provenance: Provenance | None = None

    @property
    def is_mix(self) -> bool:
        """Whether the dataset was mixed from others, so that pieces need their source's name."""
        return bool(self.summary.sources)


def provenance_lines(provenance: Provenance) -> list[str]:
    """Return a line for each of the first few inputs, and then those for the BOS and the EOS."""
    lines = []
    for each in provenance.inputs[:_MOST_INPUTS_LISTED]:
        # The name of a source dataset is only that of its folder, and it has no size.
        described = f"{each.name} ({each.size:,} bytes)" if each.size else each.location
        lines.append(f"Input: {described}")
    if others := provenance.inputs[_MOST_INPUTS_LISTED:]:
        lines.append(f"And {len(others):,} more input(s), which --json lists")
    sources = provenance.sources
    are_alike = len({(each.bos, each.eos) for each in sources}) == 1
    for tokens in sources[:1] if are_alike else sources:
        line = f"BOS: {tokens.bos or 'none'}, EOS: {tokens.eos or 'none'}"
        lines.append(line if are_alike else f"{line} in {tokens.source}")
    return lines


def example_lines(inspected: InspectedSplit, *, left_out: bool) -> list[str]:
    """Return a line for each example of a rejected record, or of one that was `left_out`."""
    return [str(each) for each in inspected.rejections if bool(each.left_out) == left_out]


def prompt_and_answers(
    pair: ShownRow,
) -> tuple[list[ShownToken], list[ShownToken], list[ShownToken]]:
    """Return the tokens of a pair's prompt, of its chosen answer, and of its rejected answer.

    `pair` must be a row of a preference dataset. The prompt is the untrained tokens at the start of
    its chosen side.
    """
    chosen, rejected = (piece.tokens for piece in pair.pieces)
    prompt = list(takewhile(lambda token: not token.trained, chosen))
    return prompt, chosen[len(prompt) :], rejected[len(prompt) :]


def divide_at_controls(text: str, spans: list[tuple[int, int]]) -> list[tuple[str, bool]]:
    """Return a `BatchPiece`'s text as (part, whether it is a control token), given their spans."""
    edges = [0, *chain.from_iterable(spans), len(text)]
    parts = [text[start:end] for start, end in pairwise(edges)]
    return [(part, number % 2 == 1) for number, part in enumerate(parts) if part]


def row_title(row: ShownRow, split: str) -> str:
    """Return a line that gives the index of a row or a pair in `split`, and its token counts."""
    if row.prompt_length is not None:
        chosen, rejected = (piece.length - row.prompt_length for piece in row.pieces)
        return (
            f"Pair {row.index} of {split}: a prompt of {row.prompt_length:,} tokens, then "
            f"{chosen:,} chosen and {rejected:,} rejected"
        )
    tokens = sum(piece.length for piece in row.pieces)
    return (
        f"Row {row.index} of {split}: {tokens:,} tokens in {len(row.pieces):,} piece(s), "
        f"{row.predicted_tokens:,} trained, then {row.padding:,} of padding"
    )


def piece_place(piece: ShownPiece | BatchPiece, *, in_mix: bool) -> str:
    """Return a piece's file and its lines, after its source if it is `in_mix`."""
    place = record_place(piece.file, piece.line)
    if lines := piece.lines:
        extent = f"lines {lines.first}-{lines.last}"
        if lines.first == lines.last:
            extent = f"line {lines.first}"
        if lines.within == "file":
            place = f"{piece.file}, {extent}"
        elif lines.last > 1:
            place += f" ({extent} of its text)"
    return f"{piece.source}: {place}" if in_mix else place


def piece_title(piece: ShownPiece | BatchPiece, *, in_mix: bool) -> str:
    """Return a heading such as `a.txt, lines 3-9: tokens 65 to 128 of 900`.

    A whole document, or a piece of a joined one, gets only its number of tokens. With `in_mix`, the
    heading starts with the source's name.
    """
    extent = f"{piece.length:,} tokens"
    # A position in a joined document would be mistaken for one in the file.
    if piece.length < piece.of and not piece.joined:
        extent = f"tokens {piece.start + 1:,} to {piece.start + piece.length:,} of {piece.of:,}"
    return f"{piece_place(piece, in_mix=in_mix)}: {extent}"
