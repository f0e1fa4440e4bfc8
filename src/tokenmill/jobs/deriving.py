"""What `repack` and `mix` share: a new index over the shards of finished datasets."""

import os
import shutil
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenmill.atomic import atomic_file
from tokenmill.errors import TokenmillError, require_choice, require_range, whole_number
from tokenmill.jobs.indexing import LONGEST_ROW
from tokenmill.records import EngineReport, RecordCounts
from tokenmill.sources.files import InputFile
from tokenmill.store.dataset import Dataset
from tokenmill.store.manifest import REJECTED_FILE, SPLITS, TOKENIZER_FOLDER, Job, Manifest
from tokenmill.store.writer import checked_file


def derived_job(command: str, sources: list[Dataset], output: Path, **options: Any) -> Job:
    """Check the sources, and that their documents can go in the rows that `options` ask for."""
    options |= {name: whole_number(name, options[name]) for name in ("seq_len", "seed")}
    require_range("--seq-len", options["seq_len"], 2, LONGEST_ROW)
    require_choice("--pack", options["pack"], ("concat", "best-fit", "none"))
    for source in sources:
        if source.folder.resolve() == output.resolve():
            raise TokenmillError(f"{output} is both input and output. Choose another folder.")
        for name, info in source.manifest.files.items():
            if damage := info.damage(source.folder / name):
                raise TokenmillError(f"The dataset is damaged: {damage}. Copy or build it again.")
        if source.manifest.masked:
            _check_conversations(source, options["seq_len"], options["pack"])
    inputs = [
        InputFile(source.folder.name, str(source.folder.resolve()), 0, source.manifest.checksum)
        for source in sources
    ]
    return Job(command, options, sources[0].manifest.job.tokenizer, inputs)


def _check_conversations(source: Dataset, seq_len: int, pack: str) -> None:
    if pack == "concat":
        raise TokenmillError(
            f"--pack concat would cut the conversations of {source.folder}. Use --pack best-fit."
        )
    masked = np.array([shard.masked for shard in source.manifest.shards])
    longest = max(
        int(spans["length"][masked[spans["shard"]]].max(initial=0))
        for split in SPLITS
        for spans in Dataset(source.folder, split).document_spans()
    )
    if longest > seq_len:
        raise TokenmillError(
            f"{source.folder} has a conversation of {longest:,} tokens, and none is ever cut in "
            f"two. Use --seq-len {longest} or more, or run sft again with the shorter length."
        )


def adopt_shards(job: Job, sources: list[Dataset], folder: Path) -> Manifest:
    """Bring in the sources' shards, in order, and describe them. The splits are still to write."""
    manifests = [source.manifest for source in sources]
    first, engines = manifests[0], [manifest.engine for manifest in manifests]
    manifest = msgspec.structs.replace(
        first,
        job=job,
        **{name: job.options[name] for name in ("seq_len", "pack", "seed")},
        records=RecordCounts.total(manifest.records for manifest in manifests),
        engine=EngineReport.total(engines),
        counters=first.counters if len(sources) == 1 else {},
        splits={},
        origins=[],
        shards=[],
        files={},
    )
    for source in sources:
        for number, shard in enumerate(source.manifest.shards):
            for name, renamed in zip(
                shard.files(number), shard.files(len(manifest.shards)), strict=True
            ):
                _link_or_copy(source.folder / name, folder / renamed)
                manifest.files[renamed] = source.manifest.files[name]
            origin = len(manifest.origins) + shard.origin
            manifest.shards.append(msgspec.structs.replace(shard, origin=origin))
        manifest.origins += source.manifest.origins
    with checked_file(folder, REJECTED_FILE, manifest.files) as rejected:
        for source in sources:
            with (source.folder / REJECTED_FILE).open("rb") as file:
                shutil.copyfileobj(file, rejected)
    for source in sources:
        # Tokenizers with one vocabulary may still differ, and `verify` needs each origin's own.
        own = tokenizer_folder(manifest, source.manifest.job)
        for name, info in source.manifest.files.items():
            renamed = name.replace(f"{TOKENIZER_FOLDER}/", f"{own}/")
            if name.startswith(TOKENIZER_FOLDER) and renamed not in manifest.files:
                _copy(source.folder / name, folder / renamed)
                manifest.files[renamed] = info
    return manifest


def tokenizer_folder(manifest: Manifest, origin: Job) -> str:
    same = origin.tokenizer == manifest.job.tokenizer
    return TOKENIZER_FOLDER if same else f"{TOKENIZER_FOLDER}-{origin.tokenizer}"


def _link_or_copy(source: Path, target: Path) -> None:
    """A hard link outlives its source, and no shard is ever changed in place."""
    target.parent.mkdir(exist_ok=True)
    target.unlink(missing_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        _copy(source, target)


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_file(target) as copy:
        shutil.copyfileobj(original, copy)
