"""Turn what the user typed into a list of files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import Flag
from tokenmill.core.progress import warn
from tokenmill.runner.output import Output
from tokenmill.sources import splits
from tokenmill.sources.formats import format_by_name
from tokenmill.sources.input_file import InputFile, Listing, is_url, with_versions
from tokenmill.sources.objects import copy_object, sources_in
from tokenmill.sources.options import ReadOptions
from tokenmill.sources.pipes import copy_pipe, is_pipe
from tokenmill.sources.remote import hub, stores, web
from tokenmill.sources.remote.retry import without_secrets
from tokenmill.sources.spool import Spool

Inputs = Annotated[str | Path | Sequence[str | Path] | Iterable[Any], Flag("INPUT")]

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying)([._-][a-z]{2}([_-][a-z]{2})?)?(\.(md|txt|rst))?"
    r"|dataset_(infos?|dict)\.json|_success|cache-[0-9a-f]{16}.*\.arrow"
)
_spool_of_the_process = cache(Spool)


def find_files(
    inputs: Inputs,
    output: Path | None = None,
    spool: Spool | None = None,
    *,
    evaluation: bool = False,
) -> list[InputFile]:
    """List the files in order, each once. Folders and globs never pick up the `output` folder.

    What can be read only once is copied to `spool`, or to one that lasts as long as the process.
    Of a data set with splits, these are the files to train on, or else those for `evaluation`.
    """
    sources = find_sources(inputs, output, spool, evaluation=evaluation)
    return [file for _, files in sources for file in files]


def find_sources(
    inputs: Inputs,
    output: Path | None = None,
    spool: Spool | None = None,
    *,
    evaluation: bool = False,
) -> list[tuple[str, list[InputFile]]]:
    """The same files, under a name for the input that led to them."""
    spool = spool or _spool_of_the_process()
    sources, seen = [], set[str]()
    copied: dict[str, list[InputFile]] = {}
    for source in sources_in(inputs):
        if not isinstance(source, str):
            found = copy_object(source, spool, evaluation)
        else:
            found = copied.get(source) or _expand(source, output, spool, evaluation)
            copied[source] = [file for file in found[:1] if file.copy and len(found) == 1]
        files = []
        for file in found:
            if file.location in seen:
                warn(f"{file.name} is named more than once, and is read once.")
            else:
                seen.add(file.location)
                files.append(file)
        if files:
            is_many = isinstance(source, str) and len(found) > 1
            sources.append((without_secrets(source) if is_many else files[0].name, files))
    if not sources:
        raise TokenmillError("No input was given.")
    return sources


def _list(text: str, spool: Spool) -> Listing:
    if web.is_web(text):
        return web.list_files(text, spool.keep)
    if is_url(text):
        return hub.list_files(text) if hub.is_repository(text) else stores.list_files(text)
    if is_pipe(text):
        return "file", [(text, copy_pipe(text, spool))]
    return _list_local(os.path.expanduser(text.removeprefix("file://")))


def _expand(typed: str, output: Path | None, spool: Spool, evaluation: bool) -> list[InputFile]:
    how, listed = _list(typed, spool)
    if how == "file":
        return [file for _, file in listed]
    text = without_secrets(typed)
    written = () if output is None else (f"{output.resolve()}{os.sep}",)
    if listed and all(file.location.startswith(written) for _, file in listed):
        raise TokenmillError(f"{text} lies within the output folder. Choose another output.")
    data = splits.without_leftovers([file for _, file in listed])
    visible = [
        (inner, file)
        for inner, file in sorted(listed, key=lambda entry: entry[1].name.split("/"))
        if file in data and not _is_clutter(inner) and not file.location.startswith(written)
    ]
    if how == "folder" and (others := [f.name for _, f in visible if not format_by_name(f)]):
        if len(others) == len(visible):
            suffix = Counter(Path(name).suffix for name in others).most_common(1)[0][0]
            raise TokenmillError(
                f"No file in {text} has a known format. To read them as plain text, give a glob "
                f"in quotes, such as '{text.rstrip('/')}/**/*{suffix}'."
            )
        warn(
            f"Left out {len(others):,} file(s) of no known format in {text}, such as {others[0]}. "
            "Name them, or give a glob, to read them as plain text."
        )
    wanted = [(inner, file) for inner, file in visible if how == "glob" or format_by_name(file)]
    if not wanted:
        raise TokenmillError(
            f"No input found at {text[:200]}. Check the path, or the glob's pattern."
            + " A glob takes no {a,b}: give one for each." * ("{" in text)
        )
    if how == "folder" and splits.is_data_set(typed, [inner for inner, _ in listed]):
        by_path = dict(wanted)
        return [by_path[path] for path in splits.choose_splits(list(by_path), text, evaluation)]
    files = [file for _, file in wanted]
    splits.warn_of_mixed_splits([file.name for file in files if format_by_name(file)], text)
    return files


def _is_clutter(inner_path: str) -> bool:
    parts = inner_path.lower().split("/")
    hidden = any(part.startswith((".", "~$")) or part == "__macosx" for part in parts)
    return hidden or bool(_ABOUT_THE_DATA.fullmatch(parts[-1]))


def _list_local(text: str) -> Listing:
    if os.path.isdir(text):
        return "folder", list(_walk(text))
    if os.path.lexists(text):
        return "file", [(text, InputFile.at(text))]
    if not glob.has_magic(text):
        hint = " If these are documents, pass iter(texts) in Python." * (" " in text.strip())
        raise TokenmillError(f"{text[:200]} does not exist. Check the path.{hint}")
    found = []
    for match in glob.glob(text, recursive=True):
        if not os.path.isdir(match):
            found.append((os.path.basename(match), InputFile.at(match)))
        elif "**" not in text:
            found += [entry for entry in _walk(match) if format_by_name(entry[1])]
    return "glob", found


def _walk(root: str) -> Iterator[tuple[str, InputFile]]:
    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for folder, folders, names in os.walk(root, onerror=fail, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in names:
            if not name.startswith("."):
                path = os.path.join(folder, name)
                yield os.path.relpath(path, root), InputFile.at(path)


@contextmanager
def versioned_files(
    inputs: Inputs, output: Output, reading: ReadOptions
) -> Iterator[list[InputFile]]:
    """The files of a job that writes a dataset, each with its version, while the job runs."""
    with Spool(output.work, reading) as spool:  # where every node of a cluster can see it
        files = find_files(inputs, output.path, spool)
        yield with_versions(files, preview=reading.limit is not None)
