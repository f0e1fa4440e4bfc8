from typing import Annotated

from typer import Option

import tokenmill
from tokenmill.cli import options
from tokenmill.cli.calls import call


def split(
    inputs: options.Inputs,
    tokenizer: options.TokenizerName,
    output: options.OutputFile,
    max_tokens: Annotated[
        int, Option(metavar="N", help="The most tokens in a piece, with those the tokenizer adds.")
    ] = 4096,
    overlap: Annotated[
        int, Option(metavar="N", help="Tokens that a piece repeats, counted within the limit.")
    ] = 0,
    reserve: Annotated[
        int, Option(metavar="N", help="Leave room for N more tokens, such as an EOS or a prompt.")
    ] = 0,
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
    """Cut long documents to a token limit, and write JSON Lines.

    An output named .gz or .zst is compressed.
    """
    from tokenmill.report.split import split_summary

    call(tokenmill.split, locals(), split_summary)
