"""Turn what the user typed into a list of files."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from tokenmill.core.errors import TokenmillError
from tokenmill.core.options import Flag
from tokenmill.core.progress import warn
from tokenmill.runner.output import Output
from tokenmill.sources import remote
from tokenmill.sources.formats import format_by_name
from tokenmill.sources.input_file import InputFile, with_versions
from tokenmill.sources.options import ReadOptions

Inputs = Annotated[str | Path | Sequence[str | Path], Flag("INPUT")]

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying)([._-][a-z]{2}([_-][a-z]{2})?)?(\.(md|txt|rst))?"
    r"|dataset_(infos?|dict)\.json|_success"
)


def find_files(inputs: Inputs, output: Path | None = None) -> list[InputFile]:
    """List the files in order, each once. Folders and globs never pick up the `output` folder."""
    typed = [inputs] if isinstance(inputs, str | Path) else inputs
    files: dict[str, InputFile] = {}
    for text in map(str, typed):
        for file in _expand(text, output):
            if files.setdefault(file.location, file) is not file:
                warn(f"{file.name} is named more than once, and is read once.")
    if not files:
        raise TokenmillError("No input was given.")
    return list(files.values())


def _expand(text: str, output: Path | None) -> list[InputFile]:
    if remote.is_url(text):
        how, found = remote.list_files(text)
        listed = [(inner, InputFile(url, url, size, etag)) for inner, url, size, etag in found]
    else:
        how, listed = _list_local(os.path.expanduser(text.removeprefix("file://")))
    if how == "file":
        return [file for _, file in listed]
    written = () if output is None else (f"{output.resolve()}{os.sep}",)
    visible = [
        file
        for inner, file in sorted(listed, key=lambda entry: entry[1].name.split("/"))
        if not _is_clutter(inner) and not file.location.startswith(written)
    ]
    wanted = [file for file in visible if how == "glob" or format_by_name(file)]
    if others := [file.name for file in visible if how != "glob" and not format_by_name(file)]:
        warn(
            f"Left out {len(others):,} file(s) of no known format in {text}, such as {others[0]}. "
            "Name them, or give a glob, to read them as plain text."
        )
    if listed and all(file.location.startswith(written) for _, file in listed):
        raise TokenmillError(f"{text} lies within the output folder. Choose another output.")
    if not wanted:
        raise TokenmillError(f"No input found at {text}. Check the path, or the glob's pattern.")
    return wanted


def _is_clutter(inner_path: str) -> bool:
    parts = inner_path.lower().split("/")
    hidden = any(part.startswith((".", "~$")) or part == "__macosx" for part in parts)
    return hidden or bool(_ABOUT_THE_DATA.fullmatch(parts[-1]))


def _list_local(text: str) -> tuple[str, list[tuple[str, InputFile]]]:
    """Say whether `text` is a file, a folder or a glob, and give each file's path inside it."""
    if os.path.isdir(text):
        return "folder", list(_walk(text))
    if os.path.lexists(text):
        return "file", [(text, InputFile.at(text))]
    if not glob.has_magic(text):
        raise TokenmillError(f"{text} does not exist. Check the path.")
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
    yield with_versions(find_files(inputs, output.path), preview=reading.limit is not None)
