"""`model merge`: fold an adapter into its base."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec

from tokenmill.core.errors import TokenmillError, require_choice
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import Flag, OutputFolder
from tokenmill.core.progress import warn
from tokenmill.model import embeddings, loading, saving
from tokenmill.model.adapters import load_merged, write_merged
from tokenmill.tokenizer.core import local_paths
from tokenmill.vocab.serving import Serving

Dtype = Literal["float32", "bfloat16", "float16"]


class Merged(msgspec.Struct):
    """What `merge` wrote.

    Attributes:
        output: The merged model's folder.
        base: The model into which the adapter was merged.
        parameters: The number of the merged model's parameters.
        rows: The rows of its embedding matrix.
        dtype: The type in which its weights are saved.
        serving: Which inference engines give its tokenizer the same ids.
    """

    output: str
    base: str
    parameters: int
    rows: int
    dtype: str
    serving: Serving | None = None

    def describe(self) -> str:
        """Return the summary as the command line prints it."""
        lines = [
            f"Wrote {self.output}: {self.parameters:,} parameters in {self.dtype}, "
            f"{self.rows:,} embedding rows, from the base {self.base}."
        ]
        if self.serving:
            lines += self.serving.lines()
        return "\n".join(lines)


@with_shared_help
def merge(
    adapter: str | Path,
    output: OutputFolder,
    *,
    base: Annotated[str | Path | None, Flag("MODEL")] = None,
    dtype: Dtype = "float32",
    overwrite: bool = False,
) -> Merged:
    """Merge an adapter into its base model, and write a plain model with the adapter's tokenizer.

    >>> merge("out/adapter", "out/merged", dtype="bfloat16").parameters

    Args:
        adapter: The output of `model train`.
        base: The base model. It is resized first if it lacks the adapter's new tokens. Default: the
            model that the adapter's configuration names.
        dtype: The type of the saved weights. `float32` is exact. The 16-bit types halve the size,
            but small updates are lost to rounding.
    """
    loading.require_training_libraries()
    require_choice("--dtype", dtype, get_args(Dtype))
    if not loading.is_adapter(adapter):
        raise TokenmillError(
            f"{adapter} has no {loading.ADAPTER_CONFIG}. Give the folder of a finished "
            "tokenmill model train; with --tune full, that is a whole model and needs no merge."
        )
    base = base or loading.base_of(adapter)
    out = saving.model_output(output, overwrite=overwrite)
    with out.open(inputs=local_paths(adapter, base)):
        network = _save_merged(adapter, base, out.staged, dtype)
        saving.keep_users_model_card(out)
        serving = saving.check_serving(out.staged)
        out.publish()
    return Merged(
        output=str(output),
        base=str(base),
        parameters=network.num_parameters(),
        rows=embeddings.row_count(network),
        dtype=dtype,
        serving=serving,
    )


def _save_merged(adapter: str | Path, base: str | Path, folder: Path, dtype: str) -> Any:
    """Write the merged model in `folder`, and return a network that has its shapes.

    `dtype` is torch's name for the type of the saved weights, such as `bfloat16`.

    If the adapter changes quantized weights, the whole base is loaded, in the hope that
    transformers dequantizes it, as it does FP8 on a CPU. Otherwise that is an error.
    """
    import torch

    from tokenmill.model.stored.model import QuantizedWeight

    try:
        return write_merged(adapter, base, folder, dtype)
    except QuantizedWeight as refusal:
        try:
            network, tokenizer = load_merged(adapter, base)
        except TokenmillError as error:
            raise refusal from error
        if getattr(network, "is_quantized", False):
            raise
    warn(
        f"{base} is quantized, so the merged model has only the dequantized weights that "
        "transformers loads. To keep everything, give --base the model from before quantization."
    )
    saving.save_model(network.to(getattr(torch, dtype)), tokenizer, folder)
    return network
