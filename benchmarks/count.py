"""CPU time of `tokenmill count`, whole and sampled, beside `tokenmill pretrain`.

python benchmarks/count.py CORPUS TOKENIZER
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

from measure import TOKENMILL, measure, median

ROUNDS = 3


def measure_commands(corpus, tokenizer):
    """Run the commands in turns, and return each one's runs by name. Each round has a new seed."""
    shared_arguments = [corpus, "-t", tokenizer, "--json"]
    runs = defaultdict(list)
    for seed in range(ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            commands = {
                "pretrain": ["pretrain", "-o", Path(folder, "out")],
                "count": ["count"],
                "count --sample 0.01": ["count", "--sample", 0.01, "--seed", seed],
            }
            for name, command in commands.items():
                runs[name].append(measure([*TOKENMILL, *command, *shared_arguments]))
    return runs


def describe_counts(runs):
    """Return the distinct token counts of `runs`, with their margins. `pretrain` gives none."""
    counts = set()
    for run in runs:
        result = json.loads(run.output)
        if "tokens" in result:
            counts.add(f"{result['tokens']:,} ± {result['tokens_error']:,}")
    return "; ".join(sorted(counts))


def main():
    """Print each command's median run, and the token counts that it gave."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus")
    parser.add_argument("tokenizer")
    arguments = parser.parse_args()
    for name, runs in measure_commands(arguments.corpus, arguments.tokenizer).items():
        print(f"{name:20}{median(runs)}  {describe_counts(runs)}")


if __name__ == "__main__":
    main()
