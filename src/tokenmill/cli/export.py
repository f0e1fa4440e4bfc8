from typing import Annotated, Literal

from typer import Option

import tokenmill
from tokenmill.cli import options
from tokenmill.cli.calls import call


def export(
    dataset: options.DatasetFolder,
    output: options.OutputFolder,
    format: Annotated[
        Literal["nano", "megatron", "nanogpt", "llmc", "datatrove", "parquet"],
        Option(help="datatrove is for nanotron too, and parquet for datasets and TRL."),
    ],
    number: Annotated[
        int | None, Option(metavar="N", help="nano: the number in names like pt_train_0.base64.")
    ] = None,
    tokenizer_name: Annotated[
        str | None,
        Option(metavar="NAME", help="datatrove: what the training machine calls the tokenizer."),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Write a dataset in another trainer's format."""
    from tokenmill.report.export import export_summary

    call(tokenmill.export, locals(), export_summary)
