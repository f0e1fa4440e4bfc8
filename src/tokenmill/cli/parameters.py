"""Turn one parameter of a function into a click argument or option, and its text into a value.

A parameter that can be given by position is an argument, unless its `Flag` names an option. A
sequence may be repeated, and so may a mapping, which is typed as KEY=VALUE.
"""

import inspect
import json
from collections.abc import Mapping
from typing import Any, Literal

import click

from tokenmill.core.command_line import SHORT_FLAGS, ParameterSpelling
from tokenmill.core.errors import TokenmillError

_METAVARS = {int: "N", float: "NUMBER", str: "NAME"}
_CONSTANTS = {"true": True, "false": False, "none": None}


class CommandParameter(ParameterSpelling):
    """One parameter of a function, as click takes it."""

    def to_click(self, help: str) -> click.Parameter:
        """Return the click argument or option for this parameter. Only an option shows `help`.

        click is not given the function's default, so an option that the user leaves out is parsed
        as None, or as `()` if it is repeatable.
        """
        if self.is_argument:
            required = self.default is inspect.Parameter.empty
            metavar = f"{self.typed}..." if self.repeats else self.typed
            return click.Argument(
                [self.name],
                metavar=metavar if required else f"[{metavar}]",
                nargs=-1 if self.repeats else 1,
                required=required,
                shell_complete=_complete_paths,
            )
        names = [self.typed, self.name]
        if self.typed in SHORT_FLAGS:
            names.insert(0, SHORT_FLAGS[self.typed])
        if self.types == [bool]:
            if self.default is not False:
                names[0] += f"/--no-{self.typed.removeprefix('--')}"
            return click.Option(names, is_flag=True, default=None, help=help)
        return self._value_option(names, help)

    def _value_option(self, names: list[str], help: str) -> click.Option:
        """Return the click option for this parameter, which takes a value and is not a switch.

        `names` are click's declarations, such as `["-o", "--output", "output"]`. Notes such as the
        default are appended to `help`. The option is required if the parameter has no default, or
        if its `Flag` says so.
        """
        required = self.default is inspect.Parameter.empty or self.flag.required
        if not required and self.default not in (None, ""):
            help += f"  [default: {self.default}]"
        if self.repeats:
            help += "  [repeatable]"
        if self.flag.escapes:
            help += r"  [\n means a newline]"
        # A parameter that also takes a text, such as "400k", parses that itself.
        value_type: Any = next((each for each in (str, int, float) if each in self.types), str)
        metavar = self.flag.metavar or _METAVARS[value_type]
        if choices := self.flag.choices or self.type_arguments.get(Literal):
            value_type = click.Choice(choices)
            metavar = f"[{'|'.join(choices)}]"
        return click.Option(
            names,
            type=value_type,
            metavar=metavar,
            multiple=self.repeats,
            required=required,
            help=help,
            shell_complete=_complete_paths if value_type is str else None,
        )

    def to_python(self, given: Any) -> Any:
        """Convert the value that click parsed for this parameter to the function's argument.

        Call it only for a parameter that the user gave. For a repeatable one, `given` is a tuple,
        which becomes a list. For a mapping, it is a tuple of KEY=VALUE texts, which becomes a dict.
        Except in a mapping, a backslash followed by `n` becomes a newline if the parameter's `Flag`
        has `escapes`.
        """
        if Mapping in self.type_arguments:
            _, value_type = self.type_arguments[Mapping]
            return dict(self._parse_pair(pair, value_type) for pair in given)
        values = list(given) if self.repeats else [given]
        if self.flag.escapes:
            values = [value.replace(r"\n", "\n") for value in values]
        return values if self.repeats else values[0]

    def _parse_pair(self, pair: str, value_type: Any) -> tuple[str, Any]:
        """Split the text KEY=VALUE at its first `=`, and return `(key, value)`.

        If `value_type` is `Any`, a value that is valid JSON, or Python's `True`, `False` or `None`,
        is parsed. In every other case the value stays a string. Raises TokenmillError if the key or
        the `=` is missing.
        """
        key, equals, value = pair.partition("=")
        if not (key and equals):
            option = "" if self.is_argument else f"{self.typed} "
            raise TokenmillError(f"{option}{pair} is not {self.flag.metavar}.")
        return key, _json_or_text(value) if value_type is Any else value


def _complete_paths(ctx: click.Context, parameter: click.Parameter, incomplete: str) -> list[Any]:
    """Offer file names, since most texts that a command takes may be paths."""
    return click.Path().shell_complete(ctx, parameter, incomplete)


def _json_or_text(text: str) -> Any:
    """Return the value that `text` spells as JSON, or else the text itself.

    Python's `True`, `False` and `None` count too, because the text "False" would be true.
    """
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    try:
        return json.loads(text)
    except ValueError:
        return text
