"""The CPU time of `pretrain --overwrite` after a small change, as a share of a fresh build's."""

import argparse
import tempfile
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from measure import TOKENMILL, measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON Lines, to be dealt out over 21 files")
    parser.add_argument("tokenizer")
    parser.add_argument("--engine", default="reference")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "in")
        folder.mkdir()
        paths = [Path(scratch, "new.jsonl"), *(folder / f"{n:02d}.jsonl" for n in range(1, 21))]
        with ExitStack() as stack, arguments.corpus.open("rb") as lines:
            files = [stack.enter_context(path.open("wb")) for path in paths]
            for file, line in zip(cycle(files), lines):
                file.write(line)
        command = [*TOKENMILL, "pretrain", folder, "-t", arguments.tokenizer, "--overwrite"]
        command += ["--engine", arguments.engine, "-o", Path(scratch, "out")]
        fresh = measure(command)
        print(f"{'20 files, fresh':24}{fresh}")
        paths[0].rename(folder / "00.jsonl")
        for label, more in (("one more, sorted first", []), ("a new seed", ["--seed", 1])):
            again = measure([*command, *more])
            print(f"{label:24}{again}  {again.cpu_seconds / fresh.cpu_seconds:.1%}")


if __name__ == "__main__":
    main()
