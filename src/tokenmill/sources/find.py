"""Turn the user's input argument into an ordered list of files.

1. `arguments.resolve_sources` divides the argument into paths or URLs, and Python objects.
2. A Python object or a pipe is copied to the spool, and becomes a file there.
3. A folder or a glob is listed, and `selection` chooses among its files.
4. A source tree, `code:DIR`, is listed by `source_trees`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import Flag
from tokenmill.core.progress import warn
from tokenmill.runner.output import Output
from tokenmill.sources import local
from tokenmill.sources.arguments import resolve_sources
from tokenmill.sources.guesses import Guess
from tokenmill.sources.input_file import FileList, InputFile, is_url, local_path
from tokenmill.sources.objects import copy_object
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.pipes import copy_pipe, is_pipe
from tokenmill.sources.remote import hub, stores, web
from tokenmill.sources.remote.retry import require_encoded_password, without_secrets
from tokenmill.sources.selection import select_files
from tokenmill.sources.source_trees import find_source_trees, is_source_tree
from tokenmill.sources.spool import Spool
from tokenmill.sources.stored_datasets import refuse_manifest
from tokenmill.sources.versions import WhileHashing, with_versions

Inputs = Annotated[str | Path | Sequence[str | Path] | Iterable[Any], Flag("INPUT")]
# Returns the files to read for one path, folder, glob or URL. It may copy them to the spool.
Expand = Callable[[str, Spool], list[InputFile]]


@cache
def _process_spool() -> Spool:
    """Return the one spool that lasts as long as this process."""
    return Spool()


def find_files(
    inputs: Inputs,
    output: Path | None = None,
    spool: Spool | None = None,
    *,
    evaluation: bool = False,
    guesses: set[Guess] | None = None,
    expand: Expand | None = None,
) -> list[InputFile]:
    """Return the files that `inputs` stands for, in order and each once.

    Args:
        inputs: Paths, folders, globs, `code:DIR`, URLs, pipes, or Python objects such as a table.
        output: The command's output folder, which folders and globs never take in.
        spool: Where to copy input that can be read only once. By default, such copies last as long
            as the process.
        evaluation: Of a data set with splits, take the test and validation splits instead of the
            training split.
        guesses: Gets an entry for each guess that is made, such as for each skipped file.
        expand: Chooses the files of each path in place of the usual rules, which are for text.

    Raises:
        TokenmillError: There is no input, or one of the inputs leads to no file.
    """
    sources = find_sources(
        inputs, output, spool, evaluation=evaluation, guesses=guesses, expand=expand
    )
    return [file for _, files in sources for file in files]


def find_sources(
    inputs: Inputs,
    output: Path | None = None,
    spool: Spool | None = None,
    *,
    evaluation: bool = False,
    guesses: set[Guess] | None = None,
    expand: Expand | None = None,
) -> list[tuple[str, list[InputFile]]]:
    """Return the input files, grouped by the argument that led to them, as (name, files) pairs.

    The name is the folder or glob as it was typed if that has several files, and otherwise the
    first file's. A file that an earlier input led to is skipped, with a warning. Pipes and Python
    objects are read now, into temporary files. Raises a TokenmillError if there is no input, or if
    one leads to no file.

    `inputs` are paths, folders, globs, URLs or data objects. Folders and globs skip the `output`
    folder. `spool` holds the temporary files, which by default last as long as the process. With
    `evaluation`, a data set gives its test and validation splits instead of its training split.
    Choices such as skipping a file are added to `guesses`. `expand(path, spool)`, if given, returns
    each path's files in place of the usual rules.
    """
    spool = spool or _process_spool()
    if guesses is None:
        guesses = set()
    sources = []
    seen_locations: set[str] = set()
    # A pipe that is named twice cannot be read again, so its first copy is looked up here.
    copies: dict[str, InputFile] = {}
    resolved = resolve_sources(inputs, guesses)
    trees = find_source_trees(filter(is_source_tree, resolved), output, guesses)
    for source in resolved:
        if not isinstance(source, str):
            found = copy_object(source, spool, evaluation, guesses)
        elif source in trees:
            found = trees[source]
        elif source in copies:
            found = [copies[source]]
        else:
            if expand:
                found = expand(source, spool)
            else:
                found = _expand(source, output, spool, evaluation, guesses)
            if len(found) == 1 and found[0].copy:
                copies[source] = found[0]
        files = []
        repeated = []
        for file in found:
            if file.location in seen_locations:
                repeated.append(file.name)
            else:
                seen_locations.add(file.location)
                files.append(file)
        if repeated:
            others = f" So are {len(repeated) - 1:,} more." if len(repeated) > 1 else ""
            warn(f"{repeated[0]} is named more than once, and is read once.{others}")
        if not files:
            continue
        if isinstance(source, str) and len(found) > 1:
            sources.append((without_secrets(source), files))
        else:
            sources.append((files[0].name, files))
    if not sources:
        raise TokenmillError("No input was given.")
    return sources


@contextmanager
def versioned_files(
    inputs: Inputs,
    output: Output,
    reading: ReadOptions,
    guesses: set[Guess],
    while_hashing: WhileHashing | None = None,
) -> Iterator[list[InputFile]]:
    """Find and hash the input files of a job that writes to `output`, and yield them as a list.

    Call it before `output` is opened, since the files identify the job. `reading` decides where
    copying a pipe may stop, and a large input under `--limit` gets modification times in place of
    hashes. The guesses made in finding them are added to `guesses`. Copies of pipes and Python
    objects are deleted when the context ends. `while_hashing` may be called with the files while
    another process hashes them.
    """
    with Spool(output.spool_folder(), reading) as spool:
        files = find_files(inputs, output.path, spool, guesses=guesses)
        yield with_versions(files, preview=reading.limit is not None, meanwhile=while_hashing)


def list_files(typed: str, spool: Spool) -> FileList:
    """List the files at the path, glob or URL that the user `typed`, of whatever format or split.

    The result has their `entries`, and the `kind`: "file", "folder" or "glob". A local folder is
    listed at any depth, and names in it that start with a dot go to `hidden` instead. A pipe, or a
    URL that cannot be read by range, is read now into a temporary file in `spool`.

    Raises TokenmillError if a local path does not exist. A local glob may match nothing.
    """
    if is_url(typed):
        require_encoded_password(typed)
    if web.is_web(typed):
        return web.list_files(typed, spool.save_copy)
    if hub.is_repository(typed):
        return hub.list_files(typed)
    if is_url(typed):
        return stores.list_files(typed, spool.save_copy)
    if is_pipe(typed):
        return FileList.of_one(copy_pipe(typed, spool))
    return local.list_files(local_path(typed))


def _expand(
    typed: str, output: Path | None, spool: Spool, evaluation: bool, guesses: set[Guess]
) -> list[InputFile]:
    """Return the files to read for one typed path, folder, glob or URL, sorted by name.

    A file that is named on its own is always read, but a dataset's manifest raises a
    TokenmillError. A folder or glob skips the `output` folder, and also hidden files, metadata and
    other splits, which it adds to `guesses`. With `evaluation`, it gives the test and validation
    splits instead of the training split. A pipe is copied into `spool`.
    """
    file_list = list_files(typed, spool)
    if file_list.kind != "file":
        return select_files(file_list, typed, output, evaluation, guesses)
    files = [entry.file for entry in file_list.entries]
    for file in files:
        refuse_manifest(file)
    return files
