"""`tokenmill mix`: blend datasets by their share of tokens."""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import TokenmillError, require_range
from tokenmill.core.options import Flag, OutputFolder
from tokenmill.core.permutation import derive_key, scramble
from tokenmill.core.progress import warn
from tokenmill.dataset.buckets import Buckets
from tokenmill.dataset.deriving import derive
from tokenmill.dataset.indexing import Layout, Packing, SplitIndexer, ordinals
from tokenmill.dataset.manifest import Manifest, SourceShare
from tokenmill.dataset.mapping import map_table
from tokenmill.dataset.output import DatasetOutput
from tokenmill.dataset.reader import Dataset, open_dataset
from tokenmill.dataset.summary import DatasetSummary
from tokenmill.dataset.tables import SPAN, Table

_CANDIDATE = np.dtype([("key", "<u8"), ("span", SPAN), ("trained", "<u4")])
_KEY = np.dtype([("key", "<u8")])
_SHARE_WORTH_A_WARNING = 0.02


class _Shares(msgspec.Struct):
    weights: list[float]
    tokens: int | None


def mix(
    datasets: Annotated[Mapping[str, float] | Mapping[Path, float], Flag("DIR=WEIGHT")],
    output: OutputFolder,
    *,
    tokens: int | None = None,
    seq_len: int | None = None,
    pack: Packing | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> DatasetSummary:
    """Blend datasets by their share of tokens.

    Each one's documents are repeated or sampled until it has its share. Validation is that of every
    source, once.

    >>> mix({"web": 0.7, "code": 0.2, "chats": 0.1}, "blend", tokens=10**9)

    Args:
        datasets: Each dataset's folder, with its weight.
        output: The folder to write.
        tokens: Training tokens in all. Default: as many as the sources have.
        seq_len: Tokens in a row. Default: the longest of the sources'.
        pack: How documents fill rows. Default: `concat` if every source has it, else `best-fit`.
        seed: The seed of the sample and of the shuffle.
        overwrite: Replace the output of a different run, once the new one is whole.
    """
    if not datasets:
        raise TokenmillError("No dataset was given. Give each as DIR=WEIGHT.")
    names, weights = [*map(str, datasets)], [*map(float, datasets.values())]
    for name, weight in zip(names, weights, strict=True):
        if not 0 < weight < math.inf:
            raise TokenmillError(f"The weight of {name} must be a number above 0, not {weight}.")
    if tokens is not None:
        require_range("--tokens", tokens, 1)
    out, sources = DatasetOutput(output, overwrite=overwrite), [*map(open_dataset, names)]
    _check_tokenizers(names, sources)
    all_concat = all(source.manifest.pack == "concat" for source in sources)
    layout = Layout(
        max(source.seq_len for source in sources) if seq_len is None else seq_len,
        pack or ("concat" if all_concat else "best-fit"),
        seed,
    )

    def write_splits(manifest: Manifest) -> None:
        held_out = _write_validation(out, manifest, sources)
        pools = [
            _Pool(name, source, first, manifest, held_out, out.scratch())
            for name, source, first in zip(names, sources, _first_shards(sources), strict=True)
        ]
        total = tokens or sum(pool.tokens for pool in pools)
        manifest.sources = _write_training(out, manifest, pools, weights, total)

    summary = derive("mix", sources, out, layout, write_splits, _Shares(weights, tokens))
    for source in summary.sources:
        if abs(source.share - (asked := source.weight / sum(weights))) > _SHARE_WORTH_A_WARNING:
            warn(
                f"{source.name} has {source.share:.1%} of the tokens instead of {asked:.1%}, "
                "because documents are taken whole. Raise --tokens, or split long documents."
            )
    return summary


def _check_tokenizers(names: list[str], sources: list[Dataset]) -> None:
    """Refuse ids that mean different things, and warn of habits that a model cannot both learn."""
    tokenizers = [source.load_tokenizer() for source in sources]
    if len({source.manifest.job.tokenizer for source in sources}) > 1:
        for name, source, tokenizer in zip(names, sources, tokenizers, strict=True):
            if tokenizer.fingerprint != tokenizers[0].fingerprint:
                raise TokenmillError(
                    f"{name} ({source.manifest.tokenizer_name}) and {names[0]} "
                    f"({sources[0].manifest.tokenizer_name}) have different tokenizers, so their "
                    "ids mean different things. Build them with the same one."
                )
    habits: dict[tuple[str, str], dict[str, str]] = {}
    for name, source, tokenizer in zip(names, sources, tokenizers, strict=True):
        found: dict[tuple[str, str], object] = {
            ("BOS", "--bos"): tokenizer.prefix_ids,
            ("EOS", "--eos"): source.manifest.eos_id,
        }
        if source.manifest.masked:
            found["stop token", "--template"] = tokenizer.role_token("eos")
            found["chat template", "--template"] = tokenizer.chat_templates
        for habit, value in found.items():
            habits.setdefault(habit, {}).setdefault(str(value), name)
    for (what, option), holders in habits.items():
        if len(holders) > 1:
            warn(
                f"{' and '.join(holders.values())} differ in their {what}, and a model is served "
                f"with only one. Unless it is to learn both, build them with the same {option}."
            )


def _first_shards(sources: list[Dataset]) -> list[int]:
    return [0, *accumulate(len(source.manifest.shards) for source in sources[:-1])]


def _documents(source: Dataset, first_shard: int) -> Iterator[tuple[Table, Table]]:
    """Chunks of a split's spans, numbered as in the mix, with their documents' entries."""
    for spans in source.document_spans():
        entries = source.entries(spans)
        spans["shard"] += first_shard
        yield spans, entries


def _write_validation(
    output: DatasetOutput, manifest: Manifest, sources: list[Dataset]
) -> NDArray[np.uint64]:
    """Return the content and group hashes of its documents, sorted, in a file."""
    splits = [open_dataset(source.folder, "val") for source in sources]
    count, scratch = sum(split.info.documents for split in splits), output.scratch()
    indexer, hashes = SplitIndexer(output, manifest, "val", count), Buckets(scratch, 2 * count)
    for split, first_shard in zip(splits, _first_shards(sources), strict=True):
        for spans, entries in _documents(split, first_shard):
            indexer.add(spans, int(entries["trained"].sum()))
            hashes.add(np.append(entries["content"][:, 0], entries["group"]).view(_KEY))
    indexer.write()
    with (scratch / "held-out").open("wb") as file:
        file.writelines(chunk.tobytes() for chunk in hashes.sorted())
    return map_table(scratch / "held-out", "<u8")


class _Pool:
    """A source's training documents, less those in any validation split, in a seeded order."""

    def __init__(
        self,
        name: str,
        source: Dataset,
        first_shard: int,
        manifest: Manifest,
        held_out: NDArray[np.uint64],
        scratch: Path,
    ) -> None:
        def is_held_out(keys: Table) -> NDArray[np.bool_]:
            return held_out.searchsorted(keys, "right") > held_out.searchsorted(keys)

        self.name, self.candidates = name, Buckets(scratch, source.info.documents)
        self.documents = self.tokens = self.copies = 0
        for spans, entries in _documents(source, first_shard):
            kept = ~(is_held_out(entries["content"][:, 0]) | is_held_out(entries["group"]))
            chunk = np.empty(int(kept.sum()), _CANDIDATE)
            chunk["span"], chunk["trained"] = spans[kept], entries["trained"][kept]
            chunk["key"] = scramble(
                ordinals(manifest.shards, chunk["span"]), derive_key("sample", manifest.seed)
            )
            self.candidates.add(chunk)
            self.documents += len(chunk)
            self.tokens += int(chunk["span"]["length"].sum())
            self.copies = max(self.copies, int(spans["copy"].max()) + 1)
        self.withheld = source.info.documents - self.documents
        if not self.tokens:
            raise TokenmillError(
                f"{name} has no training document outside the mix's validation. Leave it out."
            )

    def draw(self, tokens: int, indexer: SplitIndexer) -> None:
        """Add whole epochs, then the documents that come nearest to the tokens left over."""
        epochs, left = divmod(tokens, self.tokens)
        for chunk in self.candidates.sorted():
            lengths = chunk["span"]["length"].astype(np.int64)
            sampled = int(np.count_nonzero(lengths.cumsum() - lengths / 2 < left))
            left -= int(lengths.sum())
            for epoch in range(epochs + 1):
                part = chunk if epoch < epochs else chunk[:sampled]
                spans = part["span"].copy()
                spans["copy"] += epoch * self.copies
                indexer.add(spans, int(part["trained"].sum()))


def _write_training(
    output: DatasetOutput, manifest: Manifest, pools: list[_Pool], weights: list[float], total: int
) -> list[SourceShare]:
    targets = [round(total * weight / sum(weights)) for weight in weights]
    expected = sum(p.documents * t // p.tokens for p, t in zip(pools, targets, strict=True))
    indexer, drawn = SplitIndexer(output, manifest, "train", expected), list[int]()
    for pool, target in zip(pools, targets, strict=True):
        pool.draw(target, indexer)
        drawn.append(indexer.info.tokens - sum(drawn))
    if not sum(drawn):
        raise TokenmillError(f"--tokens {total} is too few for one document. Raise it.")
    indexer.write()
    return [
        SourceShare(
            pool.name, weight, count, count / sum(drawn), count / pool.tokens, pool.withheld
        )
        for pool, weight, count in zip(pools, weights, drawn, strict=True)
    ]
