"""Turn texts or a dataset's rows into the sequences that `model eval` scores."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.progress import warn
from tokenmill.model.batches import TorchDataset
from tokenmill.tokenizer import Tokenizer


class EvalSequence(NamedTuple):
    """Token ids that the model sees on their own.

    Attributes:
        ids: The ids.
        is_scored: For each id, whether the model has to predict it. The first is never scored.
    """

    ids: NDArray[np.int64]
    is_scored: NDArray[np.bool_]


class EvalSet(NamedTuple):
    """All that one evaluation scores.

    Attributes:
        sequences: The sequences.
        documents: The number of documents from which they come.
        bytes: The size in UTF-8 of the scored text.
    """

    sequences: list[EvalSequence]
    documents: int
    bytes: int


def dataset_sequences(dataset: TorchDataset, tokenizer: Tokenizer) -> EvalSet:
    """Unpack a dataset's rows into sequences to evaluate: one for each document within a row.

    As in training, a token is scored if it has loss and is not its sequence's first. The result
    also counts the documents, and the UTF-8 bytes of the scored tokens other than special ones.
    """
    special_ids = set(map(tokenizer.token_to_id, tokenizer.special_tokens))
    sequences = []
    documents = 0
    byte_count = 0
    for index in range(len(dataset)):
        row = dataset[index]
        for end, length in zip(np.cumsum(row.lengths), row.lengths, strict=True):
            ids = row.ids[end - length : end]
            is_scored = row.loss_mask[end - length : end]
            is_scored[0] = False
            sequences.append(EvalSequence(ids, is_scored))
            text_ids = [token for token in ids[is_scored].tolist() if token not in special_ids]
            byte_count += len(tokenizer.decode(text_ids).encode())
        # A document counts in the row that has its start.
        documents += sum(1 for piece in dataset.rows.pieces(index) if piece.start == 0)
    return EvalSet(sequences, documents=max(documents, 1), bytes=byte_count)


def text_sequences(
    texts: list[str], tokenizer: Tokenizer, start_ids: list[int], width: int
) -> EvalSet:
    """Tokenize texts into sequences of at most `width` ids, on which to measure a model's loss.

    `start_ids` go before each text and are not scored. There must be at least one of them, and
    `width` must be at least 2. Each token of a text is scored once. The result has the `sequences`,
    the number of texts as `documents`, and their size in UTF-8 as `bytes`. It warns if a text does
    not decode back to itself.
    """
    sequences = []
    changed_texts = 0
    for text in texts:
        ids = tokenizer.encode(text)
        if tokenizer.decode(ids) != text:
            changed_texts += 1
        for window, scored_count in scoring_windows([*start_ids, *ids], len(start_ids), width):
            is_scored = np.arange(len(window)) >= len(window) - scored_count
            sequences.append(EvalSequence(np.array(window, np.int64), is_scored))
    if changed_texts:
        warn(
            f"The tokenizer changes the text of {changed_texts:,} documents when it encodes and "
            "decodes them, so the scores may look better than they are."
        )
    byte_count = sum(len(text.encode()) for text in texts)
    return EvalSet(sequences, documents=len(texts), bytes=byte_count)


def scoring_windows(
    ids: list[int], prefix_length: int, width: int
) -> Iterator[tuple[list[int], int]]:
    """Yield (window, count) pairs: at most `width` of `ids`, of which the last `count` are scored.

    Every id after the first `prefix_length` is scored exactly once. Consecutive windows share one
    id, so that each scored id has one before it. `prefix_length` must be at least 1, and `width` at
    least 2.
    """
    next_to_score = prefix_length
    while next_to_score < len(ids):
        start = 0 if next_to_score < width else next_to_score - 1
        window = ids[start : start + width]
        end = start + len(window)
        yield window, end - next_to_score
        next_to_score = end
