"""Decode a dataset's rows into tokens with their text, for `inspect`."""

import codecs
from collections.abc import Iterator

import msgspec
import numpy as np

from tokenmill.core.errors import TokenmillError
from tokenmill.dataset.batch import join_rows
from tokenmill.dataset.loader import as_rows
from tokenmill.dataset.reader import Dataset, Pair, Row
from tokenmill.dataset.tables import Table
from tokenmill.tokenizer.control_tokens import marker_tokens
from tokenmill.tools.inspection.result import BatchPiece, ShownPiece, ShownRow, ShownToken
from tokenmill.tools.inspection.text_lines import LineFinder

_PREVIEW_CHARACTERS = 96
# A character has up to four bytes, and each may be a token.
_MOST_TOKENS_IN_CHARACTER = 4

_Spans = list[tuple[int, int]]


class RowDecoder:
    """Turns a dataset's rows into text, with the tokenizer that the dataset carries."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._tokenizer = dataset.load_tokenizer()
        markers = [*self._tokenizer.special_tokens, *marker_tokens(self._tokenizer)]
        self._control_ids = set(map(self._tokenizer.token_to_id, markers))
        self._line_finder = LineFinder(dataset, self._tokenizer)

    def show(self, index: int) -> ShownRow:
        """Return the row or preference pair at `index`, with the tokens of each of its pieces.

        A piece is the part of the row that comes from one document, and it names its input file and
        line. Raises `TokenmillError` if the row has an id outside the vocabulary.
        """
        item: Row | Pair = self._dataset[index]
        pieces = []
        trained_tokens = 0
        predicted_tokens = 0
        for piece, ids, mask, predicted in self._pieces_with_ids(index, item):
            piece.tokens = self.tokens(ids, mask)
            pieces.append(piece)
            trained_tokens += int(mask.sum())
            predicted_tokens += predicted
        capacity = len(as_rows([item])) * self._dataset.seq_len
        return ShownRow(
            index=index,
            trained_tokens=trained_tokens,
            padding=capacity - sum(piece.length for piece in pieces),
            pieces=pieces,
            prompt_length=item.prompt_length if isinstance(item, Pair) else None,
            predicted_tokens=predicted_tokens,
        )

    def previews(self, index: int) -> list[BatchPiece]:
        """Return the pieces of the row or pair at `index`, each with the start of its text.

        A piece is the part of the row that comes from one document. Its `trained_text` is the start
        of its trained tokens, or None if its first token is trained or none is. Raises
        `TokenmillError` if the row has an id outside the vocabulary.
        """
        previews = []
        for piece, ids, mask, predicted in self._pieces_with_ids(index, self._dataset[index]):
            first_trained = int(mask.argmax())
            text, control_spans = self._start_of_text(ids)
            trained_text = None
            trained_control_spans: _Spans = []
            if first_trained > 0:
                trained_ids = ids[first_trained:][mask[first_trained:]]
                trained_text, trained_control_spans = self._start_of_text(trained_ids)
            preview = BatchPiece(
                row=index,
                source=piece.source,
                file=piece.file,
                line=piece.line,
                start=piece.start,
                length=piece.length,
                of=piece.of,
                trained_tokens=predicted,
                text=text,
                trained_text=trained_text,
                side=piece.side,
                control_spans=control_spans,
                trained_control_spans=trained_control_spans,
                lines=piece.lines,
                joined=piece.joined,
            )
            previews.append(preview)
        return previews

    def _start_of_text(self, ids: Table) -> tuple[str, _Spans]:
        """Return up to 96 characters from the start of `ids`, and the places of control tokens.

        A control token is a special token or a marker such as `<think>`. Each place is a (start,
        end) pair of character offsets. The text is made longer if it would end within such a token.
        """
        enough_ids = ids[: _PREVIEW_CHARACTERS * _MOST_TOKENS_IN_CHARACTER].astype(np.uint32)

        def text_before(index: int) -> str:
            content = self._tokenizer.byte_table.joined_bytes(enough_ids[:index])
            return content.decode(errors="replace")

        spans = []
        for index, token_id in enumerate(enough_ids.tolist()):
            if token_id in self._control_ids:
                start = len(text_before(index))
                if start >= _PREVIEW_CHARACTERS:
                    break
                spans.append((start, len(text_before(index + 1))))
        # A control token that has begun is shown whole.
        length = max([_PREVIEW_CHARACTERS, *(end for _, end in spans)])
        return text_before(len(enough_ids))[:length], spans

    def _pieces_with_ids(
        self, index: int, item: Row | Pair
    ) -> Iterator[tuple[ShownPiece, Table, Table, int]]:
        """Yield `(piece, ids, loss mask, predicted)` for each piece of `item`, the row `index`.

        `predicted` is how many of the piece's labels in a batch are not -100. The pieces have no
        `tokens` yet. Raises `TokenmillError` for an id outside the vocabulary.
        """
        ids, mask, lengths = join_rows(as_rows([item]))
        if ids.max() >= self._tokenizer.vocab_size:
            raise TokenmillError(f"Row {index} has ids that are no tokens. Run tokenmill verify.")
        # Nothing predicts a document's first token in a row. The files that `--join-by` joined are
        # separate pieces but one document, so the first token of a later file is predicted.
        is_predicted = mask.copy()
        is_predicted[lengths.cumsum() - lengths] = False
        start = 0
        for piece in self._pieces_without_tokens(index, item):
            end = start + piece.length
            yield piece, ids[start:end], mask[start:end], int(is_predicted[start:end].sum())
            start = end

    def _pieces_without_tokens(self, index: int, item: Row | Pair) -> list[ShownPiece]:
        """Return the pieces of `item`, which is row `index`, each with an empty list of `tokens`.

        Each has its source, input file, line and length. A preference pair has two pieces: its
        chosen side and then its rejected side, each of which includes the prompt.
        """
        stored_pieces = self._dataset.pieces(index)
        traces = self._line_finder.trace_row(index)
        pieces = [
            ShownPiece(**piece._asdict(), **trace._asdict(), tokens=[], source=piece.source)
            for piece, trace in zip(stored_pieces, traces, strict=True)
        ]
        if not isinstance(item, Pair):
            return pieces
        [whole] = pieces
        sides = []
        for side, row in (("chosen", item.chosen), ("rejected", item.rejected)):
            length = int(row.lengths[0])
            sides.append(msgspec.structs.replace(whole, length=length, of=length, side=side))
        return sides

    def tokens(self, ids: Table, mask: Table) -> list[ShownToken]:
        """Return the text of each of `ids`, with its flag from the loss `mask`.

        Tokens that spell one character together become one entry, if all or none are trained.
        """
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        contents = self._tokenizer.byte_table.bytes_of(ids.astype(np.uint32))
        shown: list[ShownToken] = []
        tokens = zip(ids.tolist(), contents, mask.tolist(), strict=True)
        for number, (token_id, content, trained) in enumerate(tokens, 1):
            is_control = token_id in self._control_ids
            if is_control and shown:  # it never completes a character
                shown[-1].text += decoder.decode(b"", final=True)
            pending_bytes, _ = decoder.getstate()
            text = decoder.decode(content, final=number == len(ids))
            if pending_bytes and shown[-1].trained == trained:
                shown[-1].text += text
                shown[-1].ids.append(token_id)
            else:
                shown.append(ShownToken(text, [token_id], trained, is_control))
        return shown
