"""Prove, before training, that PEFT can load the adapter that the run will save."""

import tempfile
import warnings
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.trainable_tokens import TrainableTokensLayer

from tokenmill.core.errors import TokenmillError
from tokenmill.model import embeddings
from tokenmill.model.architectures import Architecture, has_own_forward

# As a share of the output. bf16 has 8 bits of precision.
_LARGEST_ROUNDING_ERROR = 0.02


def require_reloadable(adapted: Any) -> None:
    """Save the `PeftModel` `adapted` in a temporary folder, and load it again with plain PEFT.

    Raises unless that gives the same trainable weights, under the same names, and PEFT computes
    with them as the merged model will. Call it before the first step. The adapter is loaded on a
    skeleton of its base, so the check takes little memory. It changes neither `adapted` nor the
    state of the random number generator.
    """
    base = adapted.get_base_model()
    _require_token_rows_change_nothing_else(base)
    _require_tied_head_follows_rows(base)
    try:
        with (
            # Not in the output, since safetensors cannot load from a path that is not UTF-8.
            tempfile.TemporaryDirectory() as folder,
            torch.random.fork_rng(devices=[]),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            # PEFT may add copies of the base's matrices, for which a skeleton has no room.
            adapted.save_pretrained(folder, save_embedding_layers=False)
            skeleton = Architecture(type(base), base.config).skeleton()
            reloaded = PeftModel.from_pretrained(
                skeleton, folder, is_trainable=True, torch_device="cpu"
            )
    except (ValueError, KeyError, TypeError, RuntimeError, AttributeError) as error:
        raise _refusal(base, " ".join(str(error).split())[:300]) from error

    expected = _trainable_weights(adapted)
    found = _trainable_weights(reloaded)
    for name in sorted(expected.keys() | found.keys()):
        if name not in expected or name not in found or not found[name].equal(expected[name]):
            raise _refusal(base, f"{name} does not come back as it was saved.")


def _require_token_rows_change_nothing_else(network: Any) -> None:
    """Raise if PEFT's untrained token rows already change the output of an embedding or a head.

    PEFT replaces such a module's `forward`, and so drops any normalization or scaling in it.

    `network` is a transformers model with PEFT's layers in it, before any training step.
    """
    generator = torch.Generator().manual_seed(0)
    for layer in network.modules():
        if not isinstance(layer, TrainableTokensLayer):
            continue
        module = layer.get_base_layer()
        if not has_own_forward(module):
            continue
        if isinstance(module, torch.nn.Embedding):
            sample = torch.tensor([layer.token_indices["default"][:1]])
        else:
            sample = torch.randn(1, module.in_features, generator=generator).to(module.weight)
        with torch.no_grad():
            expected = module(sample).float()
            actual = TrainableTokensLayer.forward(layer, sample).float()
        if (actual - expected).norm() > _LARGEST_ROUNDING_ERROR * expected.norm():
            raise TokenmillError(
                f"PEFT cannot train individual embedding rows of a {network.config.model_type} "
                f"model's {type(module).__name__}, because it skips part of that layer. Use --tune "
                "embeddings."
            )


def _require_tied_head_follows_rows(network: Any) -> None:
    """Raise if PEFT trains token rows in the input embeddings, but not in a head tied to them.

    The head would keep its old rows in training, and get the new ones in the merged model.
    `network` is a transformers model with PEFT's layers in it.
    """
    input_rows = embeddings.trainable_tokens_layer(network.get_input_embeddings())
    head = network.get_output_embeddings()
    if input_rows is None or embeddings.trainable_tokens_layer(head) is not None:
        return
    if head.weight is input_rows.get_base_layer().weight:
        raise TokenmillError(
            f"PEFT cannot train individual embedding rows of a {network.config.model_type} model, "
            "because it does not see that the head is tied to the embeddings. Use --tune full."
        )


def _trainable_weights(network: Any) -> dict[str, Any]:
    parameters = network.named_parameters()
    return {name: each.detach().cpu().float() for name, each in parameters if each.requires_grad}


def _refusal(base: Any, cause: str) -> TokenmillError:
    return TokenmillError(
        f"PEFT could not load this {base.config.model_type} model's adapter after training, so "
        f"training did not start: {cause}\nUse --tune full, which needs no adapter."
    )
