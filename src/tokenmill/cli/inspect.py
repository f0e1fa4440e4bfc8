import os
import sys
from typing import Annotated, Literal

from typer import Option

import tokenmill
from tokenmill.cli import options
from tokenmill.cli.calls import call


def inspect(
    dataset: options.DatasetFolder,
    split: Annotated[Literal["train", "val"], Option(help="The split to look at.")] = "train",
    row: Annotated[
        int | None, Option(metavar="N", help="Print this row, with its trained tokens marked.")
    ] = None,
    html: options.Html = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a dataset's summary and lengths, or one row with its mask."""
    from tokenmill.report.inspection import overview, row_text

    if row is None or as_json:
        call(tokenmill.inspect, locals(), overview)
    else:
        # `call` would spell out the colour codes along with those in the user's text.
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(row_text(tokenmill.inspect(dataset, split=split, row=row, html=html), colour=colour))
