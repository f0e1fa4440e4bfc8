"""Typed options: how parameters appear on the command line, and the base class of option groups.

A public function takes plain keyword arguments, and the command line is built from its signature.
Inside, the function gathers related arguments in option groups, which are frozen structs:

    rows = RowOptions(seq_len=seq_len, pack=pack, seed=seed)

The groups are what the rest of the code reads, and what `Job.of` records as a job's identity.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec


class Flag(NamedTuple):
    """How a parameter is typed on the command line, where its name and type do not say.

    >>> words: Annotated[Sequence[str] | None, Flag("TEXT", name="--word")] = None

    Attributes:
        metavar: The placeholder for the value in `--help`.
        name: The option's spelling, if it is not the parameter's name with dashes.
        choices: The only values that are accepted.
        escapes: Whether a typed backslash and `n` stand for a line end.
        python_only: Whether the parameter is left off the command line.
        required: Whether the option must be typed although the parameter has a default, which
            Python demands of one that follows an optional argument.
    """

    metavar: str | None = None
    name: str | None = None
    choices: tuple[str, ...] = ()
    escapes: bool = False
    python_only: bool = False
    required: bool = False


OutputFolder = Annotated[str | Path, Flag("DIR", "--output")]
OutputFile = Annotated[str | Path, Flag("FILE", "--output")]
DatasetFolder = Annotated[str | Path, Flag("DIR")]
Page = Annotated[str | Path | None, Flag("FILE")]
Separator = Annotated[str | None, Flag("TEXT", escapes=True)]
Template = Annotated[str | None, Flag("TEMPLATE")]
TokenCount = Annotated[int | str | None, Flag("N")]
Where = Annotated[str | None, Flag("EXPRESSION")]


def flag_of(parameter: str) -> str:
    """Return the command-line option for a parameter's name: `--seq-len` for `seq_len`."""
    return "--" + parameter.replace("_", "-")


def as_list(texts: Sequence[str] | None) -> list[str]:
    """Return a repeatable option's values as a list. A bare string counts as one value."""
    if isinstance(texts, str):
        return [texts]
    return list(texts or [])


class OptionGroup(msgspec.Struct, frozen=True):
    """The base class of a group of options, whose fields are named like the public parameters.

    A subclass checks its values in `__post_init__`, after calling this class's.
    """

    def __post_init__(self) -> None:
        # A hyperparameter sweep passes NumPy scalars, which a job's identity cannot store as JSON.
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if getattr(value, "shape", None) == ():
                msgspec.structs.force_setattr(self, name, value.item())
