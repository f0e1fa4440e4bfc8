"""`model eval`: bits per byte, which compares models whatever their vocabularies."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.core.options import Flag, Separator, Where, select
from tokenmill.core.progress import progress, warn
from tokenmill.model import loading
from tokenmill.model.merging import load_for_inference
from tokenmill.sources.corpus import Corpus, CorpusOptions
from tokenmill.sources.find import Inputs
from tokenmill.tokenizer import Tokenizer


class Evaluated(msgspec.Struct):
    """How well a model predicts a text."""

    bits_per_byte: float
    bits_per_token: float
    documents: int
    rejected: int
    bytes: int
    tokens: int

    def describe(self) -> str:
        return (
            f"{self.bits_per_byte:.4f} bits per byte ({self.bits_per_token:.3f} per token)\n"
            f"{self.documents:,} documents, {self.bytes:,} bytes, {self.tokens:,} tokens"
            + (f"; {self.rejected:,} records rejected" if self.rejected else "")
        )


def evaluate(
    model: str | Path,
    on: Annotated[Inputs, Flag("INPUT", "--on")],
    *,
    seq_len: int = 1024,
    limit: int | None = None,
    precision: loading.Precision = "auto",
    field: str | None = None,
    separator: Separator = None,
    where: Where = None,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
) -> Evaluated:
    """Measure bits per byte on a text, which compares models of any vocabulary.

    Each document follows a start token, so that all of its tokens are scored, each once.

    >>> evaluate("HuggingFaceTB/SmolLM2-135M", "held-out.jsonl", limit=100).bits_per_byte

    Args:
        model: A causal model's hub name or folder, or an adapter.
        on: The text to score.
        seq_len: The most tokens seen at once, if the model's context is no shorter.
        limit: Read only the first so many records.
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
    if limit is not None:
        require_range("--limit", limit, 1)
    corpus = Corpus(on, select(CorpusOptions, locals()), evaluation=True)
    texts = list(islice(corpus.texts(fields=("text", "content", "asm")), limit))
    network, tokenizer = load_for_inference(model, precision)
    width = min(seq_len, loading.context_length(network) or seq_len)
    start = _start_ids(tokenizer, model)
    documents = [tokenizer.encode(text) for text in texts]
    tokens = sum(map(len, documents))
    if not tokens:
        raise TokenmillError("The input holds no text to score. Check --on and --field.")
    if lossy := sum(tokenizer.decode(ids) != t for ids, t in zip(documents, texts, strict=True)):
        warn(f"The tokenizer changes the text of {lossy:,} documents, which may flatter the model.")
    nats = 0.0
    with progress("eval", tokens, "tokens") as advance:
        for ids in documents:
            for window in _windows([*start, *ids], len(start), width):
                nats += _window_loss(network, *window)
                advance(window[1])
    bits, size = nats / math.log(2), sum(len(text.encode()) for text in texts)
    return Evaluated(bits / size, bits / tokens, len(texts), corpus.counts.rejected, size, tokens)


def _start_ids(tokenizer: Tokenizer, model: str | Path) -> list[int]:
    if tokenizer.prefix_ids:
        return list(tokenizer.prefix_ids)
    for token in (tokenizer.bos_id, tokenizer.eos_id):
        if token is not None:
            return [token]
    raise TokenmillError(
        f"The tokenizer of {model} has no token to start a text with. "
        "Set bos_token or eos_token in its tokenizer_config.json."
    )


def _windows(ids: list[int], given: int, width: int) -> Iterator[tuple[list[int], int]]:
    """Runs of at most `width` ids, each with the number of ids at its end that it scores."""
    while given < len(ids):
        first = max(given - 1, 0) if given >= width else 0
        window = ids[first : first + width]
        yield window, first + len(window) - given
        given = first + len(window)


def _window_loss(network: Any, window: list[int], scored: int) -> float:
    """The summed loss, in nats, of the last `scored` ids of a window."""
    import torch

    ids = torch.tensor([window], device=network.device)
    with torch.inference_mode(), loading.memory_advice("Lower --seq-len."):
        logits = network(input_ids=ids, use_cache=False).logits[0, -scored - 1 : -1].float()
        return float(torch.nn.functional.cross_entropy(logits, ids[0, -scored:], reduction="sum"))
