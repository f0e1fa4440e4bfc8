"""datatrove's `.ds` files, which nanotron reads: a folder for each split."""

import json

from tokenmill.core.errors import TokenmillError
from tokenmill.exporters.flat import Flat
from tokenmill.exporters.writer import Advice, Export


def write_datatrove(export: Export) -> Advice:
    export.refuse_masks("datatrove's dataset classes never read a mask")
    manifest, width = export.manifest, 2 if export.fits_16_bits else 4
    tokenizer_name = export.options.tokenizer_name or manifest.tokenizer_name
    if "|" in tokenizer_name or not tokenizer_name.isprintable():
        raise TokenmillError(
            f"datatrove's metadata cannot hold the tokenizer's name, {tokenizer_name!r}. "
            "Give one without a bar or a line end with --tokenizer-name."
        )
    flat = Flat(export)
    for name, split in flat.splits.items():
        stem, tokens = f"{name}/00000.ds", split.tokens
        split.write(stem, f"<u{width}")
        with export.file(f"{stem}.index").open("wb") as index:
            index.writelines(ends.astype("<u8").data for _, ends in split.bounds())
        metadata = f"{tokenizer_name}|{width}\n{tokens}\n{tokens / 1e6:.3g} MT"
        export.file(f"{stem}.metadata").write_bytes(metadata.encode())
    settings = [
        f"dataset_folder: {export.quoted('train')}",
        f"sequence_length: {manifest.seq_len - 1}",
        f"tokenizer_name_or_path: {json.dumps(tokenizer_name, ensure_ascii=False)}",
    ]
    notes = [
        *flat.notes(),
        f"With datatrove's own classes, pass seq_len={manifest.seq_len - 1}, token_size={width}.",
        "nanotron loads the tokenizer by that name. To write another, pass --tokenizer-name.",
    ]
    return Advice(settings, notes)
