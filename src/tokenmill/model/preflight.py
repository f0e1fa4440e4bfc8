"""Checks that a model suits a dataset and a device, made before any long work starts."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import log
from tokenmill.dataset.reader import Dataset
from tokenmill.model import sharding
from tokenmill.model.loading import context_length
from tokenmill.model.recipe import enable_gradient_checkpointing
from tokenmill.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.model.layouts import Layout

_GIB = 2**30
# A gradient this much smaller than another is only a kernel's rounding error.
_NEGLIGIBLE_SHARE = 1e-3


def require_same_ids(tokenizer: Tokenizer, model: str | Path, dataset: Dataset) -> None:
    """Raise unless the dataset's ids mean the same to `model`, whose tokenizer is `tokenizer`.

    `tokenizer` may have added tokens after all of the dataset's, but none that `tokenizer extend`
    learnt. `model` is only named in the message.
    """
    dataset_tokenizer = dataset.load_tokenizer()
    if not tokenizer.has_ids_of(dataset_tokenizer):
        raise TokenmillError(
            f"{dataset.folder} was made with another tokenizer ({dataset_tokenizer.vocab_size:,} "
            f"tokens) than that of {model} ({tokenizer.vocab_size:,} tokens). Rebuild it with "
            f"-t {model}, or, if its tokenizer extends the model's, run: tokenmill model resize "
            f"{model} -t {dataset.folder / 'tokenizer'} -o DIR"
        )


def require_rows_fit_context(network: Any, model: str | Path, dataset: Dataset) -> None:
    """Raise if the dataset's rows are longer than the context of `network`, loaded from `model`.

    It compares the dataset's `seq_len`, however short its documents are. A model that states no
    limit always passes.
    """
    context = context_length(network)
    if context and dataset.seq_len > context:
        raise TokenmillError(
            f"The dataset's rows have {dataset.seq_len:,} tokens, and {model} takes {context:,}. "
            f"Run: tokenmill repack DATASET -o DIR --seq-len {context}"
        )


def require_causal_text_model(network: Any, new_ids: Sequence[int] = ()) -> None:
    """Raise unless `network` runs on text, cannot see ahead, and reads and writes its `new_ids`.

    `new_ids` are the tokens added to its vocabulary. Only the last is tried: it must affect a
    prediction as an input, and have a logit in the output.

    It runs three tokens forward and backward, on the network's device. The gradient shows exactly
    which tokens a prediction depends on. The network is left in eval mode.
    """
    import torch

    from tokenmill.model.gradient_probe import token_influence

    family = network.config.model_type
    middle_id = new_ids[-1] if new_ids else 2
    ids = torch.tensor([[1, middle_id, 3]], device=network.device)
    try:
        influence, logits = token_influence(network, {"input_ids": ids, "use_cache": False}, 1)
    except torch.OutOfMemoryError:
        raise
    except (ValueError, TypeError, RuntimeError, AttributeError, IndexError) as error:
        raise TokenmillError(
            f"A {family} model cannot be trained on text alone: {error}\n"
            "Give a causal language model."
        ) from error

    if logits.shape[:-1] != ids.shape:
        raise TokenmillError(
            f"A {family} model does not predict the next token at each position of a text. "
            "Give a causal language model."
        )
    on_first, on_middle, on_last = influence
    if on_last > _NEGLIGIBLE_SHARE * (on_first + on_middle):
        raise TokenmillError(
            f"This {family} model sees the tokens that it is to predict, so its loss would mean "
            "nothing. Give a causal language model."
        )
    if new_ids and (on_middle == 0 or logits.shape[-1] <= middle_id):
        raise TokenmillError(
            f"A {family} model does not treat ids beyond its own vocabulary as text, so it cannot "
            "learn new tokens. Train the model from before resizing, with its own tokenizer."
        )


def probe_before_training(
    network: Any,
    arguments: Any,
    seq_len: int,
    *,
    may_enable_checkpointing: bool,
    packed: bool = True,
    new_ids: Sequence[int] = (),
) -> "Layout":
    """Move `network` to its device, try it on a few tokens, and return the layout for its batches.

    It raises unless the model is causal, and can learn its added tokens `new_ids`. Under DeepSpeed
    or FSDP, the model may not fit one device, so it is neither moved nor tried.

    Args:
        network: The model to train, with its loss installed.
        arguments: transformers' `TrainingArguments`.
        seq_len: The tokens in each row of the dataset.
        may_enable_checkpointing: Turn gradient checkpointing on in `arguments`, if a step would
            hardly fit without it.
        packed: Whether a row may hold several documents.
        new_ids: The tokens that the pretrained model never saw.
    """
    import torch

    from tokenmill.model.layouts import choose_layout

    if sharding.is_managed(arguments):
        return choose_layout(network, packed=packed, can_run=False)
    device = network.to(arguments.device).device
    with torch.autocast(device.type, torch.bfloat16, enabled=arguments.bf16):
        require_causal_text_model(network, new_ids)
        layout = choose_layout(network, packed=packed, can_run=True)
        if may_enable_checkpointing and network.supports_gradient_checkpointing:
            _checkpoint_if_tight(network, arguments, seq_len, layout)
    return layout


def _checkpoint_if_tight(network: Any, arguments: Any, seq_len: int, layout: "Layout") -> None:
    """Turn gradient checkpointing on in `arguments` if a step would hardly fit on the device.

    `network` must be on that device, with its loss installed. It is run to measure its memory, and
    left in training mode. `seq_len` is the tokens in a row, and `layout` how batches are arranged.
    """
    from tokenmill.model import memory, unpacking
    from tokenmill.model.layouts import Layout

    tokens = arguments.per_device_train_batch_size * seq_len
    if layout is Layout.UNPACKED:
        tokens = int(tokens * unpacking.MOST_GROWTH)
    row_tokens = tokens if layout is Layout.FLATTENED else seq_len
    needed = memory.step_bytes(network, tokens, row_tokens, packed=layout is not Layout.UNPACKED)
    available = memory.device_bytes(network.device)
    if memory.is_tight(needed, available):
        log.info(
            "A training step would need %.0f GiB of the %.0f GiB available, so gradient "
            "checkpointing is on.",
            needed / _GIB,
            available / _GIB,
        )
        enable_gradient_checkpointing(arguments)
