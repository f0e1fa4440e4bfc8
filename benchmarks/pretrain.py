"""Time `tokenmill pretrain` beside a bare engine loop and datatrove, as whole commands."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from measure import TOKENMILL, measure, median

PEERS = Path(__file__).with_name("pretrain_peers.py")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a text field")
    parser.add_argument("tokenizers", type=Path, nargs="+", help="folders")
    parser.add_argument("--datatrove", metavar="PYTHON", help="a Python that has datatrove")
    parser.add_argument("--runs", type=int, default=3, help="datatrove always runs once")
    arguments = parser.parse_args()
    for tokenizer in arguments.tokenizers:
        compare(arguments.corpus, tokenizer, arguments.datatrove, arguments.runs)


def timed(*command):
    with tempfile.TemporaryDirectory() as out:
        return measure([*command, out])


def compare(corpus, tokenizer, datatrove, runs):
    file = tokenizer / "tokenizer.json"
    ours, bare = [], []
    for _ in range(runs):
        options = ["--pack", "best-fit", "--workers", 2, "--json"]
        ours.append(timed(*TOKENMILL, "pretrain", corpus, "-t", tokenizer, *options, "-o"))
        if file.exists():
            bare.append(timed(sys.executable, PEERS, "bare", corpus, file))
    ours = median(ours)
    summary = json.loads(ours.output)
    train = summary["splits"]["train"]
    print(f"{tokenizer}: {train['tokens']:,} training tokens on {summary['engine']}")
    print(
        f"  tokenmill {ours}  {corpus.stat().st_size / 1e6 / ours.seconds:.0f} MB/s, "
        f"{train['padding'] / (train['rows'] * summary['seq_len']):.3%} padding, "
        f"{summary['checked_share']:.2%} checked"
    )
    if bare:
        ratio = ours.seconds / median(bare).seconds
        print(f"  bare loop {median(bare)}  tokenmill takes {ratio:.2f} times as long", flush=True)
    if datatrove:
        with tempfile.TemporaryDirectory() as halves:
            with (
                corpus.open("rb") as lines,
                Path(halves, "0.jsonl").open("wb") as even,
                Path(halves, "1.jsonl").open("wb") as odd,
            ):
                for number, line in enumerate(lines):
                    (odd if number % 2 else even).write(line)
            peer = timed(datatrove, PEERS, "datatrove", halves, file)
        ratio = peer.seconds / ours.seconds
        print(
            f"  datatrove {peer.seconds:7.2f} s  tokenmill is {ratio:.1f} times as fast", flush=True
        )


if __name__ == "__main__":
    main()
