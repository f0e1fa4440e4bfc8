"""Check whether a dataset's command would still read the files that it read then.

Only local files are looked at, and only small ones are read, so that `inspect` stays quick.
"""

import glob
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill.core.errors import TokenmillError
from tokenmill.core.hashing import FileInfo, checksum
from tokenmill.core.progress import log
from tokenmill.dataset.manifest import Invocation, read_manifest
from tokenmill.dataset.reader import Dataset
from tokenmill.runner.job import JobInput
from tokenmill.sources.find import find_files
from tokenmill.sources.input_file import CODE_PREFIX, is_url
from tokenmill.sources.source_trees import is_source_tree
from tokenmill.sources.splits import abbreviate_paths
from tokenmill.tools.importing.finding import ImportFinder

# Inputs that are larger than this in all are compared only by their sizes.
_MOST_BYTES_READ = 2**28
_CHECKSUM = re.compile("[0-9a-f]{32}")


def input_changes(dataset: Dataset, invocation: Invocation, directory: str) -> list[str]:
    """Return a sentence for each reason why `invocation` may no longer build `dataset`.

    `directory` is the folder in which the command would run. The list also says what was not
    checked, such as URLs and the content of large inputs. It is empty if everything was checked and
    is unchanged.
    """
    inputs = dataset.manifest.job.inputs
    local_inputs = [each for each in inputs if not is_url(each.location) and not is_url(each.name)]
    reads_content = sum(each.size for each in local_inputs) <= _MOST_BYTES_READ
    changed = [each.name for each in local_inputs if _has_changed(each, directory, reads_content)]
    for name, info in invocation.files.items():
        if info.damage(Path(directory, name)):
            changed.append(name)
    added, unchecked = _added_files(dataset, invocation.listed, directory)
    unchecked += [each.name for each in inputs if is_url(each.location) or is_url(each.name)]

    notes = []
    if changed:
        notes.append(
            f"A rebuild would give a different dataset. Missing or changed: {_some(changed)}."
        )
    if added:
        notes.append(
            f"A rebuild would give a different dataset. It would also read {_some(added)}."
        )
    if unchecked:
        notes.append(f"Not checked for changes since then: {_some(unchecked)}.")
    if not reads_content:
        notes.append("The inputs are large, so only their sizes were checked for changes.")
    return notes


def _some(names: list[str]) -> str:
    """Return the first few distinct `names`, and how many others there are."""
    return abbreviate_paths(list(dict.fromkeys(names)))


def _has_changed(original: JobInput, directory: str, reads_content: bool) -> bool:
    """Return True if a local input file or source dataset is missing, or is no longer the same.

    A relative name is looked up in `directory`. Without `reads_content`, a file is compared only by
    its size. A dataset is compared by its manifest's checksum. A file of a source tree that the
    build left out unread never counts as changed. Do not pass a remote input.
    """
    path = Path(directory, original.name)
    if original.size:
        has_checksum = bool(_CHECKSUM.fullmatch(original.version))
        info = FileInfo(original.size, original.version)
        return info.damage(path, read=reads_content and has_checksum) is not None
    if original.read_as is not None or path.is_file():
        # An empty file, or a path in a source tree that was left out without being read.
        was_empty = original.version == checksum([])
        return was_empty and FileInfo(0, original.version).damage(path) is not None
    # A dataset's `name` is only that of its folder.
    folder = Path(original.location) if os.path.isdir(original.location) else path
    try:
        return read_manifest(folder).checksum != original.version
    except TokenmillError:
        return True


def _added_files(
    dataset: Dataset, listed: list[str], directory: str
) -> tuple[list[str], list[str]]:
    """List the folders and globs in `listed` again, from `directory`.

    Returns `(added, unchecked)`. `added` has the paths of the files in them that the dataset's job
    did not read. `unchecked` has those of `listed` that are not local folders or globs. A folder or
    glob that no longer gives any input adds to neither list.
    """
    if not listed:
        return [], []
    known = {os.path.realpath(Path(directory, each.name)) for each in dataset.manifest.job.inputs}
    added = []
    unchecked = []
    for typed in listed:
        prefix = CODE_PREFIX if is_source_tree(typed) else ""
        path = os.path.expanduser(typed.removeprefix(prefix))
        if os.path.isdir(os.path.join(directory, path)):
            path = os.path.join(directory, path)
        elif glob.has_magic(path) and not is_url(path):
            path = os.path.join(glob.escape(directory), path)
        else:
            unchecked.append(typed)
            continue
        is_import = dataset.manifest.job.command == "import"
        expand = ImportFinder(dataset.folder, set()) if is_import else None
        try:
            with _without_warnings():
                files = find_files(prefix + path, dataset.folder, expand=expand)
        except TokenmillError:
            continue  # its files are reported as missing
        added += [file.name for file in files if os.path.realpath(file.location) not in known]
    return added, unchecked


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Drop tokenmill's log messages for the block. The build has given those warnings already."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
