"""The errors that a user can act on, and the checks that raise them."""

import errno
import importlib.util
import operator
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import SupportsIndex

SAVE_AS_UTF8 = "Save it as UTF-8."
# The `errno` of a write that fails at a full disk, at a quota, or at a limit on a file's size.
OUT_OF_SPACE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class TokenmillError(Exception):
    """A mistake in the input or the options. The message names the cause and the fix."""


class RecordError(TokenmillError):
    """One record is unusable. The command rejects that record and goes on.

    Attributes:
        reason: A short, fixed phrase, by which summaries count the rejected records.
        detail: What is wrong with this record in particular.
    """

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class WrongEncodingError(TokenmillError):
    """A file is not in the encoding that it is read in. The arguments are the problem and a fix."""

    def __str__(self) -> str:
        return " ".join(self.args)


@contextmanager
def without_encoding_option() -> Iterator[None]:
    """Make a `WrongEncodingError` advise UTF-8, for a file to which `--encoding` does not apply."""
    try:
        yield
    except WrongEncodingError as error:
        raise WrongEncodingError(error.args[0], SAVE_AS_UTF8) from None


class TransientError(TokenmillError):
    """The machine or the network failed, not the input, so a retry may succeed."""


class RefusedRequest(TransientError):
    """A server has no such file, or denies access to it. Retrying at once would be useless."""


class WorkerDied(TransientError):
    """A task killed every worker that it was given to. The argument is the number of attempts."""

    def __str__(self) -> str:
        return (
            f"A worker died {self.args[0]} times on one task, most likely for lack of memory. "
            "Run the same command with fewer --workers."
        )


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    """Raise `TokenmillError`, naming the `option`, unless `value` is one of the `choices`."""
    if value not in choices:
        raise TokenmillError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


def require_range(option: str, value: float, least: float, most: float | None = None) -> None:
    """Raise `TokenmillError`, naming the `option`, unless `least <= value <= most`.

    A `most` of None means that there is no upper limit. NaN is never in range.
    """
    in_range = value >= least and (most is None or value <= most)
    if not in_range:
        wanted = f"at least {least}" if most is None else f"from {least} to {most}"
        raise TokenmillError(f"{option} must be {wanted}, not {value}.")


def whole_number(option: str, value: SupportsIndex) -> int:
    """Return a Python or NumPy integer as an `int`, or raise `TokenmillError` about `option`."""
    try:
        return operator.index(value)
    except TypeError:
        raise TokenmillError(f"{option} must be a whole number, not {value!r}.") from None


def require_extra(extra: str, *modules: str) -> None:
    """Raise `TokenmillError` if any of the top-level `modules` is not installed.

    The message says how to install `extra`, the pip extra of tokenmill that provides them. The
    modules are not imported.
    """
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        raise TokenmillError(
            f"This needs the '{extra}' extra ({', '.join(missing)} not found). "
            f"In tokenmill's source folder, run: pip install '.[{extra}]'"
        )
