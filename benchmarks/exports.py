"""Time `tokenmill export` in each format against building the dataset, as whole commands."""

import argparse
import shutil
import tempfile
from pathlib import Path

from measure import TOKENMILL, measure, median

FORMATS = ["axolotl", "llamafactory", "megatron-bridge", "olmo", "mds", "litdata", "parquet"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a text field")
    parser.add_argument("tokenizer")
    parser.add_argument("--pack", default="concat")
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    runs = {name: [] for name in ["build", *arguments.formats]}
    # In turns, so that other work on the machine slows all alike.
    for _ in range(arguments.runs):
        with tempfile.TemporaryDirectory() as folder:
            dataset, out = Path(folder, "dataset"), Path(folder, "out")
            build = ["pretrain", arguments.corpus, "-t", arguments.tokenizer, "--workers", 2]
            runs["build"].append(
                measure([*TOKENMILL, *build, "--pack", arguments.pack, "-o", dataset])
            )
            for name in arguments.formats:
                runs[name].append(
                    measure([*TOKENMILL, "export", dataset, "--format", name, "-o", out])
                )
                shutil.rmtree(out)
    build = median(runs["build"])
    for name, each in runs.items():
        run = median(each)
        print(
            f"{name:16}{run}  {run.seconds / build.seconds:.2f} of the build's time, "
            f"{run.cpu_seconds / build.cpu_seconds:.2f} of its CPU time"
        )


if __name__ == "__main__":
    main()
