"""Find the files that a dataset was made from, so that `verify` can read them again."""

import os

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.runner.job import JobInput
from tokenmill.sources.find import find_files
from tokenmill.sources.input_file import InputFile, TreeEntry


def find_input(original: JobInput) -> InputFile:
    """Find a dataset's input file again, where it was or under the name that the user typed.

    Raises `TokenmillError` if it is missing, has changed, or came from a pipe, a Python object or a
    signed URL. Checking may read the whole file. A file of a source tree that the build left out is
    returned without any check.
    """
    tree = TreeEntry.of(original)
    if tree and tree.left_out:
        return InputFile.left_out(original.name, original.location, tree)
    as_recorded = InputFile(original.name, original.location, original.size, original.version)
    for candidate in _candidate_files(original):
        found = candidate.versioned_like(as_recorded)
        if found.version == original.version:
            return msgspec.structs.replace(found, tree=tree)
    raise _missing_or_changed(original)


def _candidate_files(original: JobInput) -> list[InputFile]:
    """Return the existing files that may be `original`, without checking their content.

    These are the file at its old location, and the one under the name that was typed, in case its
    folder has moved. Raises `TokenmillError` if there is none, or if the input came from a pipe, a
    Python object or a signed URL.
    """
    as_recorded = InputFile(original.name, original.location, original.size)
    if as_recorded.is_one_shot:
        raise TokenmillError(
            f"--retokenize reads the input again, and {original.name} came from a pipe, a Python "
            "object or a signed URL. Verify without it."
        )
    if as_recorded.is_remote:
        found = find_files(original.location)
    else:
        paths = dict.fromkeys((original.location, original.name))
        found = [InputFile.at(path) for path in paths if os.path.isfile(path)]
    if not found:
        raise _missing_or_changed(original)
    return [msgspec.structs.replace(file, name=original.name) for file in found]


def _missing_or_changed(original: JobInput) -> TokenmillError:
    """Return the error for a file that is no longer as it was when the dataset was built."""
    return TokenmillError(
        f"--retokenize needs the input as it was, and {original.name} is missing or has changed. "
        "Put it back, or verify without --retokenize."
    )
