"""OLMo-core: bare ids in a file named `.npy`, with a mask and the documents' bounds beside it."""

import gzip

from tokenmill.exporters.flat import Flat, FlatSplit
from tokenmill.exporters.writer import Advice, Export


def write_olmo(export: Export) -> Advice:
    manifest, flat, bits = export.manifest, Flat(export), 16 if export.fits_16_bits else 32
    # Its plain dataset finds documents by their EOS; the one that packs reads their bounds.
    packs = manifest.pack != "concat" or not flat.ends_alike
    length = 1 << (manifest.seq_len - 1).bit_length() if packs else manifest.seq_len
    end_id = manifest.pad_id if flat.end_id is None else flat.end_id
    settings = [
        "from olmo_core import data",
        "tokenizer = data.TokenizerConfig(",
        f"    vocab_size={manifest.vocab_size}, eos_token_id={end_id}, "
        f"pad_token_id={manifest.pad_id}",
        ")",
    ]
    for name, split in flat.splits.items():
        split.write(f"{name}/ids.npy", f"<u{bits // 8}")
        _write_bounds(export, split, f"{name}/ids.csv.gz")
        options = [
            f"paths=[{export.quoted(f'{name}/ids.npy')}]",
            f"dtype=data.NumpyDatasetDType.uint{bits}",
            "tokenizer=tokenizer",
            f"sequence_length={length}",
            "generate_doc_lengths=True",
        ]
        if export.untrained_tokens:
            with export.file(f"{name}/mask.npy").open("wb") as file:
                file.writelines(mask.data for mask in split.masks())
            options.append(f"label_mask_paths=[{export.quoted(f'{name}/mask.npy')}]")
        if packs:
            options += [
                "use_array_if_local=False",
                "long_doc_strategy=data.LongDocStrategy.fragment",
            ]
        config = f"data.Numpy{'Packed' if packs else ''}FSLDatasetConfig"
        settings += [f"{name} = {config}(", *(f"    {option}," for option in options), ")"]
    notes = [
        *flat.notes_on_sections(),
        "generate_doc_lengths is what keeps the documents in a row from attending to each other.",
    ]
    if packs:
        notes.append("OLMo-core packs for itself, so it gets whole documents, not packed rows.")
    if length != manifest.seq_len:
        notes.append(f"It packs only to a power of 2, so its rows have {length:,} tokens.")
    return Advice(settings, notes, "settings.py")


def _write_bounds(export: Export, split: FlatSplit, name: str) -> None:
    with gzip.GzipFile(export.file(name), "wb", compresslevel=1, mtime=0) as file:
        for starts, ends in split.bounds():
            file.write("".join(map("{},{}\n".format, starts.tolist(), ends.tolist())).encode())
