"""Compare the loader's balance with verl's Karmarkar-Karp, and its speed with a release's.

    python benchmarks/loader.py DATASET --verl PATH --release PATH

Speed is CPU time for the same rows on one rank. Today's loader has `balance` and `micro_batches`
on, and its `rows`, `source_ids` and `trained_tokens` are read. The release has none of those. The
loader caches a small dataset's row counts after the first epoch, so the table shows the epochs.
"""

import argparse
import ast
import heapq
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

import tokenmill

MICRO_BATCHES = 2
# Each is a number of ranks and a global batch size.
BALANCE_LAYOUTS = [(8, 16), (8, 32), (8, 64), (8, 256), (64, 512)]
SPEED_LAYOUTS = [(1, 32), (8, 64), (64, 1024), (256, 2048), (1024, 4096)]


def load_karmarkar_karp(path):
    """Return verl's partition function, from its seqlen_balancing.py or else the installed verl.

    Only that function is run, since the rest of the file needs all of verl's dependencies.
    """
    if path is None:
        package = importlib.util.find_spec("verl")
        if package is None:
            sys.exit("Install verl, or give its verl/utils/seqlen_balancing.py as --verl.")
        path = Path(package.origin).parent / "utils" / "seqlen_balancing.py"
    module = ast.parse(path.read_text("utf-8"))
    module.body = [node for node in module.body if getattr(node, "name", "") == "karmarkar_karp"]
    namespace = {"heapq": heapq}
    exec(compile(module, path, "exec"), namespace)
    return namespace["karmarkar_karp"]


def row_costs(batch):
    """Return the sum of the squared document lengths in each line of a batch."""
    bounds = batch.cu_seq_lens.astype(np.int64)
    lines = bounds[:-1] // batch.input_ids.shape[1]
    return np.bincount(lines, np.diff(bounds) ** 2).astype(np.int64)


def compare_balance(dataset, karmarkar_karp, world_size, batch_size, steps):
    """Print the slowest rank's cost over the mean cost: in order, balanced, and by verl."""
    options = {"batch_size": batch_size, "seed": 0, "world_size": world_size}
    whole = tokenmill.Loader(dataset, batch_size=batch_size, seed=0)
    ranks = [
        tokenmill.Loader(dataset, **options, rank=rank, balance=True) for rank in range(world_size)
    ]
    # Sums over the steps: of the slowest rank's cost for each method, and of the mean cost.
    slowest = np.zeros(3)
    mean = 0
    for _ in range(steps):
        # The two sides of a preference pair go to the same rank.
        costs = row_costs(next(whole)).reshape(-1, batch_size).sum(axis=0)
        groups = karmarkar_karp(costs.tolist(), world_size, equal_size=True)
        slowest += [
            costs.reshape(world_size, -1).sum(axis=1).max(),
            max(row_costs(next(rank)).sum() for rank in ranks),
            max(costs[group].sum() for group in groups),
        ]
        mean += costs.sum() / world_size
    in_order, balanced, verl = slowest / mean
    print(
        f"{world_size:5} {batch_size:6} {in_order:9.3f} {balanced:9.3f} {verl:7.3f} "
        f"{balanced / verl - 1:+10.2%}"
    )


def timed_steps(rows, world_size, batch_size):
    """Return how many steps give one rank `rows` rows, or fewer if the steps are large."""
    return max(1, min(rows * world_size, 32 * rows) // batch_size)


def time_layouts(folder, rows, everything_on):
    """Print rank 0's tokens per CPU-second for each layout, a line each."""
    dataset = tokenmill.open_dataset(folder)
    for row in range(min(len(dataset), 4 * rows)):
        dataset[row]  # Maps the files, and brings pages in.
    options = {"balance": True, "micro_batches": MICRO_BATCHES} if everything_on else {}
    for seed, (world_size, batch_size) in enumerate(SPEED_LAYOUTS):
        steps = timed_steps(rows, world_size, batch_size)
        loader = tokenmill.Loader(
            dataset, batch_size=batch_size, seed=seed, world_size=world_size, **options
        )
        started = time.process_time()
        for _ in range(steps * options.get("micro_batches", 1)):
            batch = next(loader)
            if everything_on:
                _ = batch.rows, batch.source_ids, batch.trained_tokens
        tokens = steps * batch_size // world_size * dataset.seq_len
        print(tokens / (time.process_time() - started))


def compare_speed(folder, release, rows, runs):
    """Print the median speed of alternating runs of the release's loader and today's."""
    command = [sys.executable, __file__, str(folder), "--rows", str(rows), "--time"]
    environments = {"release": {**os.environ, "PYTHONPATH": str(release)}, "today": os.environ}
    rates = {"release": [], "today": []}
    for _ in range(runs):
        for name, environment in environments.items():
            output = subprocess.check_output([*command, name], env=environment)
            rates[name].append([float(rate) for rate in output.split()])
    print("Million tokens per CPU-second on one rank")
    print("ranks  batch  epochs   release     today   ratio")
    size = len(tokenmill.open_dataset(folder))
    for index, (world_size, batch_size) in enumerate(SPEED_LAYOUTS):
        before = median(run[index] for run in rates["release"]) / 1e6
        now = median(run[index] for run in rates["today"]) / 1e6
        epochs = timed_steps(rows, world_size, batch_size) * batch_size / size
        print(
            f"{world_size:5} {batch_size:6} {epochs:7.2f} "
            f"{before:9.1f} {now:9.1f} {now / before:7.0%}"
        )


def main():
    """Run the comparisons that the command line asks for."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--verl", type=Path, help="verl/utils/seqlen_balancing.py of a checkout")
    parser.add_argument("--release", type=Path, help="the src folder of an earlier tokenmill")
    parser.add_argument("--steps", type=int, default=50, help="for each comparison of balance")
    parser.add_argument("--rows", type=int, default=8192, help="for each timed run")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--time", choices=["release", "today"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.time:
        time_layouts(arguments.dataset, arguments.rows, everything_on=arguments.time == "today")
        return
    if arguments.steps:
        karmarkar_karp = load_karmarkar_karp(arguments.verl)
        dataset = tokenmill.open_dataset(arguments.dataset)
        print("The slowest rank's attention cost, over the mean")
        print("ranks  batch  in order  balanced    verl  over verl")
        for world_size, batch_size in BALANCE_LAYOUTS:
            compare_balance(dataset, karmarkar_karp, world_size, batch_size, arguments.steps)
    if arguments.release:
        compare_speed(arguments.dataset, arguments.release, arguments.rows, arguments.runs)


if __name__ == "__main__":
    main()
