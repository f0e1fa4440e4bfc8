"""The command line: parsing and printing only."""

import gc
import io
import logging
import os
import sys
from typing import Annotated

import typer

from tokenmill.cli import (
    asm,
    datasets,
    decompile,
    export,
    inspect,
    model,
    pretrain,
    sft,
    split,
    tokenizer,
)
from tokenmill.errors import TokenmillError
from tokenmill.progress import log, printable


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tokenmill {version('tokenmill')}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Turn raw text into training-ready tokens, and fit tokenizers and models to a domain.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        # Plain help starts three times as fast as rich's.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_common_options)
    for command in (
        pretrain.pretrain,
        sft.sft,
        split.split,
        inspect.inspect,
        datasets.verify,
        datasets.repack,
        datasets.mix,
        export.export,
    ):
        app.command()(command)
    app.add_typer(tokenizer.app, name="tokenizer")
    app.add_typer(asm.app, name="asm")
    app.add_typer(model.app, name="model")
    app.add_typer(decompile.app, name="decompile")
    return app


def main() -> None:
    if sys.argv[1:2] not in (["model"], ["decompile"]):
        # NumPy's idle threads would slow the start, and keep workers from being forked.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        gc.set_threshold(100_000)  # records are many, short-lived and free of cycles
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe may not take all of Unicode
    log.addHandler(_StandardError())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        build_app()(prog_name="tokenmill")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (TokenmillError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
    finally:
        gc.freeze()  # spares the exit a collection over every loaded module
