"""The command line: a table of functions, and no logic of its own."""

import gc
import io
import logging
import os
import sys
from typing import Any

import click

from tokenmill.cli.commands import COMMANDS, GROUPS
from tokenmill.core.errors import TokenmillError
from tokenmill.core.lazy import resolve
from tokenmill.core.progress import log, printable
from tokenmill.runner.worker import LEAN_SETTINGS

_COMPLETE = "_TOKENMILL_COMPLETE"


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr)


class CommandGroup(click.Group):
    """The commands that begin with `words`, each built when it is wanted."""

    def __init__(self, words: str) -> None:
        super().__init__(words, help=GROUPS[words], no_args_is_help=True)
        lines = {typed: line for typed, (_, line) in COMMANDS.items()} | GROUPS
        within = (typed for typed in lines if typed and typed.rpartition(" ")[0] == words)
        self._entries = {typed.rpartition(" ")[2]: (typed, lines[typed]) for typed in within}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._entries)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in self._entries.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        """From the table: click would build every command to list it."""
        from click.shell_completion import CompletionItem

        own = [
            CompletionItem(name, help=line)
            for name, (_, line) in self._entries.items()
            if name.startswith(incomplete)
        ]
        return own + click.Command.shell_complete(self, ctx, incomplete)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._entries:
            return None
        if (typed := self._entries[cmd_name][0]) in GROUPS:
            return CommandGroup(typed)
        from tokenmill.cli.signatures import command_for

        return command_for(cmd_name, resolve(COMMANDS[typed][0]), ranked=typed == "model train")

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)


def _print_completion(ctx: click.Context, option: click.Parameter, shell: str | None) -> None:
    from click.shell_completion import shell_complete

    if shell and not ctx.resilient_parsing:
        ctx.exit(shell_complete(ctx.command, {}, "tokenmill", _COMPLETE, f"{shell}_source"))


def top_command() -> click.Command:
    completion = click.option(
        "--completion",
        type=click.Choice(["bash", "zsh", "fish"]),
        callback=_print_completion,
        expose_value=False,
        is_eager=True,
        help="Print the script that makes this shell complete commands and options.",
    )
    version = click.version_option(package_name="tokenmill", message="tokenmill %(version)s")
    return completion(version(CommandGroup("")))


def main() -> None:
    if sys.argv[1:2] not in (["model"], ["decompile"]):
        os.environ.update({**LEAN_SETTINGS, **os.environ})
        gc.set_threshold(100_000)  # records are many, short-lived and free of cycles
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe may not take all of Unicode
    log.addHandler(_StandardError())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        top_command()(
            prog_name="tokenmill",
            complete_var=_COMPLETE,
            help_option_names=["-h", "--help"],
            max_content_width=100,
        )
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (TokenmillError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
    finally:
        gc.freeze()  # spares the exit a collection over every loaded module
