"""Save the result of `train --tune full`: its base's folder, with the trained weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn
from tokenmill.model import read_only, saving
from tokenmill.model.metadata import ModelMetadata
from tokenmill.model.stored.model import StoredModel
from tokenmill.model.stored.writing import write_model
from tokenmill.tokenizer import Tokenizer


def save_fully_tuned(
    base: str | Path,
    network: Any,
    gathered_weights: Mapping[str, Any] | None,
    *,
    tokenizer: Tokenizer,
    metadata: ModelMetadata,
    folder: Path,
) -> None:
    """Write a copy of the model `base` in `folder`, with the weights of the trained `network`.

    If `base` is quantized, can no longer be read, or does not match the weights, transformers saves
    `network` instead, and a warning says so. Only then does `network` change: it gets `metadata`,
    and its head may be untied and edited to suppress the read-only tokens. `gathered_weights` is
    the whole state dict if `network` is sharded.

    `tokenizer` and `metadata` are saved with it. `folder` must be empty. Call it in one process
    only.
    """
    try:
        stored = StoredModel(base)
        if stored.is_quantized:
            raise TokenmillError(f"{base} is quantized.")
        stored.assign(gathered_weights or network.state_dict())
    except TokenmillError as error:
        warn(
            "Only the trained model is saved. Any extra tensors and files of the base model are "
            f"not copied. {error}"
        )
        _save_alone(network, gathered_weights, tokenizer, metadata, folder)
        return
    metadata.store_in_network(stored.network, tokenizer)
    read_only.suppress_in_weights(stored.network, metadata.read_only)
    trained_dtype = stored.network.get_input_embeddings().weight.dtype
    write_model(
        stored,
        tokenizer,
        folder,
        change="`model train --tune full` fine-tuned the weights.",
        dtype=str(trained_dtype).removeprefix("torch."),
    )


def _save_alone(
    network: Any,
    gathered_weights: Mapping[str, Any] | None,
    tokenizer: Tokenizer,
    metadata: ModelMetadata,
    folder: Path,
) -> None:
    """Save `network` as transformers does, which needs nothing from its base's folder.

    `gathered_weights` is the whole state dict if `network` is sharded, and otherwise None.
    `network` changes in place: it gets `metadata`, and its head suppresses the read-only tokens. A
    sharded head cannot, and a warning says so.
    """
    metadata.store_in_network(network, tokenizer)
    if gathered_weights is None:
        read_only.suppress_in_weights(network, metadata.read_only)
    elif metadata.read_only:
        read_only.warn_not_suppressed_in_weights("The weights were sharded", metadata.read_only)
    saving.save_model(network, tokenizer, folder, gathered_weights)
