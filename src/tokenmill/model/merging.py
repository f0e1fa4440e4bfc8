"""`model merge`: fold an adapter into its base."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec

from tokenmill.core.errors import TokenmillError, require_choice
from tokenmill.core.options import Flag, OutputFolder
from tokenmill.model import embeddings, loading, read_only
from tokenmill.model.notes import notes_of
from tokenmill.model.tuning import no_warning_of_tied_rows
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import local_paths
from tokenmill.vocab.serving import Serving

Dtype = Literal["float32", "bfloat16", "float16"]


class Merged(msgspec.Struct):
    """What `merge` wrote. `rows` are those of the embedding matrix."""

    output: str
    base: str
    parameters: int
    rows: int
    dtype: str
    serving: Serving | None = None

    def describe(self) -> str:
        wrote = (
            f"Wrote {self.output}: {self.parameters:,} parameters in {self.dtype}, "
            f"{self.rows:,} embedding rows, from the base {self.base}."
        )
        return "\n".join([wrote, *(self.serving.lines() if self.serving else [])])


def merge(
    adapter: str | Path,
    output: OutputFolder,
    *,
    base: Annotated[str | Path | None, Flag("MODEL")] = None,
    dtype: Dtype = "float32",
    overwrite: bool = False,
) -> Merged:
    """Fold an adapter into its base: a plain safetensors model, with the adapter's tokenizer.

    >>> merge("out/adapter", "out/merged", dtype="bfloat16").parameters

    Args:
        adapter: The output of `model train`.
        output: The folder to write.
        base: Default: the model that the adapter names. One with too few rows is resized first.
        dtype: The default is exact; 16 bits halve the size, and round small updates away.
        overwrite: Replace the output of a different run, once the new one is whole.
    """
    loading.require_training_libraries()
    require_choice("--dtype", dtype, get_args(Dtype))
    if not loading.is_adapter(adapter):
        raise TokenmillError(
            f"{adapter} has no {loading.ADAPTER_CONFIG}. Give the folder of a finished "
            "tokenmill model train; with --tune full, that is a whole model and needs no merge."
        )
    import torch

    base = base or loading.base_of(adapter)
    with loading.model_output(output, overwrite=overwrite).open(
        inputs=local_paths(adapter, base)
    ) as out:
        network, tokenizer = _load_merged(adapter, base)
        loading.save_model(network.to(getattr(torch, dtype)), tokenizer, out.staged)
        serving = loading.check_serving(out.staged)
        out.publish()
    row_count = network.get_input_embeddings().weight.shape[0]
    return Merged(str(output), str(base), network.num_parameters(), row_count, dtype, serving)


def load_for_inference(model: str | Path, precision: str) -> tuple[Any, Tokenizer]:
    """A model, or an adapter merged in memory, on the best device there is."""
    loading.require_training_libraries()
    import torch

    dtype = "bfloat16" if loading.use_bf16(precision) else "float32"
    if loading.is_adapter(model):
        network, tokenizer = _load_merged(model, loading.base_of(model))
        for parameter in network.parameters():  # Not buffers: rotary frequencies need all 32 bits.
            parameter.data = parameter.data.to(getattr(torch, dtype))
    else:
        tokenizer, network = loading.load_tokenizer(model), loading.load_network(model, dtype)
        loading.require_rows_for(network, tokenizer, model, added_too=False)
    return network.to(loading.best_device()).eval(), tokenizer


def _load_merged(adapter: str | Path, base: str | Path) -> tuple[Any, Tokenizer]:
    from peft import PeftModel

    tokenizer = original = loading.load_tokenizer(base)
    if any(Path(adapter).glob("tokenizer*")):
        tokenizer = Tokenizer.load(adapter)
        # An adapter of release 7f576cd may lack tokens that only the base's other files declare.
        if tokenizer.vocab_size < original.vocab_size and original.has_ids_of(tokenizer):
            tokenizer = original
        embeddings.require_extends(original, tokenizer)
    network = loading.load_network(base, "float32")
    if tokenizer.vocab_size > original.vocab_size:
        embeddings.add_rows(network, original, tokenizer)
    with loading.explained(adapter), no_warning_of_tied_rows():
        if embeddings.is_tied(network) and _has_rows_for_the_head(adapter, network):
            embeddings.untie(network)  # As `resize --start ends` had, after this base.
        embeddings.grow(network, _stored_rows(adapter, network))
        merged = PeftModel.from_pretrained(network, str(adapter)).merge_and_unload(safe_merge=True)
    # Saving keeps only one of two matrices that the configuration calls tied.
    inputs, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    if getattr(merged.config, "tie_word_embeddings", False):
        if inputs.weight.equal(head.weight):
            head.weight = inputs.weight
        else:
            embeddings.untie(merged)
    notes = notes_of(adapter)
    notes.put_in(merged, tokenizer)
    read_only.silence(merged, notes.read_only)
    return merged, tokenizer


def _stored_rows(adapter: str | Path, network: Any) -> int:
    """The height of the embedding matrix in the adapter, which may be padded; 0 if it has none."""
    from safetensors import safe_open

    suffix = embeddings.name_of(network, network.get_input_embeddings()) + ".weight"
    with safe_open(Path(adapter, "adapter_model.safetensors"), "pt") as weights:
        names = weights.keys()
        stored = (name for name in names if name.replace(".base_layer", "").endswith(suffix))
        return max((weights.get_slice(name).get_shape()[0] for name in stored), default=0)


def _has_rows_for_the_head(adapter: str | Path, network: Any) -> bool:
    config = json.loads(Path(adapter, loading.ADAPTER_CONFIG).read_bytes())
    rows = config["peft_type"] == "TRAINABLE_TOKENS"
    matrices = config.get("target_modules" if rows else "trainable_token_indices") or ()
    return embeddings.name_of(network, network.get_output_embeddings()) in matrices
