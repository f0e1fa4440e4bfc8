"""Match a file of ids with its sidecars: the index, loss mask and metadata that lie beside it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

Role = Literal["index", "mask", "metadata"]


class _SidecarName(NamedTuple):
    """A sidecar of a file with `suffix` has that file's name, with `old` replaced by `new`."""

    role: Role
    suffix: str
    old: str
    new: str


_SIDECAR_NAMES = (
    _SidecarName("index", ".bin", ".bin", ".idx"),  # Megatron
    _SidecarName("index", ".ds", ".ds", ".ds.index"),  # datatrove
    _SidecarName("mask", ".ds", ".ds", ".ds.loss"),
    _SidecarName("metadata", ".ds", ".ds", ".ds.metadata"),
    _SidecarName("index", ".npy", ".npy", ".csv.gz"),  # OLMo
    _SidecarName("mask", ".npy", "input_ids.npy", "label_mask.npy"),
    _SidecarName("mask", ".npy", "token_ids", "labels_mask"),  # open-instruct
    _SidecarName("mask", ".npy", "ids.npy", "mask.npy"),  # `tokenmill export`
)


def sidecar_names(token_file: str) -> Iterator[tuple[Role, str]]:
    """Yield the role and the path or URL of each sidecar that `token_file` may have."""
    for each in _SIDECAR_NAMES:
        if name := _renamed(token_file, each.old, each.new, each.suffix):
            yield each.role, name


def owner_names(sidecar: str) -> Iterator[str]:
    """Yield the path or URL of each file of ids whose sidecar would be called `sidecar`."""
    for each in _SIDECAR_NAMES:
        owner = _renamed(sidecar, each.new, each.old)
        if owner and (each.role, sidecar) in sidecar_names(owner):
            yield owner


def _renamed(path: str, old: str, new: str, suffix: str = "") -> str | None:
    """Return `path` with the last `old` in the file's own name replaced by `new`.

    Return None if that name has no `old`, or does not end in `suffix`. In a URL such as
    `zip://a.bin::all.zip`, the file is the one inside the archive.
    """
    inner_path, separator, archive = path.partition("::")
    folder, slash, name = inner_path.rpartition("/")
    before, found, after = name.rpartition(old)
    if not found or not name.endswith(suffix):
        return None
    return f"{folder}{slash}{before}{new}{after}{separator}{archive}"
