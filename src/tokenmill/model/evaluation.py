"""`model eval`: a model's loss on a text, or on the trained tokens of a dataset."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, Separator, Where, flag_of
from tokenmill.core.progress import progress, warn
from tokenmill.dataset.batch import IGNORED_LABEL
from tokenmill.dataset.manifest import MANIFEST_FILE
from tokenmill.model import loading, preflight
from tokenmill.model.batches import TorchDataset
from tokenmill.model.devices import explain_out_of_memory
from tokenmill.model.eval_sequences import EvalSequence, dataset_sequences, text_sequences
from tokenmill.model.inference import load_for_inference
from tokenmill.model.metadata import ModelMetadata
from tokenmill.sources.corpus import Corpus, CorpusOptions
from tokenmill.sources.find import Inputs
from tokenmill.sources.guesses import Guess, guess_lines
from tokenmill.tokenizer import Tokenizer


class Evaluated(msgspec.Struct):
    """How well a model predicts a text, or a dataset's trained tokens.

    Attributes:
        bits_per_byte: The loss in bits for each UTF-8 byte, which compares any two vocabularies.
        bits_per_token: The loss in bits for each scored token.
        documents: The number of documents.
        rejected: The number of the text's records that could not be read.
        bytes: The size of the scored text.
        tokens: The number of scored tokens.
        loss: The loss in nats for each token, as training reports it.
        loss_per_document: The loss in nats for each document.
        guesses: What reading had to guess about the input.
    """

    bits_per_byte: float
    bits_per_token: float
    documents: int
    rejected: int
    bytes: int
    tokens: int
    loss: float = 0.0
    loss_per_document: float = 0.0
    guesses: list[Guess] = []

    def describe(self) -> str:
        """Return the summary as the command line prints it."""
        rejected = f"; {self.rejected:,} records rejected" if self.rejected else ""
        report = (
            f"{self.bits_per_byte:.4f} bits per byte ({self.bits_per_token:.3f} per token)\n"
            f"Loss: {self.loss:.4f} a token, {self.loss_per_document:,.2f} a document\n"
            f"{self.documents:,} documents, {self.bytes:,} bytes, {self.tokens:,} tokens{rejected}"
        )
        return "\n".join([report, *guess_lines(self.guesses)])


@with_shared_help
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
    """Measure a model's loss and bits per byte, on text or on a dataset.

    Bits per byte can be compared between models with different vocabularies. Each document of a
    text is preceded by a start token, so that every one of its tokens is scored once.

    >>> evaluate("HuggingFaceTB/SmolLM2-135M", "held-out.jsonl", limit=100).bits_per_byte

    Args:
        model: A causal model's hub name or folder, or an adapter.
        on: The text to score, or a tokenmill dataset. Of a dataset, only the tokens with loss are
            scored.
        seq_len: For text: the length of the windows in which a long document is scored. The model's
            context length is used if that is shorter.
        limit: Score only the first N records of a text, or rows of a dataset.
        split: The split of a dataset to score.
        batch_size: The number of rows, or windows of text, in a forward pass.
    """
    loading.require_training_libraries()
    require_range("--seq-len", seq_len, 2)
    require_range("--batch-size", batch_size, 1)
    if limit is not None:
        require_range("--limit", limit, 1)
    corpus_options = CorpusOptions(
        field=field,
        separator=separator,
        encoding=encoding,
        strict=strict,
        max_rejected=max_rejected,
        where=where,
    )
    # The input is opened first, so that a mistake in it shows before the model is loaded.
    if folder := _dataset_folder(on):
        _refuse_text_options(folder, corpus_options)
        dataset = _open_split(folder, split, limit)
        network, tokenizer = load_for_inference(model, precision)
        preflight.require_same_ids(tokenizer, model, dataset.rows)
        preflight.require_rows_fit_context(network, model, dataset.rows)
        eval_set = dataset_sequences(dataset, tokenizer)
        rejected = 0
        guesses = []
    else:
        corpus = Corpus(on, corpus_options, evaluation=True)
        texts = list(corpus.texts(fields=("text", "content", "asm"), limit=limit))
        network, tokenizer = load_for_inference(model, precision)
        width = min(seq_len, loading.context_length(network) or seq_len)
        eval_set = text_sequences(texts, tokenizer, loading.start_ids(tokenizer, model), width)
        rejected = corpus.counts.rejected
        guesses = corpus.guesses

    tokens = sum(int(sequence.is_scored.sum()) for sequence in eval_set.sequences)
    if not tokens or not eval_set.bytes:
        raise TokenmillError("The input holds no text to score. Check --on and --field.")
    excluded_ids = _ids_outside_softmax(network, tokenizer, eval_set.sequences)
    nats = _total_loss(network, eval_set.sequences, excluded_ids, batch_size)
    bits = nats / math.log(2)
    return Evaluated(
        bits_per_byte=bits / eval_set.bytes,
        bits_per_token=bits / tokens,
        documents=eval_set.documents,
        rejected=rejected,
        bytes=eval_set.bytes,
        tokens=tokens,
        loss=nats / tokens,
        loss_per_document=nats / eval_set.documents,
        guesses=guesses,
    )


def _dataset_folder(on: Inputs) -> Path | None:
    """Return the folder if `on` names a tokenmill dataset, or None if it is text.

    Raises if a dataset is given together with any other input.
    """
    names = on if isinstance(on, list | tuple) else [on]
    for name in names:
        if isinstance(name, str | Path) and Path(name, MANIFEST_FILE).is_file():
            folder = Path(name)
            if len(names) > 1:
                raise TokenmillError(f"{folder} is a dataset. Give it to --on alone.")
            return folder
    return None


def _refuse_text_options(folder: Path, options: CorpusOptions) -> None:
    """Raise if an option that says how to read text was given for the dataset in `folder`.

    Those are `field`, `separator`, `where` and `encoding`. The other options are ignored.
    """
    for name in ("field", "separator", "where", "encoding"):
        if getattr(options, name):
            raise TokenmillError(
                f"{folder} is a dataset, so {flag_of(name)} has no use. Leave it out."
            )


def _open_split(folder: Path, split: str, limit: int | None) -> TorchDataset:
    """Open at most `limit` rows of a dataset's `split`. Raises if it is empty or holds pairs."""
    dataset = TorchDataset(folder, split, limit)
    if dataset.rows.manifest.paired:
        raise TokenmillError(
            f"{folder} holds preference pairs. Build the chosen answers with `tokenmill sft "
            "--chosen`."
        )
    if not len(dataset):
        other = "train" if split == "val" else "val"
        raise TokenmillError(f"{folder} has no {split} rows. Pass --split {other}.")
    return dataset


def _ids_outside_softmax(
    network: Any, tokenizer: Tokenizer, sequences: list[EvalSequence]
) -> list[int]:
    """Return the ids to leave out of the softmax: those that the model reads but never writes.

    If any of them is a scored token of `sequences`, it warns and returns an empty list.
    """
    read_only = ModelMetadata.from_network(network, tokenizer).read_only
    if read_only and any(np.isin(ids[is_scored], read_only).any() for ids, is_scored in sequences):
        warn(
            "The text to predict has read-only tokens, which this model was taught never to write."
        )
        return []
    return read_only


def _total_loss(
    network: Any, sequences: list[EvalSequence], excluded_ids: list[int], batch_size: int
) -> float:
    """Return the loss in nats, summed over the scored tokens of all `sequences`.

    `excluded_ids` are left out of the softmax. It shows a progress bar.
    """
    import torch

    from tokenmill.model.loss import ChunkedLoss

    sequences = [sequence for sequence in sequences if sequence.is_scored.any()]
    # Sequences of similar length share a batch, which saves padding.
    sequences.sort(key=lambda sequence: -len(sequence.ids))
    loss = ChunkedLoss(network, excluded_ids)
    nats = 0.0
    with (
        progress("eval", sum(len(sequence.ids) for sequence in sequences), "tokens") as advance,
        torch.inference_mode(),
        explain_out_of_memory("Lower --batch-size or --seq-len."),
    ):
        for first in range(0, len(sequences), batch_size):
            batch = sequences[first : first + batch_size]
            ids, labels = _padded_tensors(batch, network.device)
            nats += float(loss.summed_loss(labels, input_ids=ids, use_cache=False)[0])
            advance(sum(len(sequence.ids) for sequence in batch))
    return nats


def _padded_tensors(batch: list[EvalSequence], device: Any) -> tuple[Any, Any]:
    """Return (input ids, labels) for `batch`, as tensors of shape (sequences, longest sequence).

    Both are on `device`. The labels are unshifted, with -100 where a token is not scored. Padding
    comes last, where no real token attends to it, so no attention mask is needed.
    """
    import torch

    width = max(len(sequence.ids) for sequence in batch)
    ids = np.zeros((len(batch), width), np.int64)
    labels = np.full_like(ids, IGNORED_LABEL)
    for row, sequence in enumerate(batch):
        length = len(sequence.ids)
        ids[row, :length] = sequence.ids
        labels[row, :length] = np.where(sequence.is_scored, sequence.ids, IGNORED_LABEL)
    return torch.tensor(ids, device=device), torch.tensor(labels, device=device)
