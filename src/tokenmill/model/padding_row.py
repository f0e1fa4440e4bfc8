"""Refuse to train the padding token's row where transformers would erase it on loading."""

from collections.abc import Sequence
from typing import Any

import torch

from tokenmill.core.errors import TokenmillError
from tokenmill.model import embeddings


def require_padding_row_kept(
    network: Any, row_ids: Sequence[int], *, trains_all_rows: bool
) -> None:
    """Raise if a run would train the padding token's row, and loading the result would zero it.

    Args:
        network: A transformers model without PEFT's layers. It does not change.
        row_ids: The new and untrained tokens, whose rows the run trains.
        trains_all_rows: Whether the run trains the whole embedding matrix. The padding row then
            gets a gradient only through a tied head.
    """
    padding_id = network.get_input_embeddings().padding_idx
    if padding_id is None:
        return
    is_trained = embeddings.is_tied(network) if trains_all_rows else padding_id in row_ids
    if is_trained and _loading_zeroes_padding_row(network):
        raise TokenmillError(
            f"This run would train the embedding of the padding token (id {padding_id}), which "
            f"transformers erases whenever it loads a {network.config.model_type} model. Set "
            "pad_token_id to null in the model's config.json."
        )


def _loading_zeroes_padding_row(network: Any) -> bool:
    """Return True if the model's initializer zeroes the padding row of embeddings that are loaded.

    transformers runs it after loading, and it should skip the weights that are marked as loaded.
    """
    trial = torch.nn.Embedding.from_pretrained(torch.ones(2, 2), padding_idx=0)
    trial.weight._is_hf_initialized = True
    network._init_weights(trial)
    return not trial.weight[0].any()
