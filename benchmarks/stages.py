"""Time `mix --after` beside a plain `mix` of the same sources, and measure its memory.

    python benchmarks/stages.py CORPUS TOKENIZER [--documents 10000000] [--folder DIR]

The corpus's lines, numbered so that none repeats, become the documents of two sources. The first
stage is a mix of half their tokens, which a loader has left at 60% of its rows. Both commands then
mix another half. Each figure is the median of three runs, taken in turn.
"""

import argparse
import json
import tempfile
from itertools import cycle, islice
from pathlib import Path

from in_turns import print_beside_baseline, runs_in_turns

import tokenmill


def build_sources(corpus, tokenizer, documents, folder):
    """Build the datasets `web` and `code` in `folder`, unless they are there, and return both."""
    sources = [folder / "web", folder / "code"]
    if all((source / "manifest.json").exists() for source in sources):
        return sources
    with open(corpus, "rb") as file:
        texts = [json.loads(record)["text"] for record in file]
    lines = (line for text in texts for line in text.split("\n") if line.strip())
    numbered_lines = enumerate(cycle(lines))
    for source, share in zip(sources, (0.7, 0.3), strict=True):
        chosen = islice(numbered_lines, round(share * documents))
        records = ({"text": f"{number} {line}"} for number, line in chosen)
        tokenmill.pretrain(records, tokenizer, source)
    return sources


def write_first_stage(web, code, tokens, folder):
    """Mix `tokens` tokens into `folder/first`, and save a loader's state in `folder/state.json`."""
    tokenmill.mix({web: 0.7, code: 0.3}, folder / "first", tokens=tokens)
    first = tokenmill.open_dataset(folder / "first")
    loader = tokenmill.Loader(first, batch_size=1, seed=0)
    state = {**loader.state_dict(), "position": round(0.6 * len(first))}
    (folder / "state.json").write_text(json.dumps(state))


def main():
    """Build the sources and the first stage, and compare the ways to mix the second."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("tokenizer")
    parser.add_argument("--documents", type=int, default=10_000_000)
    parser.add_argument("--folder", type=Path, help="keep the sources here, for another run")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.folder) as temporary:
        scratch = Path(temporary)
        folder = arguments.folder or scratch
        web, code = build_sources(
            arguments.corpus, arguments.tokenizer, arguments.documents, folder
        )
        tokens = sum(tokenmill.open_dataset(source).info.tokens for source in (web, code)) // 2
        write_first_stage(web, code, tokens, scratch)

        plain = ["mix", f"{web}=0.6", f"{code}=0.4", "--tokens", tokens]
        after = [*plain, "--after", scratch / "first"]
        commands = {
            "mix": plain,
            "mix --after": after,
            "mix --after --state": [*after, "--state", scratch / "state.json"],
        }
        runs = runs_in_turns(commands, rounds=3, parent=scratch)
    print_beside_baseline(runs, "mix")


if __name__ == "__main__":
    main()
