"""Choose the weights that training changes, and wrap a model in PEFT's adapters for them."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

from tokenmill.core.errors import TokenmillError
from tokenmill.model import embeddings, token_tensors
from tokenmill.model.architectures import is_causal_lm_class

# Which weights train; see the `tune` parameter of `train`.
Tune = Literal["lora", "rows", "embeddings", "full"]


class LoraSettings(NamedTuple):
    """LoRA's hyperparameters. Its updates are scaled by `alpha / rank`."""

    rank: int
    alpha: float
    dropout: float


def make_trainable(
    network: Any,
    tune: Tune,
    new_ids: Sequence[int],
    lora: LoraSettings,
    *,
    writes_new_tokens: bool = True,
    base_revision: str | None = None,
) -> Any:
    """Freeze all of `network` but what `tune` names, in place, and return the module to train.

    That is `network` itself for `full`, and otherwise a `PeftModel` around it, whose trainable
    weights are float32.

    Raises `TokenmillError` if PEFT cannot adapt the model, or for `rows` without any `new_ids`.

    Args:
        network: A transformers causal language model.
        tune: `rows` trains the embedding rows of `new_ids`, `lora` those and LoRA, `embeddings` all
            rows and LoRA, and `full` every weight that text reaches.
        new_ids: The sorted ids of the tokens that the model has yet to learn: added or untrained.
        lora: LoRA's rank, alpha and dropout.
        writes_new_tokens: If False, `lora` and `rows` leave an untied output head frozen.
        base_revision: The hub revision of `network`, for an adapter to record.
    """
    from tokenmill.model.lora_targets import non_text_modules

    if tune == "full":
        for module in non_text_modules(network).values():
            module.requires_grad_(False)
        return network
    from peft import get_peft_model

    embedding_modules = [network.get_input_embeddings(), *token_tensors.extra_embeddings(network)]
    embedding_names = [embeddings.module_name(network, each) for each in embedding_modules]
    try:
        config = _peft_config(network, tune, new_ids, lora, writes_new_tokens=writes_new_tokens)
        config.task_type = "CAUSAL_LM"
        requested = copy.deepcopy(config)
        with ignore_peft_tying_warning():
            adapted = get_peft_model(network, config, revision=base_revision)
    except (ValueError, TypeError, AttributeError) as error:
        raise TokenmillError(
            f"PEFT cannot adapt a {network.config.model_type} model: {error}\nUse --tune full."
        ) from error
    _keep_config_loadable(adapted.active_peft_config, requested, network)
    for parameter in adapted.parameters():
        if parameter.requires_grad:  # In bf16, most of an optimizer's steps round to nothing.
            parameter.data = parameter.data.float()
    for name in embedding_names:
        if layer := embeddings.trainable_tokens_layer(network.get_submodule(name)):
            layer.forward = partial(_look_up_rows, layer, new_ids)
    return adapted


def _keep_config_loadable(config: Any, requested: Any, network: Any) -> None:
    """Edit the PEFT `config` that an adapter will save, so that loading it gives the same model.

    `requested` is a copy of it from before PEFT applied it to `network`. Where PEFT's changes would
    break loading, `target_modules` and `modules_to_save` are restored from that copy. `task_type`
    is cleared if the model's class is not a causal language model's.
    """
    # PEFT shortens the names. On loading, `down_proj` would then mean the routed experts too. And
    # a multimodal model's adapter would load on its language model alone, with no effect.
    has_experts = any(".experts." in name for name, _ in network.named_parameters())
    if has_experts or not is_causal_lm_class(network):
        config.target_modules = sorted(requested.target_modules)
    # PEFT drops the name of a tied head, without which it would not tie GPT-2's again.
    if getattr(requested, "modules_to_save", None):
        config.modules_to_save = requested.modules_to_save
    # Without a task, PEFT records the model's class, and `AutoPeftModelForCausalLM` loads that.
    if not is_causal_lm_class(network):
        config.task_type = None


def _look_up_rows(layer: Any, row_ids: Sequence[int], ids: Any) -> Any:
    """Embed `ids` with PEFT's trainable tokens `layer`, which has the rows of `row_ids`.

    `row_ids` must be sorted. The result has the shape of `ids`, with a last axis of the embedding
    size. PEFT's own look-up copies the whole matrix, and makes a gradient of that size.
    """
    new_rows = layer.trainable_tokens_delta["default"]
    return embeddings.embed_with_new_rows(layer.get_base_layer(), ids, row_ids, new_rows)


@contextmanager
def ignore_peft_tying_warning() -> Iterator[None]:
    """Hide PEFT's warning that it cannot tie the new rows of a tied head. It ties them anyway."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*no implementation exists to tie the adapters")
        yield


def _peft_config(
    network: Any, tune: Tune, new_ids: Sequence[int], lora: LoraSettings, *, writes_new_tokens: bool
) -> Any:
    """Return PEFT's config for training `network` with a `tune` of `rows`, `lora` or `embeddings`.

    `rows` gives a `TrainableTokensConfig` for the embedding rows of `new_ids`, and raises if there
    are none. `lora` gives a `LoraConfig` that trains those rows too, and `embeddings` one that
    trains all rows. Without `writes_new_tokens`, the first two leave an untied head frozen.
    """
    from peft import LoraConfig, TrainableTokensConfig
    from transformers.pytorch_utils import Conv1D

    from tokenmill.model.lora_targets import lora_targets, reloadable_targets

    tied = embeddings.is_tied(network)
    matrices = [network.get_input_embeddings(), *token_tensors.extra_embeddings(network)]
    # PEFT makes a tied head follow the new input rows. With all rows, it looks for the head's name
    # to decide whether to tie, since it knows only some names for the input embeddings.
    if tune == "embeddings" or (writes_new_tokens and not tied):
        matrices.append(network.get_output_embeddings())
    matrix_names = [embeddings.module_name(network, module) for module in matrices]

    if tune == "rows":
        if not new_ids:
            raise TokenmillError(
                "--tune rows trains the embeddings of new tokens, and this model has none. Run "
                "tokenmill model resize first and build the dataset with its tokenizer, or use "
                "--tune lora."
            )
        return TrainableTokensConfig(target_modules=matrix_names, token_indices=list(new_ids))

    embedding_settings: dict[str, Any] = {}
    if tune == "embeddings":
        embedding_settings = {"modules_to_save": matrix_names, "ensure_weight_tying": tied}
    elif new_ids:
        indices = {name: list(new_ids) for name in matrix_names}
        embedding_settings = {"trainable_token_indices": indices}
    return LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=reloadable_targets(network, lora_targets(network)),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
        **embedding_settings,
    )
