"""Show how the time and memory of `tokenmill pretrain` grow with the corpus."""

import argparse
import gzip
import json
import shutil
import tempfile
from pathlib import Path

from measure import TOKENMILL, measure


def repeated(path, content, times):
    with path.open("wb") as file:
        for _ in range(times):
            file.write(content)


def one_liners(path, count):
    with path.open("w") as file:
        file.writelines(
            f'{{"text": "Line {n} says that {n % 977} is no more."}}\n' for n in range(count)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="JSON Lines with a text field")
    parser.add_argument("tokenizer")
    parser.add_argument("--only", default="", help="run the cases whose names have this text")
    arguments = parser.parse_args()
    lines = arguments.corpus.read_bytes()
    text = "\n".join(json.loads(line)["text"] for line in lines.splitlines())
    cases = {
        "corpus x1.jsonl": lambda path: repeated(path, lines, 1),
        "corpus x10.jsonl": lambda path: repeated(path, lines, 10),
        "corpus x1.jsonl.gz": lambda path: path.write_bytes(gzip.compress(lines, 1)),
        "2 million lines.jsonl": lambda path: one_liners(path, 2_000_000),
        "20 million lines.jsonl": lambda path: one_liners(path, 20_000_000),
        "undivided x1.txt": lambda path: repeated(path, text.encode(), 1),
        "undivided x13.txt": lambda path: repeated(path, text.encode(), 13),
        "one 10 MB document.jsonl": lambda path: path.write_text(
            json.dumps({"text": text[: 10**7]})
        ),
        "one 100 MB document.jsonl": lambda path: path.write_text(
            json.dumps({"text": text[: 10**8]})
        ),
    }
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        for name, write in cases.items():
            if arguments.only in name:
                write(source := Path(scratch, name))
                options = ["-t", arguments.tokenizer, "--pack", "best-fit", "--workers", 2]
                run = measure([*TOKENMILL, "pretrain", source, *options, "-o", out])
                print(f"{name:28} {source.stat().st_size / 1e6:6.0f} MB in: {run}", flush=True)
                source.unlink()
                shutil.rmtree(out)


if __name__ == "__main__":
    main()
