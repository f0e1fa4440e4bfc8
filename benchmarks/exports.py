"""Time `tokenmill export` in each format against building the dataset, as whole commands."""

import argparse
import shutil
import tempfile
from pathlib import Path

from in_turns import print_beside_baseline
from measure import TOKENMILL, measure

FORMATS = ["axolotl", "llamafactory", "megatron-bridge", "olmo", "mds", "litdata", "parquet"]


def measure_round(build, formats):
    """Build a dataset and export it in each format. Yield each step's name and measurement.

    `build` has the arguments of the tokenmill command that builds it, without the output.
    """
    with tempfile.TemporaryDirectory() as folder:
        dataset = Path(folder, "dataset")
        output = Path(folder, "out")
        yield "build", measure([*TOKENMILL, *build, "-o", dataset])
        for name in formats:
            yield name, measure([*TOKENMILL, "export", dataset, "--format", name, "-o", output])
            shutil.rmtree(output)


def main():
    """Run the rounds that the command line asks for, and print each format's median run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a text field")
    parser.add_argument("tokenizer")
    parser.add_argument("--pack", default="concat")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    build = ["pretrain", arguments.corpus, "-t", arguments.tokenizer]
    build += ["--workers", 2, "--pack", arguments.pack]
    runs = {name: [] for name in ["build", *arguments.formats]}
    for _ in range(arguments.runs):
        for name, run in measure_round(build, arguments.formats):
            runs[name].append(run)
    print_beside_baseline(runs, "build")


if __name__ == "__main__":
    main()
