"""CPU time of `tokenmill count`, whole and sampled, beside `tokenmill pretrain`.

python benchmarks/count.py CORPUS TOKENIZER
"""

import argparse
import json
import tempfile
from pathlib import Path

from measure import TOKENMILL, measure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus")
    parser.add_argument("tokenizer")
    options = parser.parse_args()
    given, runs = [options.corpus, "-t", options.tokenizer, "--json"], {}
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            commands = {
                "pretrain": ["pretrain", "-o", Path(folder, "out")],
                "count": ["count"],
                "count --sample 0.01": ["count", "--sample", 0.01, "--seed", seed],
            }
            for name, command in commands.items():
                runs.setdefault(name, []).append(measure([*TOKENMILL, *command, *given]))
    for name, three in runs.items():
        results = [json.loads(run.output) for run in three]
        counts = {f"{r['tokens']:,} ± {r['tokens_error']:,}" for r in results if "tokens" in r}
        print(f"{name:20}{sorted(three)[1]}  {'; '.join(sorted(counts))}")


if __name__ == "__main__":
    main()
