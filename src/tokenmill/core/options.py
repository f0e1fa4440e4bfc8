"""From a public function's parameters to its command's options and to typed specifications."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

Specification = TypeVar("Specification")


class Flag(NamedTuple):
    """How a parameter is typed on the command line, where its name and type do not say.

    >>> words: Annotated[Sequence[str] | None, Flag("TEXT", name="--word")] = None
    """

    metavar: str | None = None
    name: str | None = None
    choices: tuple[str, ...] = ()
    escapes: bool = False  # a typed `\n` is a line end
    python_only: bool = False


OutputFolder = Annotated[str | Path, Flag("DIR", "--output")]
OutputFile = Annotated[str | Path, Flag("FILE", "--output")]
DatasetFolder = Annotated[str | Path, Flag("DIR")]
Page = Annotated[str | Path | None, Flag("FILE")]
Separator = Annotated[str | None, Flag("TEXT", escapes=True)]
Template = Annotated[str | None, Flag("TEMPLATE")]
Where = Annotated[str | None, Flag("EXPRESSION")]


def flag_of(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


def select(kind: type[Specification], arguments: Mapping[str, Any]) -> Specification:
    """A struct of that `kind`, each field taken from the argument of the same name.

    >>> rows = select(RowOptions, locals())
    """
    fields: tuple[str, ...] = kind.__struct_fields__  # type: ignore[attr-defined]
    return kind(**{name: _plain(arguments[name]) for name in fields})


def _plain(value: Any) -> Any:
    """A sweep passes NumPy's numbers, which a job's identity could not hold."""
    return value.item() if getattr(value, "shape", None) == () else value
