"""Warn if imported documents end in another special token than the dataset's EOS."""

import shlex
from collections import Counter
from pathlib import Path

from tokenmill.core.progress import warn
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.mapping import map_table
from tokenmill.dataset.tables import DOCUMENT, shard_file
from tokenmill.tokenizer import Tokenizer

_MOST_DOCUMENTS_SAMPLED_IN_SHARD = 256


def warn_of_another_eos(
    folder: Path, manifest: Manifest, tokenizer: Tokenizer, documents_without_eos: int
) -> None:
    """Warn if most documents have no EOS and end in one other special token, and name that token.

    This happens with a chat model's tokenizer, whose EOS ends a turn and not a document. `manifest`
    is that of the finished dataset in `folder`.
    """
    documents = sum(shard.documents for shard in manifest.shards)
    if documents_without_eos <= documents / 2:
        return
    [(last_id, count)] = _estimate_last_ids(folder, manifest).most_common(1)
    token = tokenizer.id_to_token(last_id)
    if count <= documents / 2 or token not in (*tokenizer.special_tokens, *tokenizer.added_tokens):
        return
    eos = "none" if manifest.eos_id is None else tokenizer.id_to_token(manifest.eos_id)
    warn(
        f"The documents end in {token}, but the dataset's EOS is {eos}, which "
        f"{documents_without_eos:,} of {documents:,} do not have. A model trained on it would not "
        f"learn to stop at that EOS. Import again with --eos {shlex.quote(token)} --overwrite."
    )


def _estimate_last_ids(folder: Path, manifest: Manifest) -> Counter[int]:
    """Estimate how many of the stored documents end in each id, from evenly spaced ones."""
    counts = Counter[int]()
    for number, shard in enumerate(manifest.shards):
        ids = map_table(folder / shard_file(number, "ids"), manifest.dtype)
        step = shard.documents // _MOST_DOCUMENTS_SAMPLED_IN_SHARD + 1
        documents = map_table(folder / shard_file(number, "docs"), DOCUMENT)[::step]
        for last_id in ids[documents["start"] + documents["length"] - 1].tolist():
            counts[last_id] += step
    return counts
