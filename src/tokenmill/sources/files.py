"""Turn what the user typed into a list of files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import msgspec

from tokenmill.checksums import file_checksum
from tokenmill.errors import TokenmillError
from tokenmill.progress import warn
from tokenmill.sources import remote

Inputs = str | Path | Sequence[str | Path]

FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "csv",
}
_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying)([._-][a-z]{2}([_-][a-z]{2})?)?(\.(md|txt|rst))?"
    r"|dataset_(infos?|dict)\.json|_success"
)
_LARGEST_HASHED_PREVIEW = 2**30


class InputFile(msgspec.Struct, frozen=True):
    """`name` is as the user would say it. `version` is a content hash, or a remote file's ETag."""

    name: str
    location: str
    size: int
    version: str = ""

    @property
    def is_remote(self) -> bool:
        return remote.is_url(self.location)

    @property
    def suffix(self) -> str:
        return _data_suffix(self.name)

    @property
    def is_named_compressed(self) -> bool:
        return bool(_COMPRESSED_SUFFIX.search(self.name.lower()))


def _data_suffix(name: str) -> str:
    return PurePosixPath(_COMPRESSED_SUFFIX.sub("", name.lower())).suffix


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
    wanted = [file for file in visible if how == "glob" or _is_data(file)]
    if others := [file.name for file in visible if how != "glob" and not _is_data(file)]:
        warn(
            f"Left out {len(others):,} file(s) of no known format in {text}, such as {others[0]}. "
            "Name them, or give a glob, to read them as plain text."
        )
    if listed and all(file.location.startswith(written) for _, file in listed):
        raise TokenmillError(f"{text} lies within the output folder. Choose another output.")
    if not wanted:
        raise TokenmillError(f"No input found at {text}. Check the path, or the glob's pattern.")
    return wanted


def _is_data(file: InputFile) -> bool:
    return file.suffix in FORMAT_OF_SUFFIX


def _is_clutter(inner_path: str) -> bool:
    parts = inner_path.lower().split("/")
    hidden = any(part.startswith((".", "~$")) or part == "__macosx" for part in parts)
    return hidden or bool(_ABOUT_THE_DATA.fullmatch(parts[-1]))


def _list_local(text: str) -> tuple[str, list[tuple[str, InputFile]]]:
    """Say whether `text` is a file, a folder or a glob, and give each file's path inside it."""
    if os.path.isdir(text):
        return "folder", list(_walk(text))
    if os.path.lexists(text):
        return "file", [(text, _local_file(text))]
    if not glob.has_magic(text):
        raise TokenmillError(f"{text} does not exist. Check the path.")
    found = []
    for match in glob.glob(text, recursive=True):
        if not os.path.isdir(match):
            found.append((os.path.basename(match), _local_file(match)))
        elif "**" not in text:
            found += [entry for entry in _walk(match) if _is_data(entry[1])]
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
                yield os.path.relpath(path, root), _local_file(path)


def _local_file(path: str) -> InputFile:
    if not os.path.isfile(path):
        raise TokenmillError(f"{path} is a pipe or a broken link. Input must be regular files.")
    location = os.path.realpath(path)
    if re.search("[\ud800-\udfff]", path + location):
        raise TokenmillError(f"The name {path} is not UTF-8. Rename the file.")
    return InputFile(os.path.normpath(path), location, os.path.getsize(path))


def _local_version(file: InputFile, *, by_time: bool) -> str:
    path = Path(file.location)
    return f"modified {path.stat().st_mtime_ns}" if by_time else file_checksum(path)


def current_version(file: InputFile) -> str | None:
    """The version that a file has now, taken as its recorded one was; None if it is gone."""
    if file.is_remote:
        return find_files(file.location)[0].version
    by_time = file.version.startswith("modified")
    return _local_version(file, by_time=by_time) if os.path.isfile(file.location) else None


def with_versions(files: Iterable[InputFile], *, preview: bool = False) -> list[InputFile]:
    """Hash each local file. A `preview` of a large corpus goes by modification times instead."""
    from concurrent.futures import ThreadPoolExecutor

    files = list(files)
    by_time = preview and sum(file.size for file in files) > _LARGEST_HASHED_PREVIEW

    def versioned(file: InputFile) -> InputFile:
        if file.is_remote:
            return file
        return msgspec.structs.replace(file, version=_local_version(file, by_time=by_time))

    with ThreadPoolExecutor() as pool:
        return list(pool.map(versioned, files))
