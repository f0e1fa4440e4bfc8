"""Find the data files in a folder from `datasets` or the hub, and the split of each file."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn
from tokenmill.sources.formats import open_input
from tokenmill.sources.guesses import SKIPPED_SPLIT, Guess
from tokenmill.sources.input_file import InputFile, local_path

# The words by which `datasets` knows a split in the name of a file or folder.
_SPLIT_WORD = re.compile(
    r"""
    (?<![^-._ 0-9])     # at the start, or after a separator or a digit
    (?: train(?:ing)?
      | (?P<held_out> val(?:id(?:ation)?)? | dev | test(?:ing)? | eval(?:uation)? )
    )
    (?![^-._ 0-9])      # at the end, or before a separator or a digit
    """,
    re.VERBOSE,
)
# As in train-00000-of-00004.parquet.
_NUMBERED_FILE = re.compile(r"-\d{5}-of-\d{5}")
_DATA_SET_METADATA = re.compile(r"dataset_(infos?|dict)\.json")
_LARGEST_STATE_FILE = 2**24
_MOST_PATHS_SHOWN = 3


class _SavedDataFile(msgspec.Struct):
    """An entry in the list of data files in a state.json."""

    filename: str


class _SavedDataSetState(msgspec.Struct):
    """The part of the state.json of `Dataset.save_to_disk` that lists the data files."""

    files: list[_SavedDataFile] = msgspec.field(name="_data_files")


def without_stale_files(files: list[InputFile]) -> set[InputFile]:
    """Return `files`, less those in a `save_to_disk` folder that its state.json does not list.

    Such a folder may also hold the caches of `Dataset.map`, and the files of an earlier save.

    Raises:
        TokenmillError: A state.json lists a file that is not among `files`.
    """
    saved_folders: set[str] = set()
    saved_paths: set[str] = set()
    for file in files:
        if os.path.basename(file.name) != "state.json":
            continue
        # A state.json with other content is an ordinary file.
        with suppress(msgspec.DecodeError), open_input(file, None) as (_, stream):
            content = stream.reader.read(_LARGEST_STATE_FILE)
            state = msgspec.json.decode(content, type=_SavedDataSetState)
            folder = os.path.dirname(file.name)
            saved_folders.add(folder)
            saved_paths.update(os.path.join(folder, each.filename) for each in state.files)
    missing = saved_paths - {file.name for file in files}
    if missing:
        raise TokenmillError(f"{min(missing)} is missing, which state.json lists. Copy it again.")
    return {
        file
        for file in files
        if file.name in saved_paths or os.path.dirname(file.name) not in saved_folders
    }


def is_data_set(folder: str, inner_paths: Sequence[str]) -> bool:
    """Return True if `datasets` or the hub laid out the folder, so that its names denote splits.

    The signs are an `hf://` URL, a name like `train-00000-of-00004`, or a metadata file of
    `datasets`. A local folder is also checked on disk for a data set card and the hub's cache.

    Args:
        folder: The path or URL as it was typed.
        inner_paths: The paths of all its files, relative to it.
    """
    if folder.startswith("hf://"):
        return True
    for name in map(os.path.basename, inner_paths):
        if _NUMBERED_FILE.search(name) or _DATA_SET_METADATA.fullmatch(name):
            return True
    root = Path(local_path(folder))
    with suppress(OSError), (root / "README.md").open("rb") as readme:
        if readme.read(3) == b"---":  # the YAML header of a data set card
            return True
    return os.path.isdir(root / ".cache/huggingface")


def is_held_out_path(path: str) -> bool | None:
    """Return True if `path` names a test or validation split, False for training, or else None.

    The words are `train`, `test`, `val`, `dev` and `eval`, and longer forms such as `validation`,
    in any letter case and between separators or digits. The first such word in the path decides,
    but a file name like `test-00000-of-00004` is searched before its folders.
    """
    names = path.lower().split("/")
    if _NUMBERED_FILE.search(names[-1]):
        names.insert(0, names[-1])
    for name in names:
        word = _SPLIT_WORD.search(name)
        if word:
            return bool(word["held_out"])
    return None


def choose_splits(
    paths: list[str], source: str, evaluation: bool, guesses: set[Guess]
) -> list[str]:
    """Return the `paths` to train on, or for `evaluation` those of the test and validation splits.

    `paths` are file paths or names of splits, and one that names no split counts as training data.
    If none is of the wanted kind, all are returned. The others are added to `guesses`, and a
    warning names them and their `source`.
    """
    chosen = [path for path in paths if bool(is_held_out_path(path)) == evaluation]
    if not chosen:
        return paths
    others = sorted(set(paths) - set(chosen))
    guesses.update(Guess(SKIPPED_SPLIT, path, f"of {source}") for path in others)
    if others:
        what = "all but the test and validation splits" if evaluation else "the held-out splits"
        warn(
            f"Left out {what} of {source}: {abbreviate_paths(others)}. "
            "To read one, name it as an input."
        )
    return chosen


def warn_of_mixed_splits(paths: list[str], source: str) -> None:
    """Warn if the `paths` of the folder or glob `source` name both training and held-out splits.

    The folders that all paths share are ignored.
    """
    inner_paths = without_shared_folders(paths)
    held_out = [path for path in inner_paths if is_held_out_path(path)]
    if held_out and any(is_held_out_path(path) is False for path in inner_paths):
        warn(
            f"{source} has both training and held-out files, and all are read, even "
            f"{abbreviate_paths(held_out)}. Name only those that you mean."
        )


def without_shared_folders(paths: list[str]) -> list[str]:
    """Return each of `paths` without the folders that all of them start with."""
    shared_length = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    return [path[shared_length:] for path in paths]


def abbreviate_paths(paths: list[str]) -> str:
    """Return the first few paths for a message, as in `a, b, c and 5 more`."""
    shown = ", ".join(paths[:_MOST_PATHS_SHOWN])
    if len(paths) > _MOST_PATHS_SHOWN:
        shown += f" and {len(paths) - _MOST_PATHS_SHOWN:,} more"
    return shown
