"""Time of `tokenmill pretrain` with --fim and --join-by, beside a plain build of the same code.

python benchmarks/fim.py CODE TOKENIZER...

CODE is any input whose records have `text`, `path` and `repo`, such as 'code:repos/*'.
"""

import argparse
from pathlib import Path

from in_turns import print_beside_baseline, runs_in_turns

BUILDS = {
    "plain": [],
    "--fim 0.5": ["--fim", 0.5],
    "--join-by repo": ["--join-by", "repo"],
    "both": ["--fim", 0.5, "--join-by", "repo"],
}


def compare_builds(code, tokenizer, rounds):
    """Run all the `BUILDS` in turn, `rounds` times, and print each one's median run."""
    command = ["pretrain", code, "-t", tokenizer]
    commands = {name: [*command, *flags] for name, flags in BUILDS.items()}
    print_beside_baseline(runs_in_turns(commands, rounds), "plain")


def main():
    """Compare the builds with each tokenizer that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("code")
    parser.add_argument("tokenizers", nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    for tokenizer in options.tokenizers:
        print(Path(tokenizer).name)
        compare_builds(options.code, tokenizer, options.runs)


if __name__ == "__main__":
    main()
