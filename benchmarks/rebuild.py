"""The CPU time of `pretrain --overwrite` after a small change, as a share of a fresh build's."""

import argparse
import tempfile
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from measure import TOKENMILL, measure


def deal_lines(corpus, paths):
    """Write the lines of the file `corpus` to the files `paths`, one line to each in turn."""
    with ExitStack() as stack, corpus.open("rb") as lines:
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for file, line in zip(cycle(files), lines):
            file.write(line)


def main():
    """Build from 20 files, and then again with one more file, and again with another seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON Lines, to be dealt out over 21 files")
    parser.add_argument("tokenizer")
    parser.add_argument("--engine", default="auto")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "in")
        folder.mkdir()
        later_file = Path(scratch, "new.jsonl")
        first_files = [folder / f"{number:02d}.jsonl" for number in range(1, 21)]
        deal_lines(arguments.corpus, [later_file, *first_files])

        command = [*TOKENMILL, "pretrain", folder, "-t", arguments.tokenizer, "--overwrite"]
        command += ["--engine", arguments.engine, "-o", Path(scratch, "out")]
        fresh = measure(command)
        print(f"{'20 files, fresh':24}{fresh}")

        later_file.rename(folder / "00.jsonl")
        options_by_label = {"one more, sorted first": [], "a new seed": ["--seed", 1]}
        for label, options in options_by_label.items():
            rebuild = measure([*command, *options])
            print(f"{label:24}{rebuild}  {rebuild.cpu_seconds / fresh.cpu_seconds:.1%}")


if __name__ == "__main__":
    main()
