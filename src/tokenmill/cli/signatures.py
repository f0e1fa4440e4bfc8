"""Build a command from a function: options from its signature, and help from its docstring.

A parameter that can be given by position is an argument, unless its `Flag` names an option. A
sequence or a mapping may be repeated. The result prints through its `describe`, or as JSON.
"""

import inspect
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import click
import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import Flag, flag_of
from tokenmill.core.progress import printable
from tokenmill.runner.job import is_first_process

_SHORT = {"--output": "-o", "--tokenizer": "-t"}
_CONSTANTS = {"true": True, "false": False, "none": None}


def read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description without its examples, and each parameter's text under `Args:`."""
    text, _, arguments = (inspect.getdoc(function) or "").partition("\nArgs:\n")
    paragraphs = [each for each in text.strip().split("\n\n") if not each.startswith(">>>")]
    entries = re.findall(r"(?m)^ {4}(\w+): (.*(?:\n {8}.*)*)", arguments)
    return "\n\n".join(paragraphs), {name: " ".join(text.split()) for name, text in entries}


def _unwrap(annotation: Any) -> tuple[list[Any], Flag]:
    """The types that an annotation allows besides None, and its outermost `Flag`."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _unwrap(inner[0])[0], inner[-1]
    if origin not in (Union, UnionType):
        return [] if annotation is NoneType else [annotation], Flag()
    parts = [_unwrap(each) for each in inner]
    flag = next((flag for _, flag in parts if flag != Flag()), Flag())
    return [kind for kinds, _ in parts for kind in kinds], flag


class _Parameter:
    """One parameter of the function, as the command line takes it."""

    def __init__(self, parameter: inspect.Parameter) -> None:
        self.name, self._default = parameter.name, parameter.default
        self._types, self.flag = _unwrap(parameter.annotation)
        self._by_origin = {get_origin(kind): get_args(kind) for kind in self._types}
        self._repeats = Sequence in self._by_origin or Mapping in self._by_origin
        self.is_argument = parameter.kind is not parameter.KEYWORD_ONLY and not self.flag.name
        argument = self.flag.metavar or self.name.upper()
        self.typed = argument if self.is_argument else self.flag.name or flag_of(self.name)

    def declare(self, help: str) -> click.Parameter:
        if self.is_argument:
            metavar, count = (f"{self.typed}...", -1) if self._repeats else (self.typed, 1)
            return click.Argument(
                [self.name], metavar=metavar, nargs=count, required=True, shell_complete=_files
            )
        names = [*filter(None, [_SHORT.get(self.typed)]), self.typed, self.name]
        if self._types == [bool]:
            if self._default is not False:
                names[0] += f"/--no-{self.typed[2:]}"
            return click.Option(names, is_flag=True, default=None, help=help)
        required = self._default is inspect.Parameter.empty
        if not required and self._default not in (None, ""):
            help += f"  [default: {self._default}]"
        if self._repeats:
            help += "  [repeatable]"
        if self.flag.escapes:
            help += r"  [\n is a line end]"
        kind: Any = next((kind for kind in (int, float) if kind in self._types), str)
        metavar = self.flag.metavar or {int: "N", float: "NUMBER", str: "NAME"}[kind]
        if choices := self.flag.choices or self._by_origin.get(Literal):
            kind, metavar = click.Choice(choices), f"[{'|'.join(choices)}]"
        return click.Option(
            names,
            type=kind,
            metavar=metavar,
            multiple=self._repeats,
            required=required,
            help=help,
            shell_complete=_files if kind is str else None,
        )

    def convert(self, given: Any) -> Any:
        if Mapping in self._by_origin:
            return self._pairs(given, self._by_origin[Mapping][1])
        values = list(given) if self._repeats else [given]
        if self.flag.escapes:
            values = [value.replace(r"\n", "\n") for value in values]
        return values if self._repeats else values[0]

    def _pairs(self, given: Sequence[str], kind: Any) -> dict[str, Any]:
        pairs = {}
        for pair in given:
            key, equals, value = pair.rpartition("=") if kind is float else pair.partition("=")
            if kind is float and key in pairs:
                raise TokenmillError(f"{key} is given twice. Give it once, with the two added up.")
            try:
                if not (key and equals):
                    raise ValueError
                pairs[key] = _json_or_text(value) if kind is Any else kind(value)
            except ValueError:
                where = "" if self.is_argument else f"{self.typed} "
                raise TokenmillError(f"{where}{pair} is not {self.flag.metavar}.") from None
        return pairs


def _files(ctx: click.Context, parameter: click.Parameter, incomplete: str) -> list[Any]:
    """Most texts that a command takes may be paths, and click's script offers none unasked."""
    return click.Path().shell_complete(ctx, parameter, incomplete)


def _json_or_text(text: str) -> Any:
    """`False` must not become a text, which would count as true."""
    try:
        return _CONSTANTS[text.lower()] if text.lower() in _CONSTANTS else json.loads(text)
    except ValueError:
        return text


def command_for(name: str, function: Callable[..., Any], *, ranked: bool = False) -> click.Command:
    """A `ranked` command may run as several processes, of which only the first prints."""
    every = map(_Parameter, inspect.signature(function).parameters.values())
    parameters = {each.name: each for each in every if not each.flag.python_only}
    description, explained = read_docstring(function)

    def as_typed(text: str) -> str:
        """A docstring names a parameter in backticks."""
        typed = {name: each.typed for name, each in parameters.items()}
        return re.sub(r"`([\w-]+)`", lambda found: typed.get(found[1], found[1]), text)

    def run(as_json: bool, **given: Any) -> None:
        chosen = {name: value for name, value in given.items() if value not in (None, ())}
        result = function(**{name: parameters[name].convert(chosen[name]) for name in chosen})
        if not ranked or is_first_process():
            plain = json.dumps(msgspec.to_builtins(result, enc_hook=str)) if as_json else None
            to = sys.stderr if chosen.get("output") == "-" else sys.stdout  # the data has stdout
            print(plain or printable(result.describe()), file=to)

    helps = {name: as_typed(explained.get(name, "")) for name in parameters}
    arguments = [
        f"{each.typed}: {helps[name]}" for name, each in parameters.items() if each.is_argument
    ]
    declared = [each.declare(helps[name]) for name, each in parameters.items()]
    as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print the summary as JSON.")
    help = "\n\n".join([as_typed(description), *arguments])
    return click.Command(name, callback=run, params=[*declared, as_json], help=help)
