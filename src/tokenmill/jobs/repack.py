"""`tokenmill repack`: a new row length, packing or shuffle, without tokenizing again."""

from pathlib import Path
from typing import Literal

from tokenmill.jobs.deriving import adopt_shards, derived_job
from tokenmill.jobs.folder import dataset_folder, scratch_folder
from tokenmill.jobs.indexing import SplitIndexer
from tokenmill.jobs.summary import DatasetSummary, summarise
from tokenmill.store.dataset import open_dataset
from tokenmill.store.manifest import SPLITS, Manifest, write_manifest


def repack(
    dataset: str | Path,
    output: str | Path,
    *,
    seq_len: int | None = None,
    pack: Literal["concat", "best-fit", "none"] | None = None,
    seed: int | None = None,
    overwrite: bool = False,
) -> DatasetSummary:
    """Write the rows that building with these options would give. What is left out stays as it is.

    >>> repack("out", "out-8k", seq_len=8192, pack="best-fit")
    """
    folder, source = Path(output), open_dataset(dataset)
    job = derived_job(
        "repack",
        [source],
        folder,
        seq_len=source.seq_len if seq_len is None else seq_len,
        pack=pack or source.manifest.pack,
        seed=source.manifest.seed if seed is None else seed,
    )
    with dataset_folder(folder, job, overwrite=overwrite) as workspace:
        if isinstance(workspace, Manifest):
            return summarise(folder, workspace, reused=True)
        manifest = adopt_shards(job, [source], folder)
        for split in SPLITS:
            with scratch_folder(workspace) as scratch:
                rows = open_dataset(dataset, split)
                indexer = SplitIndexer(manifest, split, scratch, rows.info.documents)
                for spans in rows.document_spans():
                    indexer.add(spans, 0)
                indexer.info.trained_tokens = rows.info.trained_tokens
                indexer.write(folder)
        write_manifest(folder, manifest)
    return summarise(folder, manifest)
