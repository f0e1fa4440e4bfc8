"""nanoGPT's format: bare 16-bit ids."""

import pickle
import shlex

from tokenmill.core.errors import TokenmillError
from tokenmill.exporters.token_stream import TokenStreams
from tokenmill.exporters.writer import ExportContext, TrainerAdvice

_GPT2_VOCAB_SIZE = 50257


def write_nanogpt(export: ExportContext) -> TrainerAdvice:
    """Write the ids to `train.bin` and `val.bin`, and return nanoGPT's flags.

    An empty split gives an empty file. `meta.pkl` is written too, unless the vocabulary has the
    size of GPT-2's. A dataset with a loss mask, or with ids of more than 16 bits, raises a
    TokenmillError.
    """
    manifest = export.manifest
    export.require_no_loss_mask("nanoGPT's format has no place for a mask")
    if not export.fits_16_bits:
        raise TokenmillError(
            f"nanoGPT reads 16-bit ids, and this tokenizer has {manifest.vocab_size:,} tokens. "
            "Export to llmc, megatron or datatrove, or use a tokenizer of at most 65,536."
        )
    streams = TokenStreams(export)
    notes = streams.stream_notes()
    for name in export.splits:
        if stream := streams.by_split.get(name):
            stream.write_ids(f"{name}.bin", "<u2")
            tokens = stream.tokens
        else:
            export.staged_path(f"{name}.bin").touch()
            tokens = 0
        if tokens <= manifest.seq_len:
            notes.append(
                f"{name}.bin has {tokens:,} tokens, and nanoGPT needs more than "
                "block_size in both files. Lower block_size, or build with another --val."
            )
    # Given a meta.pkl, sample.py wants a character table in it, so GPT-2 is better off without.
    if manifest.vocab_size != _GPT2_VOCAB_SIZE:
        meta = {"vocab_size": manifest.vocab_size}
        export.staged_path("meta.pkl").write_bytes(pickle.dumps(meta, protocol=4))
        notes.append("meta.pkl sizes the model. sample.py needs an edit to use this tokenizer.")
    # train.py joins the name to "data/", which an absolute path replaces.
    settings = [shlex.quote(f"--dataset={export.output}"), f"--block_size={manifest.seq_len}"]
    return TrainerAdvice(settings, notes)
