"""litdata's chunks for `TokensLoader`, which litgpt pretrains on: a folder for each split."""

import json

from tokenmill.exporters.chunks import notes_on_windows, window_samples, write_chunks
from tokenmill.exporters.flat import Flat
from tokenmill.exporters.writer import Advice, Export

_TYPE_CODES = {"<u2": 5, "<i4": 2}
_ONE_ARRAY = json.dumps([1, {"type": None, "context": None, "children_spec": []}])


def write_litdata(export: Export) -> Advice:
    export.refuse_masks("litdata's TokensLoader has no place for a mask")
    seq_len, flat = export.manifest.seq_len, Flat(export)
    dtype = "<u2" if export.fits_16_bits else "<i4"
    config = {
        "chunk_bytes": None,
        "chunk_size": None,
        "compression": None,
        "data_format": [f"no_header_numpy:{_TYPE_CODES[dtype]}"],
        "data_spec": _ONE_ARRAY,
        "encryption": None,
        "item_loader": "TokensLoader",
    }
    # The loader drops the end of each chunk that fills no block, so chunks hold whole rows.
    splits = window_samples(export, flat, dtype)
    for name, samples in splits.items():
        chunks = [
            {"filename": file, "chunk_size": count, "chunk_bytes": size, "dim": count * seq_len}
            for file, count, size in write_chunks(export, name, "chunk-0-{}.bin", samples)
        ]
        # It keys its cache by `updated_at`.
        index = {"chunks": chunks, "config": config, "updated_at": export.manifest.checksum}
        export.file(f"{name}/index.json").write_text(json.dumps(index))
    settings = [
        "data:",
        "  class_path: litgpt.data.LitData",
        "  init_args:",
        f"    data_path: {export.quoted()}",
        "    split_names: [train, val]",
        "train:",
        f"  max_seq_length: {seq_len - 1}",
    ]
    notes = [
        *notes_on_windows(export, flat),
        f"With litdata's own classes, pass item_loader=TokensLoader(block_size={seq_len}).",
        "litgpt lets the documents in a row attend to each other.",
    ]
    if len(splits) < len(export.splits):
        notes.append("litgpt needs a full row in both splits. Build with another --val.")
    return Advice(settings, notes, "settings.yaml")
