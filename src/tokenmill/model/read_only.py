"""Read-only tokens: new tokens that a model reads in its prompts, and never writes."""

from typing import Any

import numpy as np

from tokenmill.core.progress import warn
from tokenmill.dataset.reader import Dataset
from tokenmill.model import embeddings
from tokenmill.tokenizer import Tokenizer

# Once more answers than this hold a new token, that is no accident, and the scan stops.
_MOST_STRAY_ANSWERS = 100
# If fewer than one answer in this many holds a new token, those answers are probably mistakes.
_STRAY_ANSWER_RARITY = 100


def non_special_ids(ids: range, tokenizer: Tokenizer) -> list[int]:
    """Return `ids` without the special tokens, which a template may need the model to write."""
    special_ids = {tokenizer.token_to_id(token) for token in tokenizer.special_tokens}
    return [token for token in ids if token not in special_ids]


def choose_read_only_tokens(
    candidates: list[int], splits: list[Dataset], previous: list[int]
) -> list[int]:
    """Scan the documents of `splits`, and return the ids that the model should never generate.

    `candidates` are the ids that could be banned, such as the new tokens that are not special.
    Without any, the result is empty, whatever `previous` is.

    The result is all the `candidates` if some occur, but only where there is no loss, as in
    prompts. If none occurs, it is `previous`, the model's list so far. If any has loss anywhere, it
    is empty. It then warns if at most 100 documents, and under 1% of all, are the cause.
    """
    if not candidates:
        return []
    # The last entry stays False, and `take` clips all larger ids to it.
    is_candidate = np.zeros(max(candidates) + 2, np.bool_)
    is_candidate[candidates] = True
    candidates_occur = False
    answers = 0
    answers_with_candidate = 0
    for split in splits:
        for ids, loss_mask in split.documents():
            answers += 1
            found = is_candidate.take(ids, mode="clip")
            if not found.any():
                continue
            candidates_occur = True
            if loss_mask is None or (found & loss_mask).any():
                answers_with_candidate += 1
            if answers_with_candidate > _MOST_STRAY_ANSWERS:
                return []

    if not answers_with_candidate:
        return candidates if candidates_occur else previous
    if answers_with_candidate < answers / _STRAY_ANSWER_RARITY:
        warn(
            f"Only {answers_with_candidate:,} of {answers:,} answers contain a new token, but "
            "because of them the model may generate any new token. To make the new tokens "
            "read-only (never generated), leave those samples out."
        )
    return []


def suppress_in_weights(network: Any, tokens: list[int]) -> None:
    """Change the output head in place, so that none of `tokens` is ever the likeliest.

    vLLM and llama.cpp need this, since they ignore `suppress_tokens`. Each token's output row
    becomes the mean of the rows below the smallest id in `tokens`, and so does its bias. A tied
    head is untied for this; if it must stay tied, nothing changes, and there is a warning. With no
    `tokens`, nothing happens.
    """
    import torch

    if not tokens:
        return
    if embeddings.is_tied(network):
        if embeddings.must_stay_tied(network):
            cause = f"Servers expect a {network.config.model_type} model's head to be tied"
            warn_not_suppressed_in_weights(cause, tokens)
            return
        embeddings.untie(network)
    head = network.get_output_embeddings()
    with torch.no_grad():
        for matrix in (head.weight, getattr(head, "bias", None)):
            if matrix is not None:
                matrix[tokens] = matrix[: min(tokens)].mean(0, dtype=torch.float32).to(matrix)


def warn_not_suppressed_in_weights(cause: str, tokens: list[int]) -> None:
    """Warn that only `suppress_tokens`, which servers ignore, keeps `tokens` from being generated.

    `cause` starts the message, and says why the model's weights could not be changed instead.
    """
    warn(
        f"{cause}, so only `suppress_tokens` in generation_config.json keeps the model from "
        f"writing its {len(tokens):,} read-only tokens. Outside transformers, ban those ids with "
        "`logit_bias`."
    )
