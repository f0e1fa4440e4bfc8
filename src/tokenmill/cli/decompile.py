"""tokenmill decompile: run, score."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tokenmill.cli import options
from tokenmill.cli.calls import call

app = typer.Typer(help="Turn assembly into C with a model, and score the C.", no_args_is_help=True)


@app.command()
def run(
    model: options.ModelOrAdapter,
    input: Annotated[
        str, Argument(metavar="INPUT", help="A benchmark, a listing, an object file or a binary.")
    ],
    output: options.OutputFile,
    function: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this function. May be repeated.")
    ] = None,
    func0: Annotated[
        bool, Option("--func0", help="Show a binary's functions to the model as func0.")
    ] = False,
    limit: options.Limit = None,
    max_new_tokens: Annotated[int, Option(metavar="N", help="The longest answer.")] = 512,
    batch_size: Annotated[int, Option(metavar="N", help="Functions at once.")] = 8,
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Decompile each function. FILE is JSON Lines, or plain C if it ends in .c."""
    from tokenmill.asm import decompile
    from tokenmill.report.decompile import show_decompiled

    call(decompile, locals(), show_decompiled)


@app.command()
def score(
    benchmark: Annotated[
        str,
        Argument(
            metavar="BENCHMARK",
            help="Records with task_id, type, c_func and c_test, as LLM4Decompile's.",
        ),
    ],
    answers: Annotated[str, Argument(metavar="ANSWERS", help="The output of decompile run.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Write each task's result.")
    ] = None,
    field: Annotated[str, Option(metavar="NAME", help="The answers' field with the C.")] = "c",
    limit: options.Limit = None,
    timeout: Annotated[float, Option(help="Seconds for each step of a task.")] = 10.0,
    workers: options.Workers = None,
    sandbox: Annotated[
        bool, Option(help="Without it, generated C can do whatever you can.")
    ] = True,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Compile and test each answer in a sandbox, and give the share that passes by level."""
    from tokenmill.asm import score
    from tokenmill.report.decompile import show_scored

    call(score, locals(), show_scored)
