"""The folders of `datasets` and the hub: which files are their data, and which split each is of."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from tokenmill.core.errors import TokenmillError
from tokenmill.core.progress import warn
from tokenmill.sources.formats import open_input
from tokenmill.sources.input_file import InputFile

# The words by which `datasets` knows a split.
_SPLIT = re.compile(
    r"(?<![^-._ 0-9])(?:train(?:ing)?|(val(?:id(?:ation)?)?|dev|test(?:ing)?|eval(?:uation)?))"
    r"(?![^-._ 0-9])"
)
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
_DESCRIPTION = re.compile(r"dataset_(infos?|dict)\.json")


class _DataFile(msgspec.Struct):
    filename: str


class _State(msgspec.Struct):
    files: list[_DataFile] = msgspec.field(name="_data_files")


def without_leftovers(listed: list[InputFile]) -> set[InputFile]:
    """Of a folder from `save_to_disk`, only the files that its state.json lists are data.

    Beside them may lie the caches of `map`, and the shards of an earlier save.
    """
    saved: dict[str, set[str]] = {}
    for file in listed:
        if os.path.basename(file.name) == "state.json":
            with suppress(msgspec.DecodeError), open_input(file, None) as (_, stream):
                state = msgspec.json.decode(stream.reader.read(2**24), type=_State)
                saved[os.path.dirname(file.name)] = {each.filename for each in state.files}
    wanted = {os.path.join(folder, name) for folder in saved for name in saved[folder]}
    if missing := wanted - {file.name for file in listed}:
        raise TokenmillError(f"{min(missing)} is missing, which state.json lists. Copy it again.")
    return {f for f in listed if f.name in wanted or os.path.dirname(f.name) not in saved}


def is_data_set(folder: str, inner_paths: Sequence[str]) -> bool:
    """Whether the folder shows that `datasets` or the hub laid it out."""
    names = map(os.path.basename, inner_paths)
    if folder.startswith("hf://") or any(
        _SHARD.search(name) or _DESCRIPTION.fullmatch(name) for name in names
    ):
        return True
    root = Path(os.path.expanduser(folder.removeprefix("file://")))
    with suppress(OSError), (root / "README.md").open("rb") as card:
        if card.read(3) == b"---":
            return True
    return os.path.isdir(root / ".cache/huggingface")


def _is_for_evaluation(path: str) -> bool | None:
    """None if the path names no split. A shard's own name counts before its folders'."""
    parts = path.lower().split("/")
    for part in [parts[-1], *parts] if _SHARD.search(parts[-1]) else parts:
        if found := _SPLIT.search(part):
            return bool(found[1])
    return None


def choose_splits(paths: list[str], source: str, evaluation: bool) -> list[str]:
    """Those to train on, or else the test and validation splits. All, if there are no such."""
    chosen = [path for path in paths if bool(_is_for_evaluation(path)) == evaluation] or paths
    if others := sorted(set(paths) - set(chosen)):
        what = "all but the test and validation splits" if evaluation else "the held-out splits"
        warn(f"Left out {what} of {source}: {_some(others)}. To read one, name it as an input.")
    return chosen


def warn_of_mixed_splits(paths: list[str], source: str) -> None:
    shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    paths = [path[shared:] for path in paths]
    kinds = {path: _is_for_evaluation(path) for path in paths}
    if {True, False} <= set(kinds.values()):
        warn(
            f"{source} has both training and held-out files, and all are read, even "
            f"{_some([path for path in paths if kinds[path]])}. Name only those that you mean."
        )


def _some(paths: list[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")
