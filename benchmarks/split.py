"""Time `tokenmill split` beside other splitters, and check the pieces with `tokenizers`.

    python benchmarks/split.py CORPUS.jsonl TOKENIZER_FOLDER --peers-python PYTHON --share 0.05
    python benchmarks/split.py CORPUS.jsonl TOKENIZER_FOLDER --one-document

For a quick ratio, add `--peers chonkie chonkie-on-tokie --checked-share 0.05`.

The peers' Python needs: chonkie tokie semchunk semantic-text-splitter tokenizers.
Speed is megabytes of text per CPU-second. `split_text` and the peers are timed only while they
split. The command is timed whole, with its start-up, reading and writing. tokenmill's cache is
filled first, as it is from a tokenizer's second use on.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import split_peers
import tokenizers
from measure import TOKENMILL, measure

# One thread, so that no CPU time goes to threads that wait for work.
ENVIRONMENT = {**os.environ, "RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1"}
# Enough text that the command uses a fast engine, and so caches all that a long run needs.
WARM_UP_CHARACTERS = 2_000_000
ONE_DOCUMENT_MEGABYTES = (1, 25, 50, 100)
REPLACEMENT_CHARACTER = "\ufffd"


class Run(NamedTuple):
    """One timed run of a splitter. `documents` has the list of pieces of each text."""

    cpu_seconds: float
    documents: list[list[str]]


def run_library(name, python, texts, options):
    """Split `texts` with one of `split_peers.SPLITTERS`, in a new process of `python`."""
    command = [python, split_peers.__file__, name, options.tokenizer_file, str(options.max_tokens)]
    finished = subprocess.run(
        command,
        input=json.dumps(texts).encode(),
        stdout=subprocess.PIPE,
        env=ENVIRONMENT,
        check=True,
    )
    return Run(*json.loads(finished.stdout))


def run_command(corpus, workers, options):
    """Run `tokenmill split` on the file `corpus`, and count the CPU time of all its processes."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "pieces.jsonl")
        command = [*TOKENMILL, "split", corpus, "-t", options.tokenizer, "-o", output]
        command += ["--max-tokens", options.max_tokens, "--workers", workers]
        measured = measure(command, env=ENVIRONMENT)
        return Run(measured.cpu_seconds, read_pieces(output))


def run_command_on_text(text, options):
    """Run `tokenmill split` with one worker on a file that has `text` as its only document."""
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "one.jsonl")
        corpus.write_text(json.dumps({"text": text}, ensure_ascii=False), "utf-8")
        return run_command(corpus, 1, options)


def read_pieces(output):
    """Return the list of pieces of each document in a file that `tokenmill split` wrote."""
    documents = []
    with output.open("rb") as lines:
        for record in map(json.loads, lines):
            # A document that was not cut has no piece number.
            if record.get("split_piece", 0) == 0:
                documents.append([])
            documents[-1].append(record["text"])
    return documents


def quality_cells(texts, documents, options):
    """Check the pieces of `texts` with `tokenizers`, and return four cells of the table.

    They are the pieces over the limit, the documents that don't rejoin, those that gained a U+FFFD,
    and the mean fill of the pieces that are not their document's last.
    """
    tokenizer = tokenizers.Tokenizer.from_file(options.tokenizer_file)
    token_counts = []
    counts_before_last = []
    not_rejoined = 0
    with_replacement_character = 0
    for text, pieces in zip(texts, documents, strict=True):
        counts = [len(encoding) for encoding in tokenizer.encode_batch_fast(pieces)]
        token_counts += counts
        counts_before_last += counts[:-1]
        rejoined = "".join(pieces)
        if rejoined != text:
            not_rejoined += 1
        if rejoined.count(REPLACEMENT_CHARACTER) > text.count(REPLACEMENT_CHARACTER):
            with_replacement_character += 1

    over_the_limit = sum(count > options.max_tokens for count in token_counts)
    fill = statistics.fmean(counts_before_last or [0]) / options.max_tokens
    return [
        f"{over_the_limit:,} of {len(token_counts):,}",
        f"{not_rejoined:,}",
        f"{with_replacement_character:,}",
        f"{fill:.1%}",
    ]


def leading_share(items, share):
    """Return the first `share` of a list, where 1 is all of it."""
    return items[: round(share * len(items))]


def megabytes(texts):
    """Return the total size of `texts` in UTF-8."""
    return sum(len(text.encode()) for text in texts) / 1e6


def print_row(*cells):
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def time_tokenmill(texts, options):
    """Print a row for `split_text` and two for the command, and return their speeds by name."""
    runners = {
        "split_text": partial(run_library, "split_text", sys.executable, texts, options),
        "split, 1 worker": partial(run_command, options.corpus, 1, options),
        "split, 2 workers": partial(run_command, options.corpus, 2, options),
    }
    size = megabytes(texts)
    checked_texts = leading_share(texts, options.checked_share)
    speeds = {}
    checked_documents = None
    for name, runner in runners.items():
        run = runner()
        speeds[name] = size / run.cpu_seconds
        # Checking takes far longer than splitting, so the same pieces are checked only once.
        documents = leading_share(run.documents, options.checked_share)
        if documents != checked_documents:
            quality = quality_cells(checked_texts, documents, options)
            checked_documents = documents
        print_row(name, f"{size:.0f}", f"{speeds[name]:.1f}", *quality)
    return speeds


def time_peers(texts, options):
    """Print a row for each chosen peer, on its share of `texts`, and return the speeds by name."""
    peer_texts = leading_share(texts, options.share)
    size = megabytes(peer_texts)
    speeds = {}
    for name in options.peers:
        run = run_library(name, options.peers_python, peer_texts, options)
        speeds[name] = size / run.cpu_seconds
        quality = quality_cells(peer_texts, run.documents, options)
        print_row(name, f"{size:.0f}", f"{speeds[name]:.2f}", *quality)
    return speeds


def compare_with_peers(texts, options):
    """Print each splitter's speed and quality, and then tokenmill's speed over each peer's."""
    quality_titles = ["Over the limit", "Don't rejoin", "With U+FFFD", "Fill"]
    print_row("Splitter", "MB", "MB/CPU-s", *quality_titles)
    our_speeds = time_tokenmill(texts, options)
    peer_speeds = time_peers(texts, options)

    print()
    print_row("Times the speed of", *our_speeds)
    for peer, peer_speed in peer_speeds.items():
        ratios = [f"{speed / peer_speed:.1f}" for speed in our_speeds.values()]
        print_row(peer, *ratios)


def time_one_document(texts, options):
    """Print the command's CPU time on single documents of growing size, made by joining `texts`."""
    print_row("MB in one document", "CPU-seconds", "Rejoins")
    content = "\n\n".join(texts).encode()
    for size in ONE_DOCUMENT_MEGABYTES:
        text = content[: size * 10**6].decode(errors="ignore")
        run = run_command_on_text(text, options)
        [pieces] = run.documents
        rejoins = "".join(pieces) == text
        print_row(f"{megabytes([text]):.0f}", f"{run.cpu_seconds:.1f}", rejoins)


def parse_options():
    """Return the command line's options, with the path of the tokenizer.json added."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="JSON Lines with a text field")
    parser.add_argument("tokenizer", help="a folder with a tokenizer.json")
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--peers", nargs="*", choices=split_peers.PEERS, default=split_peers.PEERS)
    parser.add_argument("--peers-python", default=sys.executable, help="a Python with the peers")
    parser.add_argument(
        "--share", type=float, default=1.0, help="the leading share of documents that peers split"
    )
    parser.add_argument(
        "--checked-share",
        type=float,
        default=1.0,
        help="the leading share of documents whose pieces from tokenmill are checked",
    )
    parser.add_argument("--one-document", action="store_true", help="how time grows with size")
    options = parser.parse_args()
    options.tokenizer_file = str(Path(options.tokenizer, "tokenizer.json"))
    return options


def main():
    options = parse_options()
    with open(options.corpus, "rb") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    run_command_on_text("\n\n".join(texts)[:WARM_UP_CHARACTERS], options)
    if options.one_document:
        time_one_document(texts, options)
    else:
        compare_with_peers(texts, options)


if __name__ == "__main__":
    main()
