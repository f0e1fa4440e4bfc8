"""llm.c and modded-nanogpt: files of ids with a 1,024-byte header."""

import glob
import shlex
from collections.abc import Iterator
from itertools import chain

import numpy as np

from tokenmill.dataset.tables import Table
from tokenmill.exporters.flat import Flat
from tokenmill.exporters.writer import Advice, Export

FILE_TOKENS = 100_000_000
_MAGIC_AND_VERSION = {"<u2": (20240520, 1), "<u4": (20240801, 7)}
_FLAGS = {"train": "--input_bin", "val": "--input_val_bin"}
_GPT2_EOS = 50256
# The script that reads each type, with the length and the vocabulary that are fixed in it.
_TRAINERS = {"<u2": ("train_gpt2.py", 1024, 50257), "<u4": ("train_llama3.py", 8192, 128256)}
_ROWS_IN_A_STEP = 512


def write_llmc(export: Export) -> Advice:
    export.refuse_masks("llm.c's format has no place for a mask")
    dtype, manifest, flat = "<u2" if export.fits_16_bits else "<u4", export.manifest, Flat(export)
    # These trainers look for the delimiter before a document: its BOS, else the EOS of the last.
    lead = [] if export.tokenizer.prefix_ids or flat.end_id is None else [flat.end_id]
    settings, sizes = [], []
    for name, split in flat.splits.items():
        blocks = chain([np.array(lead, dtype)], split.blocks(dtype))
        sizes += _write_files(export, name, blocks, len(lead) + split.tokens, dtype)
        pattern = f"{glob.escape(str(export.output / name))}_*.bin"
        settings.append(f"{_FLAGS[name]} {shlex.quote(pattern)}")
    script, longest, vocab_size = _TRAINERS[dtype]
    length = min(manifest.seq_len, longest)
    settings += [f"--sequence_length {length}", f"--total_batch_size {_ROWS_IN_A_STEP * length}"]
    notes = [
        *flat.notes(),
        f"Keep processes x batch size x sequence length below {min(sizes):,}, the smallest file. "
        "--total_batch_size must be a multiple of that product.",
    ]
    if length < manifest.seq_len:
        notes.append(f"{script} stops at a length above {longest:,}, so the settings have that.")
    if manifest.vocab_size != vocab_size:
        need = (
            "it cannot take these ids" if manifest.vocab_size > vocab_size else "it has spare ids"
        )
        notes.append(
            f"llm.c's model has a fixed vocabulary of {vocab_size:,}, and this tokenizer has "
            f"{manifest.vocab_size:,}: {need} until you edit vocab_size in its source."
        )
    if not export.fits_16_bits:
        notes.append(f"These ids need 32 bits, which only {script} reads.")
    else:
        notes.append("The C trainer takes the same four values as -i, -j, -t and -d.")
        if flat.end_id != _GPT2_EOS:
            notes.append(f"modded-nanogpt looks for GPT-2's delimiter, {_GPT2_EOS}: edit that.")
    return Advice(settings, notes)


def _write_files(
    export: Export, split: str, blocks: Iterator[Table], total: int, dtype: str
) -> list[int]:
    """Files are of even size, because a short last one would stop the loader."""
    count = -(-total // FILE_TOKENS)
    sizes = [total * (n + 1) // count - total * n // count for n in range(count)]
    block: Table = np.empty(0, dtype)
    for number, size in enumerate(sizes):
        header = np.zeros(256, "<i4")
        header[:3] = *_MAGIC_AND_VERSION[dtype], size
        with export.file(f"{split}_{number:06d}.bin").open("wb") as file:
            file.write(header.data)
            while size:
                block = block if len(block) else next(blocks)
                taken, block = block[:size], block[size:]
                file.write(taken.data)
                size -= len(taken)
    return sizes
