"""`model eval`: bits per byte, which compares models whatever their vocabularies."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.errors import TokenmillError, require_range
from tokenmill.model import loading
from tokenmill.model.merging import load_for_inference
from tokenmill.progress import progress, warn
from tokenmill.sources import Corpus
from tokenmill.tokenizer import Tokenizer


class Evaluated(msgspec.Struct):
    bits_per_byte: float
    bits_per_token: float
    documents: int
    rejected: int
    bytes: int
    tokens: int


def evaluate(
    model: str | Path,
    on: str | Path | Sequence[str | Path],
    *,
    seq_len: int = 1024,
    limit: int | None = None,
    precision: loading.Precision = "auto",
    field: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    strict: bool = False,
    max_rejected: float = 0.1,
) -> Evaluated:
    """The bits that `model`, or an adapter, needs for each UTF-8 byte of the text in `on`.

    Each document follows a start token, so that all of its tokens are scored, each once. A long
    one is read in windows of `seq_len` tokens, or of the model's context if that is shorter.
    """
    loading.require_training_libraries()
    require_range("--seq-len", seq_len, 2)
    if limit is not None:
        require_range("--limit", limit, 1)
    corpus = Corpus(
        [on] if isinstance(on, str | Path) else on,
        field=field,
        separator=separator,
        encoding=encoding,
        strict=strict,
        max_rejected=max_rejected,
    )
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
                nats += _surprise(network, *window)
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


def _surprise(network: Any, window: list[int], scored: int) -> float:
    import torch

    ids = torch.tensor([window], device=network.device)
    with torch.inference_mode(), loading.memory_advice("Lower --seq-len."):
        logits = network(input_ids=ids, use_cache=False).logits[0, -scored - 1 : -1].float()
        return float(torch.nn.functional.cross_entropy(logits, ids[0, -scored:], reduction="sum"))
