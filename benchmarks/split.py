"""Time `tokenmill split` beside other splitters, and check every piece with `tokenizers`.

    python benchmarks/split.py CORPUS.jsonl TOKENIZER_FOLDER [--peers-python PYTHON] [--share 0.1]
    python benchmarks/split.py CORPUS.jsonl TOKENIZER_FOLDER --one-document

The peers' Python needs: chonkie semchunk semantic-text-splitter tokenizers.
Speed is megabytes of text per CPU-second. `split_text` and the peers are timed only while they
split; the command also with its start-up, reading and writing.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import groupby, islice
from pathlib import Path

import tokenizers

# One thread, so that no CPU time goes to threads that wait for work.
ONE_THREAD = {"RAYON_NUM_THREADS": "1", "FASTOKENS_BPE_THREADS": "1"}
PEERS = ["slicing script", "semchunk", "chonkie", "chonkie on tokie", "semantic-text-splitter"]


def load_peer(name, file, limit):
    """A function from a text to its pieces, with the peer's defaults but for trimming."""
    if name == "split_text":
        import tokenmill

        ours = tokenmill.Tokenizer.load(file)
        ours.encode("loads the engine")
        return lambda text: [
            text[start:end] for start, end, _ in tokenmill.split_text(text, ours, max_tokens=limit)
        ]
    tokenizer = tokenizers.Tokenizer.from_file(file)
    if name == "slicing script":

        def slice_ids(text):
            ids = tokenizer.encode(text, add_special_tokens=False).ids
            return [tokenizer.decode(ids[n : n + limit], False) for n in range(0, len(ids), limit)]

        return slice_ids
    if name == "semchunk":
        import semchunk

        return semchunk.chunkerify(tokenizer, limit)
    if name == "semantic-text-splitter":
        from semantic_text_splitter import TextSplitter

        return TextSplitter.from_huggingface_tokenizer_file(file, limit, trim=False).chunks
    import chonkie

    if name == "chonkie on tokie":
        import tokie

        tokenizer = tokie.Tokenizer.from_json(file)
    chunker = chonkie.RecursiveChunker(tokenizer, chunk_size=limit)
    return lambda text: [chunk.text for chunk in chunker.chunk(text)]


def be_peer(name, file, limit):
    split, texts = load_peer(name, file, limit), json.load(sys.stdin)
    started = time.process_time()
    documents = [split(text) for text in texts]
    json.dump([time.process_time() - started, documents], sys.stdout)


def run_peer(name, texts, options):
    python = sys.executable if name == "split_text" else options.peers_python
    command = [python, __file__, options.corpus, options.tokenizer]
    done = subprocess.run(
        [*command, "--max-tokens", str(options.max_tokens), "--be-peer", name],
        input=json.dumps(texts).encode(),
        stdout=subprocess.PIPE,
        env={**os.environ, **ONE_THREAD},
        check=True,
    )
    return json.loads(done.stdout)


def run_tokenmill(corpus, workers, options):
    """Return the CPU-seconds of all its processes, and each document's pieces."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "pieces.jsonl")
        command = [sys.executable, "-m", "tokenmill", "split", corpus, "-t", options.tokenizer]
        command += ["-o", output, "--max-tokens", options.max_tokens, "--workers", workers]
        before = sum(os.times()[2:4])
        subprocess.run(
            list(map(str, command)),
            stdout=subprocess.DEVNULL,
            env={**os.environ, **ONE_THREAD},
            check=True,
        )
        seconds = sum(os.times()[2:4]) - before
        documents = []
        with output.open("rb") as lines:
            for record in map(json.loads, lines):
                if not record.get("split_piece"):
                    documents.append([])
                documents[-1].append(record["text"])
    return seconds, documents


def quality(texts, documents, options):
    """Pieces over the limit, documents that don't rejoin, those with a new U+FFFD, and fill."""
    tokenizer = tokenizers.Tokenizer.from_file(options.file)
    pieces, counts = (piece for document in documents for piece in document), []
    while batch := list(islice(pieces, 256)):
        counts += map(len, tokenizer.encode_batch_fast(batch))
    owners = [number for number, document in enumerate(documents) for _ in document]
    by_document = groupby(zip(owners, counts, strict=True), lambda pair: pair[0])
    full = [count for _, pairs in by_document for _, count in list(pairs)[:-1]]
    joined = list(zip(texts, map("".join, documents), strict=True))
    return [
        f"{sum(count > options.max_tokens for count in counts):,} of {len(counts):,}",
        f"{sum(text != again for text, again in joined):,}",
        sum(again.count("\ufffd") > text.count("\ufffd") for text, again in joined),
        f"{sum(full) / max(len(full), 1) / options.max_tokens:.1%}",
    ]


def megabytes(texts):
    return sum(len(text.encode()) for text in texts) / 1e6


def show(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def side_by_side(texts, options):
    show("Splitter", "MB", "MB/CPU-s", "Over the limit", "Don't rejoin", "With U+FFFD", "Fill")
    speeds, checked = {}, None
    for name, run in {
        "split_text": lambda: run_peer("split_text", texts, options),
        "split, 1 worker": lambda: run_tokenmill(options.corpus, 1, options),
        "split, 2 workers": lambda: run_tokenmill(options.corpus, 2, options),
    }.items():
        seconds, documents = run()
        if checked is None or documents != checked[0]:
            checked = documents, quality(texts, documents, options)
        speeds[name] = megabytes(texts) / seconds
        show(name, f"{megabytes(texts):.0f}", f"{speeds[name]:.1f}", *checked[1])
    share = texts[: round(options.share * len(texts))]
    for peer in options.peers:
        seconds, documents = run_peer(peer, share, options)
        speed = megabytes(share) / seconds
        ratios = ", ".join(f"{ours / speed:.1f}" for ours in speeds.values())
        cells = quality(share, documents, options)
        show(peer, f"{megabytes(share):.0f}", f"{speed:.2f} (tokenmill: {ratios} times)", *cells)


def one_document(texts, options):
    show("MB in one document", "CPU-seconds", "Rejoins")
    content = "\n\n".join(texts).encode()
    for size in (1, 25, 50, 100):
        text = content[: size * 10**6].decode(errors="ignore")
        with tempfile.TemporaryDirectory() as scratch:
            corpus = Path(scratch, "one.jsonl")
            corpus.write_text(json.dumps({"text": text}, ensure_ascii=False), "utf-8")
            seconds, [pieces] = run_tokenmill(corpus, 1, options)
        show(f"{megabytes([text]):.0f}", f"{seconds:.1f}", "".join(pieces) == text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="JSON Lines with a text field")
    parser.add_argument("tokenizer", help="a folder with a tokenizer.json")
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--peers-python", default=sys.executable)
    parser.add_argument("--share", type=float, default=1.0, help="the peers' leading share")
    parser.add_argument("--one-document", action="store_true", help="how time grows with size")
    parser.add_argument("--be-peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.file = str(Path(options.tokenizer, "tokenizer.json"))
    if options.be_peer:
        return be_peer(options.be_peer, options.file, options.max_tokens)
    with open(options.corpus, "rb") as lines:
        texts = [json.loads(line)["text"] for line in lines]
    return (one_document if options.one_document else side_by_side)(texts, options)


if __name__ == "__main__":
    main()
