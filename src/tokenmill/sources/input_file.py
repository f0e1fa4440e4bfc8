"""An input file, its version, and the check that it stays as it is while a job reads it."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.core.hashing import checksum_of_ranges, file_checksum, value_checksum
from tokenmill.runner.job import JobInput

if TYPE_CHECKING:
    from tokenmill.sources.formats.format import Format

# Marks an input as a source tree.
CODE_PREFIX = "code:"

_COMPRESSED_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
# A file of up to this many bytes is hashed in about the time that a tokenizer takes to load. Its
# version is its plain checksum. A larger one is hashed in ranges, by many threads.
_LARGEST_HASHED_WHOLE = 2**31
_TIME_VERSION_PREFIX = "modified "
_RANGES_VERSION_PREFIX = "ranges "


class FileStamp(NamedTuple):
    """A local file's size and times. Any write, or a swap for another file, changes one of them."""

    size: int
    mtime_ns: int
    ctime_ns: int


def stamp_of(file: str | int) -> FileStamp:
    """Return the present stamp of a file, given its path or its descriptor."""
    status = os.stat(file)
    return FileStamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def is_url(text: str) -> bool:
    """Return True if `text` starts with a scheme such as `s3://`, other than `file://`."""
    return bool(re.match(r"(?!file:)[a-z][a-z0-9+]*://", text))


def local_path(typed: str) -> str:
    """Return a local input as the user typed it, but without `file://` and with `~` expanded."""
    return os.path.expanduser(typed.removeprefix("file://"))


class TreeEntry(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The place of a file in a source tree.

    Attributes:
        repo: The name of its repository, which no other repository of the same input has.
        path: Its path in the repository, with forward slashes.
        left_out: The reason why it is never opened, such as being a symbolic link, or "".
    """

    repo: str
    path: str
    left_out: str = ""

    def as_read_as(self) -> str:
        """Return the text that stands for this entry in `JobInput.read_as`."""
        return CODE_PREFIX + msgspec.json.encode(self).decode()

    @classmethod
    def of(cls, stored: JobInput) -> "TreeEntry | None":
        """Return the entry of a dataset's stored input, or None if it was in no source tree."""
        if not stored.read_as or not stored.read_as.startswith(CODE_PREFIX):
            return None
        return msgspec.json.decode(stored.read_as.removeprefix(CODE_PREFIX), type=cls)


class InputFile(msgspec.Struct, frozen=True):
    """A local or remote file to read. Manifests store only its first four fields.

    Attributes:
        name: The name as the user would say it.
        location: The resolved path or URL. Input that cannot be found again, such as a pipe, has
            a name in angle brackets.
        size: The size in bytes as stored, which may be compressed.
        version: A text that changes with the content: a checksum, a modification time, or a remote
            file's ETag. A local file has none until `versioned` gives it one.
        stamp: The stamp that a local file had when it was found. None for a remote file.
        copy: The path of the temporary copy from which it is read, if it can be read only once.
        address: For a file on the Hugging Face hub, its download URL at one commit.
        tree: For a file that `code:DIR` found, its repository and path.
    """

    name: str
    location: str
    size: int
    version: str = ""
    stamp: FileStamp | None = None
    copy: str = ""
    address: str = ""
    tree: TreeEntry | None = None

    @classmethod
    def left_out(cls, name: str, location: str, tree: TreeEntry) -> "InputFile":
        """Describe a path in a source tree that is never opened. It has no size and no stamp."""
        return cls(name, location, size=0, version=value_checksum(tree), tree=tree)

    @classmethod
    def at(cls, path: str) -> "InputFile":
        """Return the local file at `path` as an input, with its present size and times.

        Its content is not read, so it has no checksum in `version` yet.

        Raises:
            TokenmillError: It is not a regular file, or its name is not UTF-8.
        """
        if not os.path.isfile(path):
            raise TokenmillError(
                f"{path} is a broken link, a device, or a pipe not named on its own. "
                "Remove it, or name the inputs one by one."
            )
        location = os.path.realpath(path)
        stamp = stamp_of(path)
        # Python turns the bytes of a file name that are not UTF-8 into lone surrogates.
        if re.search("[\ud800-\udfff]", path + location):
            raise TokenmillError(f"The name {path} is not UTF-8. Rename the file.")
        return cls(name=os.path.normpath(path), location=location, size=stamp.size, stamp=stamp)

    @property
    def is_remote(self) -> bool:
        """Whether it is read over the network, and not from a local file or copy."""
        return not self.copy and is_url(self.location)

    @property
    def is_one_shot(self) -> bool:
        """Whether it came from a pipe, an object or a signed URL, and so cannot be found again."""
        return self.location.startswith("<")

    @property
    def is_left_out(self) -> bool:
        """Whether it is a path in a source tree that is listed, and never opened."""
        return self.tree is not None and bool(self.tree.left_out)

    @property
    def path(self) -> str:
        """The local path of its bytes. A remote file has none, and gives its URL."""
        return self.copy or self.location

    @property
    def suffix(self) -> str:
        """The suffix that names its format, in lower case: `.csv` for `A.CSV.gz`."""
        name = (self.copy or self.name).lower()
        return PurePosixPath(_COMPRESSED_SUFFIX.sub("", name)).suffix

    @property
    def is_named_compressed(self) -> bool:
        """Whether its name ends in a suffix such as `.gz`. The content is not looked at."""
        if self.tree:  # nothing in a source tree is decompressed
            return False
        return bool(_COMPRESSED_SUFFIX.search((self.copy or self.name).lower()))

    @property
    def is_hashed(self) -> bool:
        """Whether its version is a checksum of its content, and so the same wherever it lies."""
        if not self.version or self.is_remote:
            return False
        return not self.version.startswith(_TIME_VERSION_PREFIX)

    @property
    def is_hashed_in_ranges(self) -> bool:
        """Whether it is so large that `versioned` hashes it with several threads."""
        return self.size > _LARGEST_HASHED_WHOLE

    @property
    def preset_format(self) -> "Format | None":
        """The format that reads its bytes as they are stored, or None if that is to be detected.

        Only a file of token ids has one, since its first bytes may look like any other format's.
        """
        return None

    @property
    def sidecars(self) -> Sequence["InputFile"]:
        """The other files that are read together with it, such as the index of a file of ids."""
        return ()

    def as_job_input(self) -> JobInput:
        """Return this file as part of a job's identity, with the way in which it is read.

        The result has its name, location, size and version, so call `versioned` on a local file
        first. Its `read_as` is the suffix, such as `.csv` or `.csv compressed`, or for a file that
        `code:DIR` found, its repository and path.
        """
        if self.tree:
            read_as = self.tree.as_read_as()
        elif self.is_named_compressed:
            read_as = f"{self.suffix} compressed"
        else:
            read_as = self.suffix
        return JobInput(self.name, self.location, self.size, self.version, read_as)

    def versioned(self, *, by_time: bool) -> "InputFile":
        """Return this file with its checksum as `version`, or its modification time if `by_time`.

        A remote file, or a temporary copy that has a version, is returned as it is.

        Raises:
            TokenmillError: The file has changed since it was found.
        """
        return self._versioned(by_time=by_time, in_ranges=self.is_hashed_in_ranges)

    def versioned_like(self, recorded: "InputFile") -> "InputFile":
        """Return this file with a `version` of the same kind as `recorded` has, to compare them.

        Earlier releases hashed a file of any size in one piece. Raises as `versioned` does.
        """
        in_ranges = is_checksum_of_ranges(recorded.version)
        return self._versioned(by_time=not recorded.is_hashed, in_ranges=in_ranges)

    def _versioned(self, *, by_time: bool, in_ranges: bool) -> "InputFile":
        """Return this file with its checksum as `version`, or its modification time if `by_time`.

        With `in_ranges`, the checksum is `checksum_of_ranges`. Raises as `versioned` does.
        """
        if self.stamp is None or (self.copy and self.version):
            return self
        if by_time:
            version = f"{_TIME_VERSION_PREFIX}{self.stamp.mtime_ns}"
        else:
            version = _content_version(self.path, in_ranges=in_ranges)
        if stamp_of(self.path) != self.stamp:
            raise self.changed_error()
        return msgspec.structs.replace(self, version=version)

    def changed_error(self) -> TokenmillError:
        """Return the error to raise if this file changes during a run."""
        return TokenmillError(
            f"{self.name} changed while it was read. Run again once nothing is writing to it."
        )

    def require_unchanged(self) -> FileStamp:
        """Raise TokenmillError if this local file has changed since it was found, or is gone.

        Otherwise return its present size and times. If those differ but the file has a checksum, it
        is hashed again, so merely touching it is no change.
        """
        try:
            stamp = stamp_of(self.path)
        except FileNotFoundError:
            raise self.changed_error() from None
        if stamp == self.stamp:
            return stamp
        if self.is_hashed and _has_version(self.path, stamp, self.version):
            return stamp
        raise self.changed_error()


class ListedFile(NamedTuple):
    """A file that was found in a folder or by a glob.

    Attributes:
        inner_path: Its path relative to the folder. For a file that was matched or named itself,
            its base name.
        file: The file.
        is_in_matched_folder: Whether a glob matched a folder above it, and not the file itself.
    """

    inner_path: str
    file: InputFile
    is_in_matched_folder: bool = False


PathKind = Literal["file", "folder", "glob"]


class FileList(NamedTuple):
    """All files at a path or URL that the user typed, before any is filtered out.

    Attributes:
        kind: What the path turned out to be.
        entries: The files, in no particular order.
        hidden: The hidden files and folders of a local folder, which are not looked into.
    """

    kind: PathKind
    entries: list[ListedFile]
    hidden: Sequence[str] = ()

    @classmethod
    def of_one(cls, file: InputFile) -> "FileList":
        """Return the list for a file that was named on its own."""
        return cls("file", [ListedFile(os.path.basename(file.name), file)])


def is_checksum_of_ranges(version: str) -> bool:
    """Return True if a file's `version` comes from hashing it in ranges, and not in one piece."""
    return version.startswith(_RANGES_VERSION_PREFIX)


def _content_version(path: str, *, in_ranges: bool) -> str:
    """Hash the file at `path`, in one piece or in parallel ranges, and return that as a version."""
    if in_ranges:
        return _RANGES_VERSION_PREFIX + checksum_of_ranges(Path(path))
    return file_checksum(Path(path))


@lru_cache(1024)
def _has_version(path: str, stamp: FileStamp, version: str) -> bool:
    """Return True if the file's content hashes to `version`. `stamp` only keys the cache."""
    return _content_version(path, in_ranges=is_checksum_of_ranges(version)) == version


def require_unchanged(files: Iterable[InputFile]) -> None:
    """Raise a TokenmillError if any of the local `files` has changed since it was found."""
    for file in files:
        # A remote file is checked at the end of each read.
        if not (file.is_remote or file.is_left_out):
            file.require_unchanged()
