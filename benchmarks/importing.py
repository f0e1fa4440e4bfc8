"""Time `tokenmill import` against tokenizing the same corpus, and watch its memory at scale."""

import argparse
import shutil
import tempfile
from pathlib import Path

from in_turns import measure_build, print_beside_baseline, runs_in_turns
from measure import TOKENMILL, measure

# For each format, the path to import within its export.
INPUTS = {"megatron": "train", "datatrove": "train", "llmc": "train_*.bin"}


def repeated_flat_file(source, target, copies):
    """Write the ids of the headerless file `source` to `target`, `copies` times over."""
    with target.open("wb") as file:
        for _ in range(copies):
            with source.open("rb") as ids:
                shutil.copyfileobj(ids, file)
    return target


def write_exports(pretrain, folder):
    """Build a dataset with the arguments `pretrain`, and export it to `folder/FORMAT`."""
    dataset = folder / "dataset"
    measure([*TOKENMILL, *pretrain, "-o", dataset])
    for name in INPUTS:
        measure([*TOKENMILL, "export", dataset, "--format", name, "-o", folder / name])


def main():
    """Compare importing each format with tokenizing, and then import a file of growing size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a text field")
    parser.add_argument("tokenizer")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--copies", type=int, default=10, help="the size of the test of memory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        options = ["-t", arguments.tokenizer, "--workers", 2]
        pretrain = ["pretrain", arguments.corpus, *options]
        commands = {"pretrain": pretrain}
        write_exports(pretrain, folder)
        for name, path in INPUTS.items():
            commands[name] = ["import", folder / name / path, *options]
        print_beside_baseline(runs_in_turns(commands, arguments.runs), "pretrain")

        for copies in (1, arguments.copies):
            flat = repeated_flat_file(folder / "megatron/train.bin", folder / "flat.bin", copies)
            label = f"flat x {copies}"
            run = measure_build("import", flat, *options)
            print(f"{label:12}{run}")


if __name__ == "__main__":
    main()
