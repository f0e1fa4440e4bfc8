"""Time `pretrain` and `mix` with and without `--exclude`, as whole commands on one worker."""

import argparse
import json
import tempfile
from pathlib import Path

from in_turns import runs_in_turns
from measure import TOKENMILL, measure


def main():
    """Build the corpus with each tokenizer, and print the comparison for both commands."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a text field")
    parser.add_argument("test_set", type=Path)
    parser.add_argument("tokenizers", nargs="+")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    for tokenizer in arguments.tokenizers:
        print(tokenizer)
        with tempfile.TemporaryDirectory() as built:
            pretrain = ["pretrain", arguments.corpus, "-t", tokenizer]
            measure([*TOKENMILL, *pretrain, "-o", built])
            compare(pretrain, arguments.test_set, arguments.runs)
            compare(["mix", f"{built}=1"], arguments.test_set, arguments.runs)


def median_by_cpu(runs):
    """Return the run with the median CPU time."""
    return sorted(runs, key=lambda run: run.cpu_seconds)[len(runs) // 2]


def compare(command, test_set, rounds):
    """Print the median run of `command` without `--exclude`, and the median run with it."""
    arguments = [*command, "--workers", 1, "--json"]
    commands = {"plain": arguments, "excluding": [*arguments, "--exclude", test_set]}
    runs = runs_in_turns(commands, rounds)
    plain = median_by_cpu(runs["plain"])
    excluding = median_by_cpu(runs["excluding"])
    left_out = json.loads(excluding.output)["records"]["left_out"]
    print(f"  {command[0]:<9} {plain}")
    print(
        f"  --exclude {excluding}  {excluding.cpu_seconds / plain.cpu_seconds:.2f} times the CPU, "
        f"{left_out:,} left out",
        flush=True,
    )


if __name__ == "__main__":
    main()
