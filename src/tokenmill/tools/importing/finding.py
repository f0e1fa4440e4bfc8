"""Find the files to import, with their sidecars, and tell validation files from training files."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tokenmill.core.errors import RefusedRequest, TokenmillError
from tokenmill.core.progress import log, printable, warn
from tokenmill.sources.accounting import TOKEN_SUFFIXES
from tokenmill.sources.find import list_files
from tokenmill.sources.formats import format_by_name
from tokenmill.sources.guesses import Guess
from tokenmill.sources.input_file import FileList, InputFile, is_url
from tokenmill.sources.remote.retry import without_secrets
from tokenmill.sources.selection import candidate_entries, unknown_format_guesses
from tokenmill.sources.splits import abbreviate_paths, is_held_out_path, without_shared_folders
from tokenmill.sources.spool import Spool
from tokenmill.sources.stored_datasets import refuse_manifest
from tokenmill.tokenizer.files.names import COMPANION_FILES, DEFINING_FILES
from tokenmill.tools.importing.sidecars import owner_names, sidecar_names

# An export has a tokenizer beside its data, whose JSON files hold no records.
_TOKENIZER_FILES = {*DEFINING_FILES, *COMPANION_FILES}
# A sidecar with one of these suffixes can be nothing else, so its file of ids must exist.
_INDEX_SUFFIXES = (".idx", ".ds.index", ".ds.loss")


class ImportFinder:
    """Finds the files of ids and of records, and their sidecars, for `find_files(expand=...)`."""

    def __init__(self, output: Path, guesses: set[Guess]) -> None:
        """Prepare to skip the folder `output`, and to add the other skipped files to `guesses`."""
        self._output = output
        self._guesses = guesses
        self._found_names: set[str] = set()

    def __call__(self, typed: str, spool: Spool) -> list[InputFile]:
        """Return the files to import for a path, a Megatron prefix, a folder, a glob or a URL.

        Each file of ids is followed by its sidecars: its index, mask and metadata. A file that an
        earlier call returned is left out, since `a.bin a.idx` names one input. So the list may be
        empty. `spool` stores input that can be read only once. Raises `TokenmillError` if there is
        nothing to import at `typed`, or if an index lacks its file of ids.
        """
        listing = self._list(typed, spool)
        if listing.kind == "file":
            named = [entry.file for entry in listing.entries]
            for file in named:
                refuse_manifest(file)
        else:
            entries = candidate_entries(listing, typed, self._output, self._guesses)
            named = [entry.file for entry in entries]
        listed = {file.name: file for file in named}

        def look_up(name: str) -> InputFile | None:
            if name in listed or listing.kind == "folder":
                return listed.get(name)
            return _file_if_present(name, spool)

        data_files = list(dict.fromkeys(_owner(file, look_up) for file in named))
        if listing.kind != "file":
            data_files = self._select(data_files, listing, without_secrets(typed))
        files = []
        for file in data_files:
            if file.name not in self._found_names:
                self._found_names.add(file.name)
                files.append(file)
                files += filter(None, (look_up(name) for _, name in sidecar_names(file.name)))
        return files

    def _list(self, typed: str, spool: Spool) -> FileList:
        """List the files at `typed`, a path, folder, glob or URL as the user gave it.

        If that fails, `typed` is taken as the prefix of Megatron's two files, and the list has only
        the `.bin` file. If that is missing too, the first `TokenmillError` is raised. `spool`
        stores input that can be read only once.
        """
        try:
            return list_files(typed, spool)
        except TokenmillError:
            if ids_file := _file_if_present(f"{typed}.bin", spool):
                return FileList.of_one(ids_file)
            raise

    def _select(self, files: list[InputFile], listing: FileList, source: str) -> list[InputFile]:
        """Return the binary files of ids among `files`, or if there are none, those of records.

        A file of ids has one of the `TOKEN_SUFFIXES`. A file of records is named like a known
        format, or was matched by the glob itself, and is not one of a tokenizer's files. The files
        that are not returned are added to `self._guesses` as skipped.

        Args:
            files: The candidates from one folder or glob, with each sidecar already replaced by
                its file of ids.
            listing: The listing of that folder or glob. It is only read, to tell the files that a
                glob matched from those inside a folder that it matched.
            source: What messages call the folder or glob.

        Raises:
            TokenmillError: No file remains.
        """
        kept = [file for file in files if file.suffix in TOKEN_SUFFIXES]
        if not kept:
            in_folders = {entry.file for entry in listing.entries if entry.is_in_matched_folder}
            for file in files:
                was_matched = listing.kind == "glob" and file not in in_folders
                is_tokenizer = os.path.basename(file.name) in _TOKENIZER_FILES
                if (was_matched or format_by_name(file)) and not is_tokenizer:
                    kept.append(file)
        if not kept:
            raise TokenmillError(
                f"No input found at {source}. Give files of ids ({', '.join(TOKEN_SUFFIXES)}), or "
                "records with input_ids."
            )
        kept_names = {file.name for file in kept}
        skipped = [file.name for file in files if file.name not in kept_names]
        self._guesses.update(unknown_format_guesses(skipped, source))
        return kept


def _owner(file: InputFile, look_up: Callable[[str], InputFile | None]) -> InputFile:
    """Return the file of ids whose index, mask or metadata `file` is, or else `file` itself.

    `look_up` returns the file at a path, or None. Raises `TokenmillError` if `file` has one of the
    `_INDEX_SUFFIXES` and its file of ids is missing.
    """
    names = list(owner_names(file.name))
    for name in names:
        if owner := look_up(name):
            return owner
    if names and file.name.endswith(_INDEX_SUFFIXES):
        raise TokenmillError(f"{file.name} belongs to {names[0]}, which is missing. Copy it too.")
    return file


def _file_if_present(name: str, spool: Spool) -> InputFile | None:
    """Return the file at the path or URL `name`, or None if there is none.

    A folder gives None too, and so does a request that the server refuses. A network failure is
    raised. `spool` stores input that can be read only once.
    """
    if not is_url(name) and not os.path.isfile(os.path.expanduser(name)):
        return None
    with suppress(RefusedRequest):
        listing = list_files(name, spool)
        if listing.kind == "file" and listing.entries:
            return listing.entries[0].file
    return None


def validation_files(files: list[InputFile]) -> list[int]:
    """Return the indices of the files whose paths name them as validation or test data.

    An empty file is never among them. The list is empty unless another file is named as training
    data. If other files are there but none is named so, the names may mean something else, and
    there is only a warning.
    """
    paths = without_shared_folders([file.name for file in files])
    roles = [is_held_out_path(path) for path in paths]
    # An export for nanoGPT has an empty val.bin if its dataset has no validation split.
    held_out = [index for index, role in enumerate(roles) if role and files[index].size]
    if len(held_out) in (0, len(files)):
        return []
    shown = abbreviate_paths([files[index].name for index in held_out])
    if False not in roles:
        warn(
            f"{shown} may be held-out data, but no other file has 'train' in its path, so it is "
            "imported like the other files. To keep it out of training, import it separately."
        )
        return []
    log.info("%s", printable(f"The validation split is {shown}, so --val is not used."))
    return held_out
