from typing import Annotated, Literal

from typer import Option

import tokenmill
from tokenmill.cli import options
from tokenmill.cli.calls import call


def pretrain(
    inputs: options.Inputs,
    tokenizer: options.TokenizerName,
    output: options.OutputFolder,
    seq_len: options.SeqLen = 2048,
    pack: Annotated[
        Literal["concat", "best-fit"],
        Option(help="concat cuts rows anywhere; best-fit never cuts a document that fits."),
    ] = "concat",
    val: options.Val = 0.01,
    val_seed: options.ValSeed = 0,
    group_by: options.GroupBy = None,
    seed: options.Seed = 0,
    dedup: options.Dedup = False,
    eos: options.Eos = None,
    parse_special: options.ParseSpecial = False,
    field: options.Field = None,
    separator: options.Separator = None,
    encoding: options.Encoding = None,
    limit: options.Limit = None,
    strict: options.Strict = False,
    max_rejected: options.MaxRejected = 0.1,
    engine: options.Engine = "auto",
    workers: options.Workers = None,
    executor: options.Executor = "local",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Tokenize, shuffle and pack text into pretraining rows."""
    from tokenmill.report.summary import dataset_summary

    call(tokenmill.pretrain, locals(), dataset_summary)
