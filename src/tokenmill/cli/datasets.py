"""The commands that start from a finished dataset and tokenize nothing."""

from typing import Annotated, Literal

from typer import Argument, Option

import tokenmill
from tokenmill.cli import options
from tokenmill.cli.calls import call
from tokenmill.errors import TokenmillError

SeqLen = Annotated[int | None, Option(metavar="N", help="Tokens in a row. Default: as before.")]
Pack = Annotated[
    Literal["concat", "best-fit", "none"] | None,
    Option(help="How documents fill rows. Default: as before."),
]


def verify(
    dataset: options.DatasetFolder,
    retokenize: Annotated[
        bool, Option("--retokenize", help="Compare every document with the reference's ids.")
    ] = False,
    workers: options.Workers = None,
    as_json: options.AsJson = False,
) -> None:
    """Check that a dataset is whole."""
    from tokenmill.report.summary import verified

    call(tokenmill.verify, locals(), verified)


def repack(
    dataset: options.DatasetFolder,
    output: options.OutputFolder,
    seq_len: SeqLen = None,
    pack: Pack = None,
    seed: Annotated[int | None, Option(help="The shuffle's seed. Default: as before.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Give a dataset a new row length, packing or shuffle."""
    from tokenmill.report.summary import dataset_summary

    call(tokenmill.repack, locals(), dataset_summary)


def mix(
    datasets: Annotated[
        list[str], Argument(metavar="DIR=WEIGHT", help="Datasets, and their shares of tokens.")
    ],
    output: options.OutputFolder,
    tokens: Annotated[
        int | None,
        Option(metavar="N", help="Training tokens in all. Default: as many as the sources have."),
    ] = None,
    seq_len: SeqLen = None,
    pack: Pack = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Blend datasets by share of tokens."""
    from tokenmill.report.summary import dataset_summary

    call(tokenmill.mix, {**locals(), "datasets": _weights(datasets)}, dataset_summary)


def _weights(arguments: list[str]) -> dict[str, float]:
    weights = {}
    for argument in arguments:
        name, _, weight = argument.rpartition("=")
        if name in weights:
            raise TokenmillError(f"{name} is given twice. Give it once, with the weights added up.")
        try:
            weights[name] = float(weight if name else "")
        except ValueError:
            raise TokenmillError(f"{argument} is not DIR=WEIGHT, such as web=0.7.") from None
    return weights
