"""Choose the weights that training changes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from tokenmill.core.errors import TokenmillError
from tokenmill.model import embeddings

Tune = Literal["lora", "rows", "embeddings", "full"]


def make_trainable(
    network: Any,
    tune: Tune,
    new_rows: range,
    lora: tuple[int, float, float],
    *,
    writes_new_tokens: bool = True,
) -> Any:
    """The model with only what `tune` names left to train. `lora` is rank, alpha and dropout."""
    if tune == "full":
        for module in _other_senses(network).values():
            module.requires_grad_(False)
        return network
    from peft import LoraConfig, TrainableTokensConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    tied = embeddings.is_tied(network)
    matrices = [embeddings.name_of(network, network.get_input_embeddings())]
    # PEFT makes a tied head follow the input rows.
    if not tied and (writes_new_tokens or tune == "embeddings"):
        matrices.append(embeddings.name_of(network, network.get_output_embeddings()))
    if tune == "rows":
        if not new_rows:
            raise TokenmillError(
                "--tune rows trains the rows of new tokens, and this model has none. "
                "Run tokenmill model resize first, or use --tune lora."
            )
        config = TrainableTokensConfig(target_modules=matrices, token_indices=list(new_rows))
    else:
        of_rows: dict[str, Any] = {}
        if tune == "embeddings":
            of_rows = {"modules_to_save": matrices, "ensure_weight_tying": tied}
        elif new_rows:
            of_rows = {"trainable_token_indices": {name: list(new_rows) for name in matrices}}
        config = LoraConfig(
            r=lora[0],
            lora_alpha=lora[1],
            lora_dropout=lora[2],
            target_modules=_lora_targets(network),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
            **of_rows,
        )
    config.task_type = "CAUSAL_LM"
    with no_warning_of_tied_rows():
        adapted = get_peft_model(network, config)
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # In bf16, most of an optimizer's steps round to nothing.
            parameter.data = parameter.data.float()
    if rows := embeddings.trainable_rows(adapted.get_input_embeddings()):
        # PEFT's own look-up copies the whole matrix, and makes a gradient of that size.
        rows.forward = lambda ids: embeddings.look_up(
            rows.get_base_layer(), ids, new_rows.start, rows.trainable_tokens_delta["default"]
        )
    return adapted


@contextmanager
def no_warning_of_tied_rows() -> Iterator[None]:
    """PEFT says that it cannot tie the new rows of a tied head, and then does."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no implementation exists to tie the adapters")
        yield


def _lora_targets(network: Any) -> str | list[str]:
    """The language model's linear layers, without the routed experts of a mixture."""
    import torch
    from transformers.pytorch_utils import Conv1D

    others = tuple(f"{name}." for name in _other_senses(network))
    if not others and not any(".experts." in name for name, _ in network.named_parameters()):
        return "all-linear"
    return [
        name
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not network.get_output_embeddings()
        and not f"{name}.".startswith(others)
        and ".experts." not in name
    ]


def _other_senses(network: Any) -> dict[str, Any]:
    """A multimodal model's towers and projectors, by name. Text gives them no gradient."""
    if network.config.get_text_config() is network.config:
        return {}
    kept = [network.get_decoder(), network.get_output_embeddings(), network.get_input_embeddings()]
    paths = [f"{embeddings.name_of(network, module)}." for module in kept]
    return {
        name: module
        for name, module in network.named_modules()
        if name and not any(p.startswith(f"{name}.") or f"{name}.".startswith(p) for p in paths)
    }
