"""tokenmill asm: build, lines."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tokenmill.cli import options
from tokenmill.cli.calls import call

app = typer.Typer(help="Build a corpus of assembly from C.", no_args_is_help=True)


@app.command()
def build(
    root: Annotated[Path, Argument(metavar="ROOT", help="A folder with C files, at any depth.")],
    output: options.OutputFile,
    cflags: Annotated[
        str, Option(metavar="FLAGS", help="For the compiler. -I folders may be relative to ROOT.")
    ] = "",
    compiler: Annotated[str, Option(metavar="PROGRAM", help="gcc, clang or a path.")] = "gcc",
    opt: Annotated[list[str] | None, Option(metavar="LEVELS", help="Default: O0,O1,O2,O3.")] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Only these files or folders under ROOT. Repeatable."),
    ] = None,
    func0: Annotated[
        bool, Option("--func0", help="Rename each function to func0, in its listing and its C.")
    ] = False,
    timeout: Annotated[
        float, Option(metavar="SECONDS", help="The limit for one compilation.")
    ] = 60,
    workers: options.Workers = None,
    executor: options.Executor = "local",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Compile and disassemble each C file: a JSON line per function and level. Resumable."""
    from tokenmill.asm import build
    from tokenmill.report.asm import show_build

    call(build, locals(), show_build)


@app.command()
def lines(
    inputs: Annotated[
        list[str], Argument(metavar="FILE", help="Records of `asm build`, or the baseline's.")
    ],
    output: options.OutputFile,
    encoding: options.Encoding = None,
    strict: options.Strict = False,
    max_rejected: options.MaxRejected = 0.1,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Write one instruction a line."""
    from tokenmill.asm import lines
    from tokenmill.report.asm import show_lines

    call(lines, locals(), show_lines)
