"""Merge a PEFT adapter into its base model, either in memory or as the base is copied.

The base may be the model from before `resize` or `distill`. The adapter carries its tokenizer and
its new rows, so the base's matrices are first given the shape that they had in training.
"""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill.core.errors import TokenmillError
from tokenmill.model import embeddings, loading, read_only, token_tensors
from tokenmill.model.architectures import Architecture, architectures_for, is_placeholder
from tokenmill.model.metadata import read_model_metadata
from tokenmill.model.new_tokens import require_extends
from tokenmill.model.tuning import ignore_peft_tying_warning
from tokenmill.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.model.stored.model import StoredModel
    from tokenmill.model.stored.writing import Edits

# The name of a weight in an adapter's file. The group is the module that it belongs to.
_ADAPTER_WEIGHT = re.compile(
    r"base_model\.model\.(.+?)(?:\.base_layer)*\.(?:lora_|token_adapter|trainable_tokens_)"
)


def load_merged(adapter: str | Path, base: str | Path) -> tuple[Any, Tokenizer]:
    """Load the model `base`, merge the PEFT `adapter` into it, and return (model, tokenizer).

    The model is a plain transformers model, in float32 on the CPU, and no file is written. The
    tokenizer is the adapter's if it has one, and the embeddings grow to fit it. Tokens that the
    adapter was trained only to read are suppressed, so that the model does not generate them.
    """
    network = loading.load_network(base, "float32", architecture=_architecture(adapter, base))
    adapted, tokenizer = _attach(adapter, base, network)
    _merge_and_unload(adapter, adapted, tokenizer)
    return network, tokenizer


def write_merged(adapter: str | Path, base: str | Path, folder: Path, dtype: str) -> Any:
    """Write the model that `load_merged` gives into `folder`, holding one layer at a time.

    `dtype` is torch's name for the type of the saved weights. The returned network has the merged
    model's shapes, but cannot be run. Raises `QuantizedWeight`, before it writes anything, if a
    weight that must change is quantized.
    """
    import torch

    from tokenmill.model.stored.model import StoredModel
    from tokenmill.model.stored.writing import write_model

    stored = StoredModel(base, architecture=_architecture(adapter, base), dtype=torch.float32)
    if _reads_base_weights(adapter):
        for parameter in filter(is_placeholder, stored.network.parameters()):
            stored.load(parameter)
    adapted, tokenizer = _attach(adapter, base, stored.network)
    edits = _postpone_merges(adapter, adapted, stored)
    _merge_and_unload(adapter, adapted, tokenizer)
    change = "`model merge` merged a fine-tuned adapter into the weights."
    write_model(stored, tokenizer, folder, change=change, dtype=dtype, edits=edits)
    return stored.network


def _architecture(adapter: str | Path, base: str | Path) -> Architecture | None:
    """Return the class of `base` whose module names `adapter` uses, or None for the default.

    An adapter for a multimodal model may have been trained on its language model alone. The result
    is None if `base` can be loaded in only one way, or if no way has all the adapted modules.
    """
    candidates = architectures_for(loading.load_config(base))
    if len(candidates) == 1:
        return None
    adapted_modules = _adapted_modules(adapter)
    for candidate in candidates:
        if adapted_modules <= dict(candidate.on_meta_device().named_modules()).keys():
            return candidate
    return None


def _attach(adapter: str | Path, base: str | Path, network: Any) -> tuple[Any, Tokenizer]:
    """Load `adapter` on `network`, in place, and return the `PeftModel` and its tokenizer.

    `network` was loaded from `base`, from which the base's tokenizer is read too. The network first
    gets the rows and the tying that it had in training. Raises if the adapter lacks weights for any
    layer that its config adapts.
    """
    from peft import PeftConfig, PeftModel

    base_tokenizer = loading.load_tokenizer(base)
    tokenizer = _adapter_tokenizer(adapter, base_tokenizer)
    if tokenizer.vocab_size > base_tokenizer.vocab_size:
        embeddings.add_rows(network, base_tokenizer, tokenizer)
    with loading.explain_load_errors(adapter), ignore_peft_tying_warning():
        if embeddings.is_tied(network) and _trains_head_rows(adapter, network):
            embeddings.untie(network)  # `resize --start ends` did so between base and training.
        stored_rows = _stored_embedding_rows(adapter, network)
        if stored_rows > embeddings.row_count(network):
            token_tensors.grow(network, stored_rows)
        config = PeftConfig.from_pretrained(str(adapter))
        _spell_out_targets(config, adapter, network)
        # PEFT would leave those layers unchanged, and the merged model would look fine.
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            adapted = PeftModel.from_pretrained(
                network, str(adapter), config=config, torch_device="cpu"
            )
        except UserWarning as warning:
            raise TokenmillError(
                f"The weights in {adapter} do not match the layers of {base}. Give --base the "
                "model on which the adapter was trained."
            ) from warning
    return adapted, tokenizer


def _merge_and_unload(adapter: str | Path, adapted: Any, tokenizer: Tokenizer) -> None:
    """Merge the `PeftModel` `adapted` into its base, in place, with the folder's metadata.

    The folder is `adapter`, and `tokenizer` is the merged model's. The tokens that the adapter only
    reads are suppressed, which may untie the head. `adapted` cannot be used afterwards.
    """
    with loading.explain_load_errors(adapter), ignore_peft_tying_warning():
        merged = adapted.merge_and_unload(safe_merge=True)
    _reconcile_tying(merged)
    metadata = read_model_metadata(adapter)
    metadata.store_in_network(merged, tokenizer)
    read_only.suppress_in_weights(merged, metadata.read_only)


def _postpone_merges(adapter: str | Path, adapted: Any, stored: "StoredModel") -> "Edits":
    """Keep PEFT from merging the layers of `adapted` whose base weights are not loaded.

    The result maps each of those base layers to the functions that merge into it later. `adapter`
    is named in their errors.

    Raises `QuantizedWeight` if `stored`, the base model, has one of those weights in a quantized
    form.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    def merge_later(merge: Callable[..., None]) -> None:
        with loading.explain_load_errors(adapter):
            merge(safe_merge=True)

    edits: dict[Any, list[Callable[[], None]]] = defaultdict(list)
    for layer in adapted.modules():
        if not isinstance(layer, BaseTunerLayer):
            continue
        base_layer = layer.get_base_layer()
        matrices = list(filter(is_placeholder, base_layer.parameters()))
        for matrix in matrices:
            stored.require_unquantized(matrix)
        if matrices:
            edits[base_layer].append(partial(merge_later, layer.merge))
            layer.merge = lambda *args, **kwargs: None
    return edits


def _reads_base_weights(adapter: str | Path) -> bool:
    """Return True if PEFT may need the base's weights to load `adapter`, as it does for PiSSA."""
    config = _read_config(adapter)
    if config["peft_type"] not in ("LORA", "TRAINABLE_TOKENS"):
        return True
    return config.get("init_lora_weights", True) not in (True, False, "gaussian")


def _spell_out_targets(config: Any, adapter: str | Path, network: Any) -> None:
    """Set a LoRA config's `target_modules` to the full names of the layers that `adapter` holds.

    PEFT saves short names such as `down_proj`, and on loading takes them to mean a mixture's routed
    experts too.

    `config` changes in place, and only if `network` is a mixture of experts. Nothing changes if it
    sets `target_parameters`, or if the adapter has LoRA weights for anything but the network's
    linear layers.
    """
    if config.peft_type != "LORA" or config.target_parameters:
        return
    names = _adapted_modules(adapter, containing=".lora_")
    modules = dict(network.named_modules())
    has_experts = any(name.endswith(".experts") for name in modules)
    if has_experts and all(hasattr(modules.get(name), "in_features") for name in names):
        config.target_modules = names


def _adapted_modules(adapter: str | Path, containing: str = "") -> set[str]:
    """Return the dotted names of the base's modules with LoRA weights or token rows in `adapter`.

    Only weights whose names have the text `containing` count.
    """
    from safetensors import safe_open

    with (
        loading.explain_load_errors(adapter),
        safe_open(Path(adapter, loading.ADAPTER_WEIGHTS), "pt") as weights,
    ):
        names = weights.keys()
    matches = (_ADAPTER_WEIGHT.match(name) for name in names if containing in name)
    return {match[1] for match in matches if match}


def _read_config(adapter: str | Path) -> dict[str, Any]:
    with loading.explain_load_errors(adapter):
        return dict(json.loads(Path(adapter, loading.ADAPTER_CONFIG).read_bytes()))


def _adapter_tokenizer(adapter: str | Path, base_tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer in the adapter's folder, or `base_tokenizer` if it has none.

    Raises if the adapter's tokenizer gives any of the base's ids another meaning.

    If the adapter's is merely the base's without its last tokens, `base_tokenizer` is returned.
    """
    if not any(Path(adapter).glob("tokenizer*")):
        return base_tokenizer
    tokenizer = Tokenizer.load(adapter)
    # An adapter of release 7f576cd may lack tokens that only the base's other files declare.
    if tokenizer.vocab_size < base_tokenizer.vocab_size and base_tokenizer.has_ids_of(tokenizer):
        return base_tokenizer
    require_extends(base_tokenizer, tokenizer)
    return tokenizer


def _reconcile_tying(network: Any) -> None:
    """Make the tying of the head and the input embeddings agree with their values, in place.

    This applies only if the config has `tie_word_embeddings`. Equal matrices then share one weight.
    If a merge has made them differ, the config is marked untied, so that both are saved.
    """
    if not getattr(network.config, "tie_word_embeddings", False):
        return
    embedding = network.get_input_embeddings()
    head = network.get_output_embeddings()
    if embedding.weight.equal(head.weight):
        head.weight = embedding.weight
    else:
        embeddings.untie(network)


def _stored_embedding_rows(adapter: str | Path, network: Any) -> int:
    """Return the row count of the embedding matrix in the folder `adapter`, or 0 if it has none.

    That matrix may be padded beyond the vocabulary. `network` is the loaded base model, and is used
    only to find the name of the embedding module.
    """
    from safetensors import safe_open

    suffix = embeddings.module_name(network, network.get_input_embeddings()) + ".weight"
    with safe_open(Path(adapter, loading.ADAPTER_WEIGHTS), "pt") as weights:
        names = weights.keys()
        matrices = (name for name in names if name.replace(".base_layer", "").endswith(suffix))
        return max((weights.get_slice(name).get_shape()[0] for name in matrices), default=0)


def _trains_head_rows(adapter: str | Path, network: Any) -> bool:
    """Return True if the PEFT config in the folder `adapter` trains token rows of the output head.

    The adapter was then trained with an untied head. `network` is the loaded base model, and is
    used only to find the head's module name.
    """
    config = _read_config(adapter)
    if config["peft_type"] == "TRAINABLE_TOKENS":
        modules = config.get("target_modules")
    else:
        modules = config.get("trainable_token_indices")
    return embeddings.module_name(network, network.get_output_embeddings()) in (modules or ())
