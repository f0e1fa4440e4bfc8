"""Read a checkpoint's tensors one at a time, and write safetensors files in the same way."""

import json
import math
import shutil
import struct
import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

SAFETENSORS_FILE = "model.safetensors"
SAFETENSORS_INDEX = "model.safetensors.index.json"
# The files by which a checkpoint is found, in transformers' order of preference.
ENTRY_FILES = (
    SAFETENSORS_FILE,
    SAFETENSORS_INDEX,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)

# safetensors' names for the types in which unquantized weights are stored.
FLOAT_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}
_OTHER_TYPES = {
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_TYPES = FLOAT_TYPES | _OTHER_TYPES
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}
# A safetensors file starts with the length of its JSON header.
_HEADER_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 8


class StoredTensor(NamedTuple):
    """What is known about a tensor without reading it.

    Attributes:
        file: The name of the file that holds it.
        type_name: Its type as safetensors names it, such as `BF16`.
        shape: Its shape.
        size: Its size in bytes.
    """

    file: str
    type_name: str
    shape: tuple[int, ...]
    size: int

    @classmethod
    def of(cls, file: str, dtype: Any, shape: Any) -> "StoredTensor":
        """Describe a tensor of a torch `dtype` and a `shape`."""
        return cls(file, _TYPE_NAMES[dtype], tuple(shape), math.prod(shape) * dtype.itemsize)

    @property
    def item_size(self) -> float:
        """The bytes that one element takes."""
        return self.size / max(math.prod(self.shape), 1)

    def replace(self, *, shape: Any, dtype: Any = None) -> "StoredTensor":
        """Describe a tensor in the same file with this `shape`, and this torch `dtype` if given."""
        if dtype is None and tuple(shape) == self.shape:
            return self
        return self.of(self.file, dtype or _TYPES[self.type_name], shape)


def shard_names(entry_file: Path) -> list[str]:
    """Return the names of the files that an index lists, or else that of `entry_file` itself."""
    if entry_file.suffix != ".json":
        return [entry_file.name]
    return sorted(set(json.loads(entry_file.read_bytes())["weight_map"].values()))


class WeightFiles:
    """The safetensors or PyTorch files of a checkpoint.

    Attributes:
        folder: The folder that holds them.
        files: Their names.
        tensors: Each tensor's description, by its stored name.
    """

    def __init__(self, folder: Path) -> None:
        """List the tensors in `folder`. Raises an OSError if it has no weights."""
        entry_files = [folder / name for name in ENTRY_FILES if (folder / name).is_file()]
        if not entry_files:
            raise FileNotFoundError(f"It has no {SAFETENSORS_FILE} or pytorch_model.bin.")
        self.folder = folder
        self.files = shard_names(entry_files[0])
        self.tensors: dict[str, StoredTensor] = {}
        self._is_safetensors = ".safetensors" in entry_files[0].name
        self._index = json.loads(entry_files[0].read_bytes()) if len(self.files) > 1 else {}
        self._offsets: dict[str, int] = {}
        self._metadata: dict[str, dict[str, str]] = {}
        self._unpickled: dict[str, dict[str, Any]] = {}
        for file in self.files:
            if Path(file).name != file:
                raise ValueError(f"Its index names {file}, which is in another folder.")
            if self._is_safetensors:
                self._read_header(file)
            else:
                for name, tensor in self._unpickle(file).items():
                    self.tensors[name] = StoredTensor.of(file, tensor.dtype, tensor.shape)

    def read(self, name: str) -> Any:
        """Return a copy of the stored tensor `name`, in its stored type."""
        file = self.tensors[name].file
        if not self._is_safetensors:
            return self._unpickle(file)[name].detach().clone()
        # The file is closed each time, since the pages of an open one count as our memory.
        with safe_open(self.folder / file, "pt") as opened:
            return opened.get_tensor(name).clone()

    def write_copy(
        self,
        folder: Path,
        changed: Mapping[str, StoredTensor],
        value_of: Callable[[str], Any],
        omitted: Collection[str] = (),
    ) -> None:
        """Copy the checkpoint to `folder` as safetensors, replacing or omitting some tensors.

        An index is written too if there are several shards.

        Args:
            folder: The existing folder in which to write.
            changed: The shard, type and shape of each tensor that is new or different, by its
                stored name. The shard must be one of `files`.
            value_of: Returns one of those tensors by name, which is then cast to its type in
                `changed`. It is called once for each, and only one is held at a time.
            omitted: The stored names of the tensors to leave out.
        """
        tensors = self.tensors | dict(changed)
        changed_files = {tensors[name].file for name in (*changed, *omitted)}
        for name in omitted:
            del tensors[name]
        new_names = {file: self._output_name(file) for file in self.files}
        for file, new_name in new_names.items():
            if self._is_safetensors and file not in changed_files:
                shutil.copyfile(self.folder / file, folder / new_name)
                continue
            shard = {name: tensor for name, tensor in tensors.items() if tensor.file == file}
            # With the widest types first, each tensor starts at a multiple of its item size.
            names = sorted(shard, key=lambda name: -tensors[name].item_size)
            with open(folder / new_name, "wb") as output:
                output.write(
                    _header({name: shard[name] for name in names}, self._metadata.get(file))
                )
                for name in names:
                    if name in changed:
                        output.write(_bytes_of(value_of(name).to(_TYPES[shard[name].type_name])))
                    else:
                        output.write(self._stored_bytes(name))
        if len(self.files) > 1:
            total_size = sum(tensor.size for tensor in tensors.values())
            index = {
                "metadata": self._index.get("metadata", {}) | {"total_size": total_size},
                "weight_map": {name: new_names[tensors[name].file] for name in sorted(tensors)},
            }
            (folder / SAFETENSORS_INDEX).write_text(json.dumps(index, indent=2) + "\n")

    def _output_name(self, file: str) -> str:
        """Return the name of the safetensors file that takes the place of the shard `file`.

        A lone file becomes `model.safetensors`. Safetensors shards keep their names, and PyTorch's
        are numbered as `model-00001-of-00002.safetensors`.
        """
        if len(self.files) == 1:
            return SAFETENSORS_FILE
        if self._is_safetensors:
            return file
        return f"model-{self.files.index(file) + 1:05}-of-{len(self.files):05}.safetensors"

    def _read_header(self, file: str) -> None:
        """Add the tensors of a safetensors shard to `tensors`, and record their byte offsets.

        `file` is the shard's name within `folder`.
        """
        with safe_open(self.folder / file, "pt") as opened:  # This raises if the file is damaged.
            self._metadata[file] = opened.metadata()
        with open(self.folder / file, "rb") as stream:
            (length,) = _HEADER_LENGTH.unpack(stream.read(_HEADER_LENGTH.size))
            header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            shape = tuple(entry["shape"])
            self.tensors[name] = StoredTensor(file, entry["dtype"], shape, end - start)
            self._offsets[name] = _HEADER_LENGTH.size + length + start

    def _unpickle(self, file: str) -> dict[str, Any]:
        """Return the tensors of a PyTorch shard on the CPU, by their stored names.

        `file` is the shard's name within `folder`. The result is cached until another shard is
        read, so do not modify it.
        """
        if file not in self._unpickled:
            path = self.folder / file
            can_map = zipfile.is_zipfile(path)  # PyTorch's format before 1.6 cannot be mapped.
            self._unpickled = {file: torch.load(path, "cpu", weights_only=True, mmap=can_map)}
        return self._unpickled[file]

    def _stored_bytes(self, name: str) -> Any:
        """Return the bytes of the stored tensor `name`, whether or not torch knows its type.

        The result is `bytes` for safetensors, and a flat uint8 NumPy array for a PyTorch file.
        """
        if not self._is_safetensors:
            return _bytes_of(self.read(name))
        with open(self.folder / self.tensors[name].file, "rb") as stream:
            stream.seek(self._offsets[name])
            return stream.read(self.tensors[name].size)


def _header(tensors: Mapping[str, StoredTensor], metadata: dict[str, str] | None) -> bytes:
    """Return the start of a safetensors file that holds `tensors` in this order.

    That is the length of the JSON header, and the header itself. `metadata` becomes its
    `__metadata__`, which is `{"format": "pt"}` if none is given. The safetensors library writes
    only whole files, which would need all their tensors in memory.
    """
    entries: dict[str, Any] = {"__metadata__": metadata or {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        offsets = [offset, offset + tensor.size]
        entries[name] = {"dtype": tensor.type_name, "shape": tensor.shape, "data_offsets": offsets}
        offset += tensor.size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return _HEADER_LENGTH.pack(len(text)) + text


def _bytes_of(tensor: Any) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
