"""`model resize`: fit a model to an extended tokenizer."""

from pathlib import Path
from typing import get_args

import msgspec

from tokenmill.core.errors import require_choice
from tokenmill.core.options import OutputFolder
from tokenmill.model import embeddings, loading
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import TokenizerSource, local_paths


class Resized(msgspec.Struct):
    """What `resize` wrote. The rows are those of the embedding matrix."""

    output: str
    new_tokens: int
    rows_before: int
    rows_after: int
    tied: bool

    def describe(self) -> str:
        return (
            f"Wrote {self.output}: {self.new_tokens:,} new tokens, {self.rows_before:,} -> "
            f"{self.rows_after:,} rows, head {'tied' if self.tied else 'untied'}."
        )


def resize(
    model: str | Path,
    tokenizer: TokenizerSource,
    output: OutputFolder,
    *,
    start: embeddings.Start = "mean",
    overwrite: bool = False,
) -> Resized:
    """Give a causal model an embedding row for each token that a tokenizer adds to its own.

    >>> resize("HuggingFaceTB/SmolLM2-135M", "out/smol-asm", "out/resized").new_tokens

    Args:
        model: A causal model's hub name or folder.
        tokenizer: An extension of the model's tokenizer, which the new model carries.
        output: The folder to write.
        start: With `mean`, a new row is the mean of the rows of the tokens that it replaces. `last`
            moves an input row half way to the last of those, and an untied output row half way to
            the first. `ends` is the same, but first unties a tied head.
        overwrite: Replace the output of a different run, once the new one is whole.
    """
    loading.require_training_libraries()
    require_choice("--start", start, get_args(embeddings.Start))
    out = loading.model_output(output, overwrite=overwrite)
    base, extended = loading.load_tokenizer(model), Tokenizer.load(tokenizer)
    embeddings.require_extends(base, extended)
    with out.open(inputs=local_paths(model, tokenizer)):
        network = loading.load_network(model, "auto")
        loading.require_rows_for(network, base, model, added_too=False)
        rows_before = network.get_input_embeddings().weight.shape[0]
        embeddings.add_rows(network, base, extended, start)
        loading.save_model(network, extended, out.staged)
        loading.check_serving(out.staged)
        out.publish()
    return Resized(
        output=str(output),
        new_tokens=extended.vocab_size - base.vocab_size,
        rows_before=rows_before,
        rows_after=network.get_input_embeddings().weight.shape[0],
        tied=embeddings.is_tied(network),
    )
