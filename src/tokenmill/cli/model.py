"""tokenmill model: resize, train, merge, eval."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from tokenmill.cli import options
from tokenmill.cli.calls import call

app = typer.Typer(
    help="Fit a model to a tokenizer, train it, merge it and measure it.", no_args_is_help=True
)


@app.command()
def resize(
    model: options.Model,
    tokenizer: options.TokenizerName,
    output: options.OutputFolder,
    start: Annotated[
        Literal["mean", "last"],
        Option(
            help="A new row is the mean of those it replaces; "
            "last then moves an input row half way to the last of them."
        ),
    ] = "mean",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Give a causal model a row for each token that TOKENIZER adds to its own."""
    from tokenmill.model import resize
    from tokenmill.report.model import show_resized

    call(resize, locals(), show_resized)


@app.command()
def train(
    model: options.Model,
    dataset: Annotated[Path, Argument(metavar="DATASET", help="A tokenmill dataset.")],
    output: options.OutputFolder,
    tune: Annotated[
        Literal["lora", "rows", "embeddings", "full"],
        Option(
            help="lora: LoRA and the new tokens' rows; rows: those alone; "
            "embeddings: LoRA and all rows; full: every weight."
        ),
    ] = "lora",
    epochs: Annotated[float, Option(help="Passes over the training rows.")] = 1.0,
    steps: Annotated[int | None, Option(metavar="N", help="Steps, in place of --epochs.")] = None,
    batch_size: Annotated[int, Option(metavar="N", help="Rows at once, in each process.")] = 4,
    accumulate: Annotated[int, Option(metavar="N", help="Batches that make one step.")] = 1,
    learning_rate: Annotated[float, Option(help="The peak of a cosine schedule.")] = 2e-4,
    warmup: Annotated[float, Option(help="The share of steps before the peak.")] = 0.05,
    weight_decay: Annotated[float, Option(help="AdamW's weight decay.")] = 0.01,
    lora_rank: Annotated[int, Option(metavar="N", help="The rank of each update.")] = 8,
    lora_alpha: Annotated[float, Option(help="Updates are scaled by alpha / rank.")] = 32.0,
    lora_dropout: Annotated[float, Option(help="Dropout on the input of each update.")] = 0.05,
    precision: options.Precision = "auto",
    gradient_checkpointing: Annotated[
        bool, Option("--gradient-checkpointing", help="Spend time to save memory.")
    ] = False,
    save_every: Annotated[
        int, Option(metavar="N", help="Steps between checkpoints, and between validations.")
    ] = 200,
    val_rows: Annotated[int, Option(metavar="N", help="Validate on at most N rows.")] = 256,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Train a model on a dataset. The same command again resumes.

    For several processes: torchrun --nproc-per-node N -m tokenmill model train ...
    """
    from tokenmill.model import train
    from tokenmill.report.model import show_trained

    # Of several processes, only the first prints the summary.
    with redirect_stdout(sys.stdout if os.environ.get("RANK", "0") == "0" else None):
        call(train, locals(), show_trained)


@app.command()
def merge(
    adapter: Annotated[Path, Argument(metavar="ADAPTER", help="The output of model train.")],
    output: options.OutputFolder,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="Default: the model that the adapter names.")
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"],
        Option(help="16 bits halve the size, and round small updates away."),
    ] = "float32",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Fold an adapter into its base: a plain safetensors model, with its tokenizer."""
    from tokenmill.model import merge
    from tokenmill.report.model import show_merged

    call(merge, locals(), show_merged)


@app.command("eval")
def evaluate(
    model: options.ModelOrAdapter,
    on: Annotated[list[str], Option(metavar="INPUT", help="The text to score. May be repeated.")],
    seq_len: Annotated[int, Option(metavar="N", help="The most tokens seen at once.")] = 1024,
    limit: options.Limit = None,
    precision: options.Precision = "auto",
    field: options.FieldOrAsm = None,
    separator: options.Separator = None,
    encoding: options.Encoding = None,
    strict: options.Strict = False,
    max_rejected: options.MaxRejected = 0.1,
    as_json: options.AsJson = False,
) -> None:
    """Measure bits per byte on a text, which compares models of any vocabulary."""
    from tokenmill.model import evaluate
    from tokenmill.report.model import show_evaluated

    call(evaluate, locals(), show_evaluated)
