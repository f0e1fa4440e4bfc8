"""`model eval`: a model's loss on a text, or on the trained tokens of a dataset."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.core.options import Flag, Separator, Where, flag_of, select
from tokenmill.core.progress import progress, warn
from tokenmill.dataset.manifest import MANIFEST_FILE
from tokenmill.model import loading
from tokenmill.model.batches import TorchDataset, require_room, require_same_ids
from tokenmill.model.merging import load_for_inference
from tokenmill.model.notes import Notes
from tokenmill.sources.corpus import Corpus, CorpusOptions
from tokenmill.sources.find import Inputs
from tokenmill.tokenizer import Tokenizer


class Evaluated(msgspec.Struct):
    """How well a model predicts a text, or a dataset's trained tokens.

    `loss` is in nats a token, as training reports it. `loss_per_document` is nats a document.
    """

    bits_per_byte: float
    bits_per_token: float
    documents: int
    rejected: int
    bytes: int
    tokens: int
    loss: float = 0.0
    loss_per_document: float = 0.0

    def describe(self) -> str:
        return (
            f"{self.bits_per_byte:.4f} bits per byte ({self.bits_per_token:.3f} per token)\n"
            f"Loss: {self.loss:.4f} a token, {self.loss_per_document:,.2f} a document\n"
            f"{self.documents:,} documents, {self.bytes:,} bytes, {self.tokens:,} tokens"
            + (f"; {self.rejected:,} records rejected" if self.rejected else "")
        )


def evaluate(
    model: str | Path,
    on: Annotated[Inputs, Flag("INPUT", "--on")],
    *,
    seq_len: int = 1024,
    limit: int | None = None,
    split: Literal["val", "train"] = "val",
    batch_size: int = 8,
    precision: loading.Precision = "auto",
    field: str | None = None,
    separator: Separator = None,
    where: Where = None,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
) -> Evaluated:
    """Measure a model's loss, and its bits per byte, which compare models of any vocabulary.

    Each document of a text follows a start token, so that all of its tokens are scored, each once.

    >>> evaluate("HuggingFaceTB/SmolLM2-135M", "held-out.jsonl", limit=100).bits_per_byte

    Args:
        model: A causal model's hub name or folder, or an adapter.
        on: The text to score, or a dataset, of which the trained tokens are scored.
        seq_len: The most tokens of a text seen at once, if the model's context is no shorter.
        limit: Read only the first so many records, or rows of a dataset.
        split: The part of a dataset to score.
        batch_size: Rows, or windows of a text, at once.
        precision: `auto` is bf16 on a GPU that has it, else fp32.
        field: The field with the text. Default: text, content or the assembly.
        separator: Divide plain text files into documents at this text.
        where: Keep only records that meet this Jinja condition, such as 'score >= 3'.
        encoding: The input's encoding, if not UTF-8 or UTF-16.
        strict: Stop at the first bad record.
        max_rejected: Fail when more than 20 records and more than this share are rejected.
    """
    loading.require_training_libraries()
    require_range("--seq-len", seq_len, 2)
    require_range("--batch-size", batch_size, 1)
    if limit is not None:
        require_range("--limit", limit, 1)
    rejected = 0
    if folder := _dataset_folder(on):
        of_text = {"field": field, "separator": separator, "where": where, "encoding": encoding}
        if given := [flag_of(name) for name, value in of_text.items() if value]:
            raise TokenmillError(f"{folder} is a dataset, so {given[0]} has no use. Leave it out.")
        rows = _open_rows(folder, split, limit)
        network, tokenizer = load_for_inference(model, precision)
        require_same_ids(tokenizer, model, rows.rows)
        require_room(network, model, rows.rows)
        scored = _of_dataset(rows, tokenizer)
    else:
        corpus = Corpus(on, select(CorpusOptions, locals()), evaluation=True)
        texts = list(islice(corpus.texts(fields=("text", "content", "asm")), limit))
        network, tokenizer = load_for_inference(model, precision)
        width = min(seq_len, loading.context_length(network) or seq_len)
        scored = _of_texts(texts, tokenizer, loading.start_ids(tokenizer, model), width)
        rejected = corpus.counts.rejected
    tokens = sum(int(piece.scored.sum()) for piece in scored.pieces)
    if not tokens or not scored.bytes:
        raise TokenmillError("The input holds no text to score. Check --on and --field.")
    nats = _nats(network, _unwritten(network, tokenizer, scored.pieces), scored.pieces, batch_size)
    bits, documents = nats / math.log(2), scored.documents
    per_byte, per_token = bits / scored.bytes, bits / tokens
    return Evaluated(
        per_byte,
        per_token,
        documents,
        rejected,
        scored.bytes,
        tokens,
        nats / tokens,
        nats / documents,
    )


class _Piece(NamedTuple):
    """Ids that the model sees alone, and which of them it has to predict. Never the first."""

    ids: NDArray[np.int64]
    scored: NDArray[np.bool_]


class _Scored(NamedTuple):
    pieces: list[_Piece]
    documents: int
    bytes: int


def _dataset_folder(on: Inputs) -> Path | None:
    names = on if isinstance(on, list | tuple) else [on]
    found = [
        Path(n) for n in names if isinstance(n, str | Path) and Path(n, MANIFEST_FILE).is_file()
    ]
    if found and len(names) > 1:
        raise TokenmillError(f"{found[0]} is a dataset. Give it to --on alone.")
    return found[0] if found else None


def _open_rows(folder: Path, split: str, limit: int | None) -> TorchDataset:
    rows = TorchDataset(folder, split, limit)
    if rows.rows.manifest.paired:
        raise TokenmillError(
            f"{folder} holds preference pairs. Build the chosen answers with `tokenmill sft "
            "--chosen`."
        )
    if not len(rows):
        other = "train" if split == "val" else "val"
        raise TokenmillError(f"{folder} has no {split} rows. Pass --split {other}.")
    return rows


def _of_dataset(rows: TorchDataset, tokenizer: Tokenizer) -> _Scored:
    """Each piece of each row by itself, as training sees it."""
    pieces, documents, size = [], 0, 0
    special = set(map(tokenizer.token_to_id, tokenizer.special_tokens))
    for index in range(len(rows)):
        row = rows[index]
        for end, length in zip(np.cumsum(row.lengths), row.lengths, strict=True):
            ids, scored = row.ids[end - length : end], row.loss_mask[end - length : end]
            scored[0] = False
            pieces.append(_Piece(ids, scored))
            text = [token for token in ids[scored].tolist() if token not in special]
            size += len(tokenizer.decode(text).encode())
        documents += sum(piece.start == 0 for piece in rows.rows.pieces(index))
    return _Scored(pieces, max(documents, 1), size)


def _of_texts(texts: list[str], tokenizer: Tokenizer, start: list[int], width: int) -> _Scored:
    documents = [tokenizer.encode(text) for text in texts]
    if lossy := sum(tokenizer.decode(ids) != t for ids, t in zip(documents, texts, strict=True)):
        warn(f"The tokenizer changes the text of {lossy:,} documents, which may flatter the model.")
    pieces = [
        _Piece(np.array(window, np.int64), np.arange(len(window)) >= len(window) - count)
        for ids in documents
        for window, count in _windows([*start, *ids], len(start), width)
    ]
    return _Scored(pieces, len(texts), sum(len(text.encode()) for text in texts))


def _windows(ids: list[int], given: int, width: int) -> Iterator[tuple[list[int], int]]:
    """Runs of at most `width` ids, each with the number of ids at its end that it scores."""
    while given < len(ids):
        first = max(given - 1, 0) if given >= width else 0
        window = ids[first : first + width]
        yield window, first + len(window) - given
        given = first + len(window)


def _unwritten(network: Any, tokenizer: Tokenizer, pieces: list[_Piece]) -> list[int]:
    """The tokens to leave out of the softmax: the read-only ones, unless they are asked for."""
    read_only = Notes.of(network, tokenizer).read_only
    if read_only and any(np.isin(ids[scored], read_only).any() for ids, scored in pieces):
        warn(
            "The text to predict has read-only tokens, which this model was taught never to write."
        )
        return []
    return read_only


def _nats(network: Any, read_only: list[int], pieces: list[_Piece], batch_size: int) -> float:
    """Pieces of like length share a batch. Their padding comes last, where nothing sees it."""
    import torch

    from tokenmill.model.loss import NO_LABEL, Loss

    pieces = sorted((each for each in pieces if each.scored.any()), key=lambda each: -len(each.ids))
    loss, nats = Loss(network, read_only), 0.0
    with (
        progress("eval", sum(len(piece.ids) for piece in pieces), "tokens") as advance,
        torch.inference_mode(),
        loading.memory_advice("Lower --batch-size or --seq-len."),
    ):
        for first in range(0, len(pieces), batch_size):
            batch = pieces[first : first + batch_size]
            ids = np.zeros((len(batch), len(batch[0].ids)), np.int64)
            labels = np.full_like(ids, NO_LABEL)
            for row, piece in enumerate(batch):
                ids[row, : len(piece.ids)] = piece.ids
                labels[row, : len(piece.ids)] = np.where(piece.scored, piece.ids, NO_LABEL)
            given, wanted = (torch.tensor(each, device=network.device) for each in (ids, labels))
            nats += float(loss.summed(wanted, input_ids=given, use_cache=False)[0])
            advance(sum(len(piece.ids) for piece in batch))
    return nats
