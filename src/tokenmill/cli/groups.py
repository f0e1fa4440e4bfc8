"""The tree of commands. Listing or completing commands imports none of them."""

from typing import Any

import click

from tokenmill.cli.commands import COMMANDS, DISTRIBUTED_COMMANDS, GROUPS
from tokenmill.core.lazy import resolve

COMPLETION_VARIABLE = "_TOKENMILL_COMPLETE"
_EXIT_STATUS_OF_INTERRUPT = 130


class CommandGroup(click.Group):
    """The commands that begin with `words`, such as "model". Each is built when it is wanted."""

    def __init__(self, words: str) -> None:
        """Make the click group for the commands that start with `words`, importing none of them.

        `words` is a key of the `GROUPS` table, such as "model", or "" for the top level.
        """
        super().__init__(words, help=GROUPS[words], no_args_is_help=True)
        self._words = words
        self._descriptions: dict[str, str] = {}
        descriptions = {typed: line for typed, (_, line) in COMMANDS.items()} | GROUPS
        for typed, line in descriptions.items():
            parent, _, name = typed.rpartition(" ")
            if name and parent == words:
                self._descriptions[name] = line

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._descriptions)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(self._descriptions.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        """Return the commands and options that start with `incomplete`, as completion items.

        The commands come from the table, because click would build every one just to list it.
        """
        from click.shell_completion import CompletionItem

        commands = [
            CompletionItem(name, help=line)
            for name, line in self._descriptions.items()
            if name.startswith(incomplete)
        ]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import and build the command or subgroup `cmd_name`. Return None if there is none."""
        if cmd_name not in self._descriptions:
            return None
        typed = f"{self._words} {cmd_name}".strip()
        if typed in GROUPS:
            return CommandGroup(typed)
        from tokenmill.cli.signatures import command_for

        function_name, _ = COMMANDS[typed]
        distributed = typed in DISTRIBUTED_COMMANDS
        return command_for(cmd_name, resolve(function_name), distributed=distributed)

    def invoke(self, ctx: click.Context) -> object:
        """Run the chosen command, and exit quietly on Ctrl-C."""
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(_EXIT_STATUS_OF_INTERRUPT)


def _print_completion(ctx: click.Context, option: click.Parameter, shell: str | None) -> None:
    """Handle `--completion`: print the completion script for `shell`, and exit.

    This is a click callback, and `option` is not used. It does nothing if `shell` is None, or while
    click is parsing only to complete a command.
    """
    from click.shell_completion import shell_complete

    if shell and not ctx.resilient_parsing:
        status = shell_complete(
            ctx.command, {}, "tokenmill", COMPLETION_VARIABLE, f"{shell}_source"
        )
        ctx.exit(status)


def top_command() -> click.Command:
    """Return the `tokenmill` command itself, with `--version` and `--completion`."""
    add_completion = click.option(
        "--completion",
        type=click.Choice(["bash", "zsh", "fish"]),
        callback=_print_completion,
        expose_value=False,
        is_eager=True,
        help="Print the script that makes this shell complete commands and options.",
    )
    add_version = click.version_option(package_name="tokenmill", message="tokenmill %(version)s")
    return add_completion(add_version(CommandGroup("")))
