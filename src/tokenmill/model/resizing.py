"""`model resize`: fit a model to an extended tokenizer."""

from pathlib import Path
from typing import get_args

import msgspec

from tokenmill.core.errors import require_choice
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import OutputFolder
from tokenmill.model import embeddings, loading, saving
from tokenmill.model.new_tokens import require_extends
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.core import TokenizerSource, local_paths


class Resized(msgspec.Struct):
    """What `resize` wrote.

    Attributes:
        output: The new model's folder.
        new_tokens: How many tokens the tokenizer adds to the model's own.
        rows_before: The rows of the embedding matrix before, including any padding.
        rows_after: Its rows in the new model.
        tied: Whether the new model's head shares the embedding matrix.
    """

    output: str
    new_tokens: int
    rows_before: int
    rows_after: int
    tied: bool

    def describe(self) -> str:
        """Return the summary as the command line prints it."""
        return (
            f"Wrote {self.output}: {self.new_tokens:,} new tokens, {self.rows_before:,} -> "
            f"{self.rows_after:,} embedding rows, head {'tied' if self.tied else 'untied'}."
        )


@with_shared_help
def resize(
    model: str | Path,
    tokenizer: TokenizerSource,
    output: OutputFolder,
    *,
    start: embeddings.RowInit = "mean",
    overwrite: bool = False,
) -> Resized:
    """Add an embedding row to a causal language model for each new token of a tokenizer.

    >>> resize("HuggingFaceTB/SmolLM2-135M", "out/smol-asm", "out/resized").new_tokens

    Args:
        tokenizer: An extension of the model's tokenizer. It is saved with the new model.
        start: How to initialize a new token's embeddings from those of the old tokens that it
            replaces. `mean` uses their mean. `last` moves the input embedding halfway from the mean
            to the last old token, and an untied output embedding halfway to the first. `ends` does
            the same, but first unties a tied head. That is an error for architectures such as Gemma
            and GPT-2, which are tied by default.
    """
    loading.require_training_libraries()
    require_choice("--start", start, get_args(embeddings.RowInit))
    from tokenmill.model.stored.model import StoredModel
    from tokenmill.model.stored.writing import write_model

    out = saving.model_output(output, overwrite=overwrite)
    base = loading.load_tokenizer(model)
    extended = Tokenizer.load(tokenizer)
    require_extends(base, extended)
    new_tokens = extended.vocab_size - base.vocab_size
    with out.open(inputs=local_paths(model, tokenizer)):
        stored = StoredModel(model)
        network = stored.network
        embeddings.require_row_for_each_token(network, base, model, allow_added_tokens=True)
        rows_before = embeddings.row_count(network)
        embeddings.add_rows(network, base, extended, start)
        change = f"`model resize` added embeddings for {new_tokens:,} new token(s)."
        write_model(stored, extended, out.staged, change=change)
        saving.keep_users_model_card(out)
        saving.check_serving(out.staged)
        out.publish()
    return Resized(
        output=str(output),
        new_tokens=new_tokens,
        rows_before=rows_before,
        rows_after=embeddings.row_count(network),
        tied=embeddings.is_tied(network),
    )
