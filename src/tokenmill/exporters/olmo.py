"""OLMo-core's format: bare ids in a file that is named `.npy` but has no header."""

import gzip
from pathlib import Path

from tokenmill.exporters.token_stream import TokenStream, TokenStreams
from tokenmill.exporters.writer import ExportContext, TrainerAdvice


def write_olmo(export: ExportContext) -> TrainerAdvice:
    """Write a folder for each split, and return Python that configures OLMo-core's datasets.

    A folder has `ids.npy`, the documents' bounds in `ids.csv.gz`, and `mask.npy` if the dataset
    masks any token from the loss.
    """
    manifest = export.manifest
    streams = TokenStreams(export)
    # OLMo-core's plain dataset finds documents by their EOS; the one that packs reads their bounds.
    olmo_packs = manifest.pack != "concat" or not streams.has_single_eos
    length = _next_power_of_2(manifest.seq_len) if olmo_packs else manifest.seq_len
    eos_id = manifest.pad_id if streams.eos_id is None else streams.eos_id
    settings = [
        "from olmo_core import data",
        "tokenizer = data.TokenizerConfig(",
        f"    vocab_size={manifest.vocab_size}, eos_token_id={eos_id}, "
        f"pad_token_id={manifest.pad_id}",
        ")",
    ]
    for name, stream in streams.by_split.items():
        _write_split(export, name, stream)
        settings += _dataset_config(export, name, length, olmo_packs=olmo_packs)

    notes = [
        *streams.section_notes(),
        "generate_doc_lengths is what keeps the documents in a row from attending to each other.",
    ]
    if olmo_packs:
        notes.append("OLMo-core packs for itself, so it gets whole documents, not packed rows.")
    if length != manifest.seq_len:
        notes.append(f"It packs only to a power of 2, so its rows have {length:,} tokens.")
    return TrainerAdvice(settings, notes, file="settings.py")


def _next_power_of_2(number: int) -> int:
    """Return the smallest power of 2 that is at least `number`."""
    return 1 << (number - 1).bit_length()


def _write_split(export: ExportContext, folder: str, stream: TokenStream) -> None:
    """Write one split's tokens in the export's subfolder `folder`, as OLMo-core reads them.

    `ids.npy` has the ids with no NumPy header, and `ids.csv.gz` each document's start and end.
    `mask.npy` is written only if the dataset masks some token from the loss.
    """
    stream.write_ids(f"{folder}/ids.npy", "<u2" if export.fits_16_bits else "<u4")
    _write_bounds(stream, export.staged_path(f"{folder}/ids.csv.gz"))
    if export.untrained_tokens:
        with export.staged_path(f"{folder}/mask.npy").open("wb") as file:
            file.writelines(mask.data for mask in stream.loss_masks())


def _write_bounds(stream: TokenStream, path: Path) -> None:
    """Write a gzipped CSV file with each document's start and end, as offsets in tokens."""
    with gzip.GzipFile(path, "wb", compresslevel=1, mtime=0) as file:
        for starts, ends in stream.document_bounds():
            lines = map("{},{}\n".format, starts.tolist(), ends.tolist())
            file.write("".join(lines).encode())


def _dataset_config(
    export: ExportContext, split_name: str, length: int, *, olmo_packs: bool
) -> list[str]:
    """Return lines of Python that assign a split's dataset configuration to `split_name`.

    Rows have `length` tokens. With `olmo_packs`, OLMo-core packs whole documents into them, and
    otherwise it cuts them from the stream.
    """
    bits = 16 if export.fits_16_bits else 32
    arguments = [
        f"paths=[{export.quoted_path(f'{split_name}/ids.npy')}]",
        f"dtype=data.NumpyDatasetDType.uint{bits}",
        "tokenizer=tokenizer",
        f"sequence_length={length}",
        "generate_doc_lengths=True",
    ]
    if export.untrained_tokens:
        arguments.append(f"label_mask_paths=[{export.quoted_path(f'{split_name}/mask.npy')}]")
    if olmo_packs:
        arguments += ["use_array_if_local=False", "long_doc_strategy=data.LongDocStrategy.fragment"]
    config_class = "NumpyPackedFSLDatasetConfig" if olmo_packs else "NumpyFSLDatasetConfig"
    return [
        f"{split_name} = data.{config_class}(",
        *(f"    {argument}," for argument in arguments),
        ")",
    ]
