"""Tell how a finished job read its input files, from what it stored about them."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from tokenmill.runner.job import JobInput
from tokenmill.sources.formats import FORMATS, text
from tokenmill.sources.guesses import FORMAT_DETECTED, Guess
from tokenmill.sources.input_file import TreeEntry


def is_source_file(stored: JobInput) -> bool:
    """Return True if the input is a file of a source tree, which was given as `code:DIR`."""
    return TreeEntry.of(stored) is not None


def is_plain_text(stored: JobInput, guesses: Iterable[Guess]) -> bool:
    """Return True if the input was read as plain text, to which `--separator` applies.

    `guesses` are those of the job. A file of a source tree gives False. A Parquet or Arrow file
    without its usual suffix gives True, because nothing that is stored tells it from plain text.
    """
    if is_source_file(stored):
        return False
    suffixes = PurePosixPath(stored.name.lower()).suffixes
    if stored.read_as is not None:
        suffixes = stored.read_as.split()
    for format in FORMATS:
        if any(suffix in format.suffixes for suffix in suffixes):
            return format is text.FORMAT
    return not any(each.kind == FORMAT_DETECTED and each.file == stored.name for each in guesses)
