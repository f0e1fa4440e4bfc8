"""nanoGPT's `train.bin` and `val.bin`: bare 16-bit ids."""

import pickle
import shlex

from tokenmill.core.errors import TokenmillError
from tokenmill.exporters.flat import Flat
from tokenmill.exporters.writer import Advice, Export

_GPT2_VOCAB_SIZE = 50257


def write_nanogpt(export: Export) -> Advice:
    manifest = export.manifest
    export.refuse_masks("nanoGPT's format has no place for a mask")
    if not export.fits_16_bits:
        raise TokenmillError(
            f"nanoGPT reads 16-bit ids, and this tokenizer has {manifest.vocab_size:,} tokens. "
            "Export to llmc, megatron or datatrove, or use a tokenizer of at most 65,536."
        )
    flat = Flat(export)
    notes = flat.notes()
    for name in export.splits:
        export.file(f"{name}.bin").touch()
        if split := flat.splits.get(name):
            split.write(f"{name}.bin", "<u2")
        if (tokens := split.tokens if split else 0) <= manifest.seq_len:
            notes.append(
                f"{name}.bin has {tokens:,} tokens, and nanoGPT needs more than "
                "block_size in both files. Lower block_size, or build with another --val."
            )
    # Given a meta.pkl, sample.py wants a character table in it, so GPT-2 is better off without.
    if manifest.vocab_size != _GPT2_VOCAB_SIZE:
        meta = {"vocab_size": manifest.vocab_size}
        export.file("meta.pkl").write_bytes(pickle.dumps(meta, protocol=4))
        notes.append("meta.pkl sizes the model. sample.py needs an edit to use this tokenizer.")
    # train.py joins the name to "data/", which an absolute path replaces.
    settings = [shlex.quote(f"--dataset={export.output}"), f"--block_size={manifest.seq_len}"]
    return Advice(settings, notes)
