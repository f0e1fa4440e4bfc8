"""Recognise the format of each file of ids, and check its header against its size.

The suffix and the sidecars decide between Megatron and datatrove. Any other file has the header of
NumPy or of llm.c, or else is nothing but ids.
"""

import io
import math
import re
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokenmill.core.errors import TokenmillError
from tokenmill.dataset.tables import id_dtype
from tokenmill.exporters import llmc
from tokenmill.sources.accounting import TOKEN_SUFFIXES
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.streams import open_stored
from tokenmill.tokenizer import Tokenizer
from tokenmill.tools.importing.encoder import ImportOptions
from tokenmill.tools.importing.sidecars import Role, sidecar_names
from tokenmill.tools.importing.stored_ids import (
    DatatroveIndex,
    DocumentIndex,
    MegatronIndex,
    OlmoIndex,
    RowIndex,
    StoredArray,
    index_error,
)
from tokenmill.tools.importing.token_files import Delimiter, LossMask, TokenFile

_LLMC = "llm.c"
_HEAD_BYTES = 2**14
_DATATROVE_TOKEN_BYTES = re.compile(rb"\|([24])\r?\n(\d+)")
# These have tables of offsets among their ids, which would pass for ids.
_LITDATA_CHUNK = re.compile(r"(.*/)?chunk-\d+-\d+\.bin")
# A mask's zeros and ones would pass for ids too.
_OTHER_ARRAY = re.compile(r"(.*[/_])?(labels|masks?)(_part)?[-_\d]*\.npy")


class _FoundArray(NamedTuple):
    """The array in a file, with the name of the file's format and the array's shape."""

    title: str
    array: StoredArray
    shape: tuple[int, ...]


def with_layouts(
    files: list[InputFile], options: ImportOptions, tokenizer: Tokenizer
) -> list[InputFile]:
    """Return `files` without the sidecars, and with each file of ids as a `TokenFile`.

    A sidecar is the index, loss mask or metadata beside a file of ids. `files` must include all of
    them, and must have been through `with_versions`. Files of records stay as they are.

    Raises:
        TokenmillError: A file of ids is compressed, truncated or of an unsupported kind, does not
            match its sidecars, or has neither an index nor a delimiter token.
    """
    by_name = {file.name: file for file in files}
    all_sidecars = {name for file in files for _, name in sidecar_names(file.name)}
    described: list[InputFile] = []
    for file in files:
        if file.name in all_sidecars:
            continue
        if file.suffix in TOKEN_SUFFIXES:
            names = sidecar_names(file.name)
            sidecars = {role: by_name[name] for role, name in names if name in by_name}
            described.append(_token_file(file, sidecars, options, tokenizer))
        else:
            described.append(file)
    return described


def _token_file(
    file: InputFile, sidecars: dict[Role, InputFile], options: ImportOptions, tokenizer: Tokenizer
) -> TokenFile:
    """Read the headers of a binary file of ids and its sidecars, and return how to read it.

    `sidecars` maps "index", "mask" and "metadata" to those of the files that exist. `options` and
    `tokenizer` give the type of the ids and the token between documents, where the files do not.
    Raises `TokenmillError` if the file is compressed, damaged, or of an unsupported kind.
    """
    if file.is_named_compressed:
        raise TokenmillError(f"{file.name} is compressed. Unpack it first.")
    if _LITDATA_CHUNK.fullmatch(file.name):
        raise TokenmillError(f"{file.name} is litdata's, which cannot be imported. Use Parquet.")
    if _OTHER_ARRAY.fullmatch(file.name):
        raise TokenmillError(
            f"{file.name} is named like labels or a mask, and belongs to no file of ids. Name only "
            "the files of ids. The loss mask of input_ids.npy is read from label_mask.npy."
        )
    title, ids, documents = _ids_and_index(
        file, sidecars, default_dtype=options.dtype or id_dtype(tokenizer.vocab_size)
    )
    mask = _loss_mask(sidecars["mask"], file, ids) if "mask" in sidecars else None
    divider = documents or _delimiter(file, options, tokenizer)
    has_spare_eos = False
    if title == _LLMC and isinstance(divider, Delimiter) and not divider.starts_documents:
        has_spare_eos = _starts_and_ends_with(file, ids, divider.token_id)
    if has_spare_eos:
        ids = StoredArray(ids.dtype, ids.byte_position(1), ids.length - 1)
    return TokenFile(
        **msgspec.structs.asdict(file),
        title=title,
        ids=ids,
        documents=divider,
        mask=mask,
        has_spare_eos=has_spare_eos,
        sidecar_files=tuple(sidecars.values()),
    )


def _ids_and_index(
    file: InputFile, sidecars: dict[Role, InputFile], default_dtype: str
) -> tuple[str, StoredArray, DocumentIndex | None]:
    """Return the name of the file's format, where its ids lie, and its index if it has one.

    `default_dtype` is the type of the ids if neither the file nor a sidecar records it. The rows of
    a two-dimensional NumPy array serve as its index. Raises `TokenmillError` if the file's size
    does not match its header or its sidecars.
    """
    index_file = sidecars.get("index")
    if file.suffix == ".ds":
        ids = _datatrove_ids(file, sidecars.get("metadata"), default_dtype)
        return "datatrove", ids, DatatroveIndex(index_file) if index_file else None
    if file.suffix == ".bin" and index_file:
        index = MegatronIndex.open(index_file)
        ids = StoredArray(index.dtype, 0, index.tokens)
        if ids.end != file.size:
            problem = f"it covers {ids.end:,} bytes, and {file.name} has {file.size:,}"
            raise index_error(index_file, problem)
        return "Megatron", ids, index

    title, ids, shape = _find_array(file, default_dtype)
    if index_file:
        return "OLMo", ids, OlmoIndex(index_file)
    if len(shape) == 2:
        return title, ids, RowIndex(file, rows=shape[0], row_length=shape[1])
    return title, ids, None


def _datatrove_ids(file: InputFile, metadata: InputFile | None, default_dtype: str) -> StoredArray:
    """Return the type and the number of the ids in datatrove's `.ds` file, without reading them.

    They come from the `.ds.metadata` file `metadata`, if it states them. Otherwise the whole file
    is taken as `default_dtype`. Raises `TokenmillError` if the file's size does not fit.
    """
    if metadata:
        with open_stored(metadata) as stream:
            stated = _DATATROVE_TOKEN_BYTES.search(stream.reader.read(_HEAD_BYTES))
        if stated:  # early versions of datatrove wrote no width
            ids = StoredArray(f"<u{int(stated[1])}", 0, int(stated[2]))
            _require_size(file, ids, stated_by=metadata.name)
            return ids
    return _bare_array(file, default_dtype)


def _find_array(file: InputFile, default_dtype: str) -> _FoundArray:
    """Return the format's `title`, the `array`'s type and position, and its `shape`, for a file.

    Only the header is read, which may be NumPy's or llm.c's. Without one, the whole file is an
    array of `default_dtype`. Raises `TokenmillError` if the file's size does not fit.
    """
    with open_stored(file) as stream:
        head = stream.reader.read(_HEAD_BYTES)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy_array(file, head)
    header = StoredArray("<i4", 0, llmc.HEADER_INTS)
    magic, version, tokens = header.read(io.BytesIO(head.ljust(header.end, b"\0")), 0, 3).tolist()
    for variant in llmc.VARIANTS:
        if magic == variant.magic:
            if version != variant.version:
                raise TokenmillError(f"{file.name} has an unknown version of llm.c's header.")
            ids = StoredArray(variant.dtype, header.end, tokens)
            _require_size(file, ids, stated_by="its header")
            return _FoundArray(_LLMC, ids, (tokens,))
    array = _bare_array(file, default_dtype)
    return _FoundArray("flat", array, (array.length,))


def _numpy_array(file: InputFile, head: bytes) -> _FoundArray:
    """Parse the header of a `.npy` file, and return its array's type, position and shape.

    `head` is the start of the file, with all of the header. Raises `TokenmillError` if the file is
    damaged, or is not an array of numbers with one or two axes in C order.
    """
    npy: Any = np.lib.format  # which has no type annotations
    header = io.BytesIO(head)
    try:
        if npy.read_magic(header) == (1, 0):
            shape, is_by_column, dtype = npy.read_array_header_1_0(header)
        else:
            shape, is_by_column, dtype = npy.read_array_header_2_0(header)
    except ValueError as error:
        raise TokenmillError(f"{file.name} is a truncated or damaged NumPy file: {error}") from None
    if dtype.hasobject:
        raise TokenmillError(
            f"{file.name} holds pickled objects, which are never loaded, since they can run code. "
            "Save the ids as an array of integers, or as records with input_ids."
        )
    if dtype.kind not in "biuf" or len(shape) not in (1, 2) or is_by_column:
        order = ", in Fortran order" if is_by_column else ""
        raise TokenmillError(
            f"{file.name} holds {dtype} of shape {shape}{order}. Save the ids as an array of "
            "integers with one or two axes, in C order."
        )
    array = StoredArray(dtype.str, header.tell(), math.prod(shape))
    _require_size(file, array, stated_by="its header")
    return _FoundArray("NumPy", array, shape)


def _bare_array(file: InputFile, dtype: str) -> StoredArray:
    """Describe all of `file` as a little-endian array of `dtype`, without reading it.

    Raises `TokenmillError` if its size is no whole number of entries.
    """
    little_endian = np.dtype(dtype).newbyteorder("<")
    length, extra_bytes = divmod(file.size, little_endian.itemsize)
    if extra_bytes:
        raise TokenmillError(
            f"{file.name} has {file.size:,} bytes, which is no whole number of {dtype} ids. If it "
            "is truncated, copy it again. If its ids have another width, give that with --dtype."
        )
    return StoredArray(little_endian.str, 0, length)


def _require_size(file: InputFile, array: StoredArray, stated_by: str) -> None:
    """Raise `TokenmillError` unless `file` ends at the byte where `array` does.

    `stated_by` says for the message what described the array, such as "its header".
    """
    if file.size != array.end:
        raise TokenmillError(
            f"{file.name} is truncated or damaged: it has {file.size:,} bytes, and {stated_by} "
            f"says {array.end:,}. Copy it again."
        )


def _loss_mask(mask_file: InputFile, ids_file: InputFile, ids: StoredArray) -> LossMask:
    """Return where the flags of the loss mask in `mask_file` lie, without reading them.

    Raises `TokenmillError` unless it has one flag for each of the `ids`. `ids_file` is only named
    in that error.
    """
    if mask_file.suffix == ".npy":
        flags = _find_array(mask_file, "bool").array
    else:
        flags = _bare_array(mask_file, "bool")
    if flags.length != ids.length:
        problem = f"it has {flags.length:,} entries, and {ids_file.name} has {ids.length:,} ids"
        raise index_error(mask_file, problem)
    return LossMask(mask_file, flags)


def _delimiter(file: InputFile, options: ImportOptions, tokenizer: Tokenizer) -> Delimiter:
    """Return the token that divides a file without an index: `--bos` if given, or else the EOS.

    A BOS starts each document, and an EOS ends it. `tokenizer` must already have had `--bos`
    applied, since the BOS's id is taken from it. With `--bos none`, the EOS is used, which is
    `options.eos`. Raises `TokenmillError`, which names `file`, if there is neither token.
    """
    if options.bos is not None and tokenizer.prefix_ids:
        return Delimiter(tokenizer.prefix_ids[0], starts_documents=True)
    eos_id = options.eos_id(tokenizer)
    if eos_id is None:
        raise TokenmillError(
            f"{file.name} has no index, and {tokenizer.name} names no end-of-document token. "
            f"{tokenizer.token_option_hint('--eos')}"
        )
    return Delimiter(eos_id, starts_documents=False)


def _starts_and_ends_with(file: InputFile, ids: StoredArray, token_id: int) -> bool:
    """Return True if there are several `ids`, of which the first and the last are `token_id`."""
    if ids.length < 2:
        return False
    with open_stored(file) as stream:
        first = ids.read(stream.reader, 0, 1)
        last = ids.read(stream.reader, ids.length - 1, ids.length)
    return bool(first[0] == token_id == last[0])
