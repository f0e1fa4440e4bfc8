"""Find the files that a dataset was made from, to read them again."""

import os

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.dataset.manifest import StoredInput
from tokenmill.sources.find import find_files
from tokenmill.sources.input_file import InputFile


def find_again(file: StoredInput, what: str) -> InputFile:
    """Where it was, or under the name that was typed, in case its folder has moved."""
    stored = InputFile(file.name, file.location, file.size, file.version)
    if stored.is_one_shot:
        raise TokenmillError(
            f"--retokenize reads the {what} again, and {file.name} came from a pipe, a Python "
            "object or a signed URL. Verify without it."
        )
    if stored.is_remote:
        found = find_files(file.location)
    else:
        local = map(InputFile.at, filter(os.path.isfile, dict.fromkeys((file.location, file.name))))
        found = [each.versioned(by_time=not stored.is_hashed) for each in local]
    for each in found:
        if each.version == file.version:
            return msgspec.structs.replace(each, name=file.name)
    raise TokenmillError(
        f"--retokenize needs the {what} as it was, and {file.name} is missing or has changed. "
        "Put it back, or verify without --retokenize."
    )
