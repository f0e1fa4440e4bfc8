"""The format of llm.c and modded-nanogpt: files of ids with a 1,024-byte header."""

import glob
import math
import shlex
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from tokenmill.dataset.tables import Table
from tokenmill.exporters.token_stream import TokenStreams
from tokenmill.exporters.writer import ExportContext, TrainerAdvice

FILE_TOKENS = 100_000_000
HEADER_INTS = 256
_PATH_FLAGS = {"train": "--input_bin", "val": "--input_val_bin"}
_GPT2_EOS = 50256
_ROWS_PER_STEP = 512


class _LlmcVariant(NamedTuple):
    """One of llm.c's two file formats, and the training script that reads it.

    Attributes:
        dtype: The NumPy type of an id.
        magic: The header's first number.
        version: The header's second number.
        script: The script's name.
        max_length: The longest sequence that the script takes.
        vocab_size: The size of the vocabulary, which is fixed in the script.
    """

    dtype: str
    magic: int
    version: int
    script: str
    max_length: int
    vocab_size: int


_GPT2 = _LlmcVariant(
    "<u2", magic=20240520, version=1, script="train_gpt2.py", max_length=1024, vocab_size=50257
)
_LLAMA3 = _LlmcVariant(
    "<u4", magic=20240801, version=7, script="train_llama3.py", max_length=8192, vocab_size=128256
)
VARIANTS = (_GPT2, _LLAMA3)


def write_llmc(export: ExportContext) -> TrainerAdvice:
    """Write `train_000000.bin`, `val_000000.bin` and so on, and return llm.c's flags.

    The files have the concatenated documents, as 16-bit ids in GPT-2's format if they fit, and else
    as 32-bit ids in Llama 3's. A dataset with a loss mask raises a TokenmillError.
    """
    export.require_no_loss_mask("llm.c's format has no place for a mask")
    variant = _GPT2 if export.fits_16_bits else _LLAMA3
    streams = TokenStreams(export)
    # These trainers look for a delimiter before each document: its BOS, or else the EOS of the
    # document before it. Without a BOS, the first document needs an EOS in front.
    leading_ids = []
    if not export.tokenizer.prefix_ids and streams.eos_id is not None:
        leading_ids.append(streams.eos_id)

    settings = []
    file_tokens = []
    for name, stream in streams.by_split.items():
        blocks = chain([np.array(leading_ids, variant.dtype)], stream.id_blocks(variant.dtype))
        total = len(leading_ids) + stream.tokens
        file_tokens += _write_files(export, name, blocks, total, variant)
        pattern = f"{glob.escape(str(export.output / name))}_*.bin"
        settings.append(f"{_PATH_FLAGS[name]} {shlex.quote(pattern)}")
    length = min(export.manifest.seq_len, variant.max_length)
    settings += [f"--sequence_length {length}", f"--total_batch_size {_ROWS_PER_STEP * length}"]
    notes = [
        *streams.stream_notes(),
        f"Keep processes x batch size x sequence length below {min(file_tokens):,}, the smallest "
        "file. --total_batch_size must be a multiple of that product.",
        *_script_notes(export, variant, streams.eos_id),
    ]
    return TrainerAdvice(settings, notes)


def _script_notes(export: ExportContext, variant: _LlmcVariant, eos_id: int | None) -> list[str]:
    """Return sentences for the user on what is hard-coded in llm.c and may not suit this dataset.

    They cover the longest sequence and the vocabulary size of the training script in `variant`, the
    width of the ids, and whether the dataset's `eos_id` is GPT-2's.
    """
    manifest = export.manifest
    notes = []
    if manifest.seq_len > variant.max_length:
        notes.append(
            f"{variant.script} stops at a length above {variant.max_length:,}, "
            "so the settings have that."
        )
    if manifest.vocab_size != variant.vocab_size:
        if manifest.vocab_size > variant.vocab_size:
            consequence = "it cannot take these ids"
        else:
            consequence = "it has spare ids"
        notes.append(
            f"llm.c's model has a fixed vocabulary of {variant.vocab_size:,}, and this tokenizer "
            f"has {manifest.vocab_size:,}: {consequence} until you edit vocab_size in its source."
        )
    if export.fits_16_bits:
        notes.append("The C trainer takes the same four values as -i, -j, -t and -d.")
        if eos_id != _GPT2_EOS:
            notes.append(f"modded-nanogpt looks for GPT-2's delimiter, {_GPT2_EOS}: edit that.")
    else:
        notes.append(f"These ids need 32 bits, which only {variant.script} reads.")
    return notes


def _write_files(
    export: ExportContext, stem: str, blocks: Iterator[Table], total: int, variant: _LlmcVariant
) -> list[int]:
    """Write token ids to llm.c files `STEM_000000.bin` and so on, and return each one's id count.

    `blocks` yields flat arrays of `variant.dtype`, with `total` ids in all. A file has a header and
    at most 100 million ids. The counts differ by at most one, because a short last file would stop
    the trainer's loader.
    """
    file_count = math.ceil(total / FILE_TOKENS)
    file_tokens = [
        total * (number + 1) // file_count - total * number // file_count
        for number in range(file_count)
    ]
    unwritten: Table = np.empty(0, variant.dtype)
    for number, tokens in enumerate(file_tokens):
        header = np.zeros(HEADER_INTS, "<i4")
        header[:3] = variant.magic, variant.version, tokens
        with export.staged_path(f"{stem}_{number:06d}.bin").open("wb") as file:
            file.write(header.data)
            room = tokens
            while room:
                if not len(unwritten):
                    unwritten = next(blocks)
                ids = unwritten[:room]
                unwritten = unwritten[room:]
                file.write(ids.data)
                room -= len(ids)
    return file_tokens
