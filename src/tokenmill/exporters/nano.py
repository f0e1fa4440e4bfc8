"""The format of bd4sur/Nano: on each line, base64 of a pickled `[ids, mask]`."""

import base64
import json
import pickle

from tokenmill.dataset.manifest import TOKENIZER_FOLDER
from tokenmill.dataset.reader import Dataset
from tokenmill.exporters.token_stream import TokenStreams
from tokenmill.exporters.writer import ExportContext, TrainerAdvice
from tokenmill.tokenizer.files.names import JSON_FILE


def write_nano(export: ExportContext) -> TrainerAdvice:
    """Write each split's padded rows to a `.base64` file for the bd4sur/Nano trainer.

    The result has lines to paste into Nano's JSON configuration, and notes for the user.
    """
    paths = []
    for name, split in export.splits.items():
        file_name = nano_file_name(name, export.options.number, masked=export.manifest.masked)
        _write_rows(export, split, file_name)
        paths.append(export.output / file_name)

    config = {
        "block_size": export.manifest.seq_len - 1,
        "vocab_size": export.manifest.vocab_size,
        "dataset_path": [paths],
    }
    if export.tokenizer.file_kind.loads_in_nano:
        config["tokenizer_path"] = export.output / TOKENIZER_FOLDER / JSON_FILE
    settings = [
        f'"{key}": {json.dumps(value, ensure_ascii=False, default=str)},'
        for key, value in config.items()
    ]
    return TrainerAdvice(settings, _nano_notes(export))


def nano_file_name(split_name: str, number: int | None, *, masked: bool) -> str:
    """Return the name that the Nano trainer expects for the file of the split `train` or `val`.

    A dataset without a loss mask gives `pt_train_0.base64`, with the export's `number` or 0. One
    with a mask gives `sft_train.base64`, or `sft_train_3.base64` if a number was given.
    """
    if not masked:
        return f"pt_{split_name}_{number or 0}.base64"
    if number is None:
        return f"sft_{split_name}.base64"
    return f"sft_{split_name}_{number}.base64"


def _write_rows(export: ExportContext, split: Dataset, file_name: str) -> None:
    """Write each padded row of `split` as a line of the export's file `file_name`.

    A line is base64 of the pickled list `[ids, loss mask]`. The mask is a list of 0 and 1, or None
    if every token is trained. The progress bar is advanced.
    """
    with export.staged_path(file_name).open("wb") as file:
        for ids, mask, lengths in split:
            row = [ids.tolist(), None if mask.all() else mask.astype(int).tolist()]
            file.write(base64.b64encode(pickle.dumps(row, protocol=4)) + b"\n")
            export.advance(int(lengths.sum()))


def _nano_notes(export: ExportContext) -> list[str]:
    """Return notes for the user on each way in which this dataset does not suit Nano.

    The ways are another kind of tokenizer, an even `seq_len`, packed fine-tuning samples, and
    sections of huge texts that have no EOS. To find those, it reads the last token of every
    document.
    """
    manifest = export.manifest
    notes = []
    if not export.tokenizer.file_kind.loads_in_nano:
        notes.append("Nano loads only its own kind of tokenizer, and this dataset's is another.")
    if manifest.seq_len % 2 == 0:  # An even length was probably meant as the block size.
        notes.append(
            f"A row is one block and one more token. For a block_size of {manifest.seq_len}, "
            f"repack with --seq-len {manifest.seq_len + 1}."
        )
    if manifest.masked and manifest.pack != "none":
        notes.append(
            "Nano lets the samples in a row attend to each other. To avoid that, repack with "
            "--pack none."
        )
    if any(split.documents > 1 for split in manifest.splits.values()):
        sections = TokenStreams(export).sections
        if sections:
            notes.append(
                f"{sections:,} section(s) of huge texts have no EOS, so in a row each runs into "
                "the next document. To avoid that, cut such texts with `tokenmill split` first."
            )
    return notes
