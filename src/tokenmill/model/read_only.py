"""Read-only tokens: new tokens that a model reads in its prompts, and never writes."""

from typing import Any

import numpy as np

from tokenmill.core.progress import warn
from tokenmill.dataset.reader import Dataset
from tokenmill.model import embeddings
from tokenmill.tokenizer import Tokenizer


def ordinary_new_tokens(new_rows: range, tokenizer: Tokenizer) -> list[int]:
    """All but the special ones, which a template may need the model to write."""
    return sorted(set(new_rows) - set(map(tokenizer.token_to_id, tokenizer.special_tokens)))


def choose(candidates: list[int], splits: list[Dataset], before: list[int]) -> list[int]:
    """The `candidates` if only prompts hold them, none if an answer does, else as `before`."""
    if not candidates:
        return []
    is_new = np.zeros(max(candidates) + 2, np.bool_)
    is_new[candidates] = True
    in_prompts, answers, with_new = False, 0, 0
    for ids, mask in (document for split in splits for document in split.documents()):
        new = is_new.take(ids, mode="clip")
        answers, in_prompts = answers + 1, in_prompts or bool(new.any())
        with_new += bool((new if mask is None else new & mask).any())
        if with_new > 100:
            return []
    if 0 < with_new < answers / 100:
        warn(
            f"Only {with_new:,} of {answers:,} answers hold a new token, and for their sake the "
            "model may write any. To make the new tokens read-only, leave those samples out."
        )
    return [] if with_new else candidates if in_prompts else before


def silence(network: Any, tokens: list[int]) -> None:
    """Make `tokens` unlikely in the weights too, since vLLM and llama.cpp ignore `suppress_tokens`.

    Each gets the mean of the other output rows, so that its logit is never the largest.
    """
    import torch

    if not tokens:
        return
    if embeddings.is_tied(network):
        if embeddings.must_stay_tied(network):
            kind = network.config.model_type
            warn_of_servers(f"Servers expect a {kind} model's head to be tied", tokens)
            return
        embeddings.untie(network)
    head = network.get_output_embeddings()
    with torch.no_grad():
        for matrix in (head.weight, getattr(head, "bias", None)):
            if matrix is not None:
                matrix[tokens] = matrix[: min(tokens)].mean(0, dtype=torch.float32).to(matrix)


def warn_of_servers(cause: str, tokens: list[int]) -> None:
    warn(
        f"{cause}, so only `suppress_tokens` in generation_config.json keeps the model from "
        f"writing its {len(tokens):,} read-only tokens. Outside transformers, ban those ids with "
        "`logit_bias`."
    )
