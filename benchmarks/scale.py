"""Show how the time and memory of `tokenmill pretrain` grow with the corpus."""

import argparse
import gzip
import json
import shutil
import tempfile
from pathlib import Path

from measure import TOKENMILL, measure


def write_repeated(path, content, times):
    """Write the bytes `content` to `path`, `times` times over."""
    with path.open("wb") as file:
        for _ in range(times):
            file.write(content)


def write_short_documents(path, count):
    """Write `count` distinct documents of one short sentence each, as JSON Lines."""
    with path.open("w") as file:
        for number in range(count):
            file.write(f'{{"text": "Line {number} says that {number % 977} is no more."}}\n')


def write_one_document(path, text):
    """Write a JSON Lines file whose only record has `text`."""
    path.write_text(json.dumps({"text": text}))


def input_writers(corpus):
    """Map the file name of each case to a function that writes its input to a given path."""
    lines = corpus.read_bytes()
    text = "\n".join(json.loads(line)["text"] for line in lines.splitlines())
    return {
        "corpus x1.jsonl": lambda path: write_repeated(path, lines, 1),
        "corpus x10.jsonl": lambda path: write_repeated(path, lines, 10),
        "corpus x1.jsonl.gz": lambda path: path.write_bytes(gzip.compress(lines, compresslevel=1)),
        "2 million lines.jsonl": lambda path: write_short_documents(path, 2_000_000),
        "20 million lines.jsonl": lambda path: write_short_documents(path, 20_000_000),
        "undivided x1.txt": lambda path: write_repeated(path, text.encode(), 1),
        "undivided x13.txt": lambda path: write_repeated(path, text.encode(), 13),
        "one 10 MB document.jsonl": lambda path: write_one_document(path, text[: 10**7]),
        "one 100 MB document.jsonl": lambda path: write_one_document(path, text[: 10**8]),
    }


def main():
    """Write each case's input, measure a build of it, and delete both before the next case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a text field")
    parser.add_argument("tokenizer")
    parser.add_argument("--only", default="", help="run the cases whose names have this text")
    arguments = parser.parse_args()
    options = ["-t", arguments.tokenizer, "--pack", "best-fit", "--workers", 2]
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "out")
        for name, write_input in input_writers(arguments.corpus).items():
            if arguments.only not in name:
                continue
            source = Path(scratch, name)
            write_input(source)
            run = measure([*TOKENMILL, "pretrain", source, *options, "-o", output])
            print(f"{name:28} {source.stat().st_size / 1e6:6.0f} MB in: {run}", flush=True)
            source.unlink()
            shutil.rmtree(output)


if __name__ == "__main__":
    main()
