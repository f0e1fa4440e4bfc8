"""Time the loader, `repack`, and the planning of rows, each beside a floor from the same run."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import TOKENMILL, measure, median

import tokenmill
from tokenmill.build.indexing import SplitIndexer
from tokenmill.build.output import DatasetOutput
from tokenmill.dataset.manifest import ShardInfo, read_manifest
from tokenmill.dataset.tables import CHUNK, SPAN

BATCH_SIZE = 32


def seconds_for(action):
    """Call `action`, and return the wall time that it took."""
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def median_seconds_for(action):
    """Call `action` three times, and return the median wall time."""
    return median([seconds_for(action) for _ in range(3)])


def compare_loader(folder):
    """Print the speed of an epoch of the loader, beside that of slicing one array in memory."""
    dataset = tokenmill.open_dataset(folder)
    all_ids = np.concatenate([document.ids for document in dataset.documents()])
    batches = len(dataset) // BATCH_SIZE
    rng = np.random.default_rng(0)
    starts = rng.integers(len(all_ids) - dataset.seq_len, size=(batches, BATCH_SIZE))

    def read_with_loader():
        for _ in tokenmill.Loader(dataset, batch_size=BATCH_SIZE, seed=0, epochs=1):
            pass

    def read_random_windows():
        for batch in starts:
            np.stack([all_ids[start : start + dataset.seq_len].astype(np.int64) for start in batch])

    million_tokens = batches * BATCH_SIZE * dataset.seq_len / 1e6
    rate = million_tokens / median_seconds_for(read_with_loader)
    floor = million_tokens / median_seconds_for(read_random_windows)
    print(f"loader: {rate:.0f} million tokens/s; bare windows of ids alone: {floor:.0f} million")


def compare_repack(folder, scratch):
    """Print the time of a whole `repack` command, beside that of merely starting tokenmill."""
    command = [*TOKENMILL, "repack", folder, "--seq-len", 4096, "--pack", "best-fit"]
    outputs = [scratch / f"repacked{number}" for number in range(3)]
    whole = median([measure([*command, "-o", output]) for output in outputs])
    start_up = median([measure([*TOKENMILL, "--help"]) for _ in range(5)])
    print(f"repack: {whole.seconds:.2f} s in all; --help alone: {start_up.seconds:.2f} s")


def compare_planning(folder, scratch, count):
    """Print the cost of shuffling and packing `count` documents, beside that of one sort.

    Their lengths are drawn from the dataset's. The memory is this process's peak so far, so call
    this before the other comparisons.
    """
    manifest = read_manifest(folder)
    manifest.pack = "best-fit"
    manifest.shards = [
        ShardInfo(origin=0, parts=[], lines_before=0, documents=count, tokens=0, masked=False)
    ]
    span_chunks = tokenmill.open_dataset(folder).document_spans()
    lengths = np.concatenate([spans["length"] for spans in span_chunks])
    rng = np.random.default_rng(0)

    def plan(output):
        indexer = SplitIndexer(output, manifest, "train", count)
        for first in range(0, count, CHUNK):
            spans = np.zeros(min(CHUNK, count - first), SPAN)
            spans["document"] = np.arange(first, first + len(spans))
            spans["length"] = rng.choice(lengths, len(spans))
            indexer.add(spans, 0)
        indexer.write()

    with DatasetOutput(scratch / "planned", overwrite=True).open() as output:
        seconds = seconds_for(lambda: plan(output))
    split = manifest.splits["train"]
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    sort_seconds = seconds_for(lambda: rng.integers(2**63, size=count).argsort())
    print(
        f"shuffle and best-fit: {count:,} documents ({split.tokens:,} tokens) in {seconds:.1f} s "
        f"and {peak_megabytes:.0f} MB, {split.padding / split.tokens:.3%} padding; "
        f"one bare sort: {sort_seconds:.1f} s"
    )


def main():
    """Run the three comparisons on the dataset that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--documents", type=int, default=10_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        compare_planning(arguments.dataset, Path(scratch), arguments.documents)
        compare_repack(arguments.dataset, Path(scratch))
        compare_loader(arguments.dataset)


if __name__ == "__main__":
    main()
