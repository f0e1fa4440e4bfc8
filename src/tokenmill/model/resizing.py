"""`model resize`: fit a model to an extended tokenizer."""

from pathlib import Path
from typing import get_args

import msgspec

from tokenmill.errors import require_choice
from tokenmill.model import loading, rows
from tokenmill.tokenizer import Tokenizer


class Resized(msgspec.Struct):
    output: str
    new_tokens: int
    rows_before: int
    rows_after: int
    tied: bool


def resize(
    model: str | Path,
    tokenizer: str | Path,
    output: str | Path,
    *,
    start: rows.Start = "mean",
    overwrite: bool = False,
) -> Resized:
    """Write `model` with a row for each token that `tokenizer` adds, and with that tokenizer.

    With `start="mean"`, a new row is the mean of the rows of the base tokens that it replaces.
    `last` then moves an input row, and a head that is tied to it, half way to the last of those.
    """
    loading.require_training_libraries()
    require_choice("--start", start, get_args(rows.Start))
    base, extended = loading.load_tokenizer(model), Tokenizer.load(tokenizer)
    rows.require_extends(base, extended)
    with loading.model_folder(output, overwrite=overwrite, source=model) as folder:
        network = loading.load_network(model, "auto")
        loading.require_rows_for(network, base, model)
        rows_before = network.get_input_embeddings().weight.shape[0]
        rows.add_rows(network, base, extended, start)
        loading.save_model(network, extended, folder)
    return Resized(
        output=str(output),
        new_tokens=extended.vocab_size - base.vocab_size,
        rows_before=rows_before,
        rows_after=network.get_input_embeddings().weight.shape[0],
        tied=rows.is_tied(network),
    )
