"""Measure `tokenizer extend`: what it saves, what it changes, and what it costs.

    python benchmarks/extend.py asm NEWLIB.jsonl --data DATA --c-folder FOLDER [--portable]
    python benchmarks/extend.py chinese --data DATA
    python benchmarks/extend.py scale NEWLIB.jsonl

NEWLIB.jsonl comes from `asm build`, and DATA is the folder of real data that the tests use.
Tokens are counted by the stock `tokenizers` library, not by tokenmill.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tokenizers

from tokenmill.core.table import table
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.files.spec import load_spec, merge_pairs, unreachable_tokens
from tokenmill.vocab.extension.base import BaseTokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 1892
COST_HEADINGS = ("seconds", "CPU seconds", "MB, largest process")
LINES_PER_PASSAGE = 200
INSTRUCTIONS_AT_SCALE = 10_000_000
# The digits of an address in a raw listing: the target of a jump, or an offset from %rip.
ADDRESS = re.compile(r"\b[0-9a-f]+(?= <|\(%rip)|(?<=0x)[0-9a-f]+(?=\(%rip)")


def run_extend(base, corpus, output, *options):
    """Run `tokenizer extend`, and return its tokenizer and a cell for each of `COST_HEADINGS`."""
    command = [sys.executable, "-m", "tokenmill", "tokenizer", "extend", base, corpus, "-o", output]
    words = [str(word) for word in [*command, *options]]
    started = time.perf_counter()
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit("extend failed")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    costs = (f"{seconds:.1f}", f"{cpu_seconds:.1f}", usage.ru_maxrss // 1000)
    return stock_tokenizer(output), costs


def tokenizer_json(source):
    """Return the parsed tokenizer.json for a hub name or a path, converting it if need be."""
    return BaseTokenizer(Tokenizer.load(source)).spec


def stock_tokenizer(source):
    """Return the tokenizer at a hub name or a path, as an object of the `tokenizers` library."""
    return load_spec(tokenizer_json(source))


def count_tokens(tokenizer, texts):
    """Return the total number of tokens in `texts`."""
    return sum(len(encoding) for encoding in tokenizer.encode_batch_fast(texts))


def saving(base, extended, texts):
    """Return, as a percentage, how many fewer tokens `extended` needs for `texts` than `base`."""
    share_left = count_tokens(extended, texts) / count_tokens(base, texts)
    return f"{1 - share_left:.1%}"


def changed_share(base, extended, texts):
    """Return the percentage of the base's tokens in `texts` that `extended` does not also give."""
    changed = 0
    total = 0
    for before, after in zip(base.encode_batch(texts), extended.encode_batch(texts), strict=True):
        total += len(before)
        if before.ids != after.ids:
            tokens_before = set(zip(before.ids, before.offsets, strict=True))
            tokens_after = set(zip(after.ids, after.offsets, strict=True))
            changed += len(tokens_before - tokens_after)
    return f"{changed / total:.4%}" if changed else "0"


def english_passages(data):
    """Return the novel in the folder of real `data`, divided into passages."""
    lines = (data / "text/en_war_and_peace.txt").read_text().splitlines(keepends=True)
    starts = range(0, len(lines), LINES_PER_PASSAGE)
    return ["".join(lines[start : start + LINES_PER_PASSAGE]) for start in starts]


def measure_assembly(arguments, scratch):
    """Extend each base for assembly. Return a table of its saving, its changes and its costs."""
    benchmark = next((arguments.data / "decompile").glob("*.json"))
    tasks = json.loads(benchmark.read_text())
    listings = [task["input_asm_prompt"] for task in tasks]
    prose = english_passages(arguments.data)
    code = [path.read_text(errors="replace") for path in sorted(arguments.c_folder.rglob("*.c"))]
    code += sorted({task["c_func"] for task in tasks})
    print(f"{sum(map(len, prose)):,} characters of prose, {sum(map(len, code)):,} of C")

    options = ["--new-tokens", arguments.new_tokens, "--domain", "asm", *arguments.flags]
    rows = [("base", "saving", "prose changed", "C changed", *COST_HEADINGS)]
    for name in arguments.bases:
        source = SMOLLM2 if name == "smollm2" else arguments.data / "tokenizers" / name
        extended, costs = run_extend(source, arguments.corpus, scratch / name, *options)
        base = stock_tokenizer(source)
        prose_changed = changed_share(base, extended, prose)
        code_changed = changed_share(base, extended, code)
        rows.append((name, saving(base, extended, listings), prose_changed, code_changed, *costs))
    return rows


def extend_by_appending(texts, count):
    """Return SmolLM2's tokenizer with `count` more tokens, added in the usual way.

    That way is to train a second tokenizer on `texts`, and append the merges that the base lacks.
    """
    spec = tokenizer_json(SMOLLM2)
    second = tokenizers.Tokenizer(tokenizers.models.BPE())
    second.pre_tokenizer = load_spec(spec).pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=3 * count, show_progress=False)
    second.train_from_iterator(texts, trainer)
    second_model = json.loads(second.to_str())["model"]

    vocab = spec["model"]["vocab"]
    merges = merge_pairs(spec["model"])
    target_size = len(vocab) + count
    base_merges = {tuple(pair) for pair in merges}
    for left, right in merge_pairs(second_model):
        if len(vocab) >= target_size:
            break
        if (left, right) not in base_merges and left in vocab and right in vocab:
            vocab.setdefault(left + right, len(vocab))
            merges.append([left, right])
    return load_spec({**spec, "model": {**spec["model"], "merges": merges}})


def measure_chinese(arguments, scratch):
    """Learn tokens from most of a Chinese book by two methods, and return a table of results."""
    lines = (arguments.data / "text/zh_d2l_book.jsonl").read_text().splitlines()
    cut = len(lines) * 4 // 5
    corpus = scratch / "first.jsonl"
    corpus.write_text("\n".join(lines[:cut]))
    texts = [json.loads(line)["content"] for line in lines]
    print(f"Learning from the first {cut} sections, measuring on the last {len(lines) - cut}")

    base = stock_tokenizer(SMOLLM2)
    prose = english_passages(arguments.data)
    rows = [("method", "new tokens", "saving", "unreachable", "prose changed")]
    for count in (arguments.new_tokens, 8000):
        options = ["--new-tokens", count, "--val", 0]
        continued, _ = run_extend(SMOLLM2, corpus, scratch / str(count), *options)
        by_method = {"extend": continued, "append": extend_by_appending(texts[:cut], count)}
        for method, extended in by_method.items():
            added = extended.get_vocab().keys() - base.get_vocab().keys()
            held_out_saving = saving(base, extended, texts[cut:])
            unreachable = unreachable_tokens(extended, added)
            prose_changed = changed_share(base, extended, prose)
            rows.append((method, len(added), held_out_saving, len(unreachable), prose_changed))
    return rows


def write_large_corpus(corpus, path):
    """Write random listings of the file `corpus` to `path`, and return their instruction count.

    Each copy of a listing gets other addresses, so distinct lines grow as in a real corpus.
    """
    listings = [json.loads(line)["asm"] for line in corpus.read_text().splitlines()]
    rng = random.Random(0)

    def random_address(_match):
        return f"{rng.randrange(1 << 20):x}"

    instructions = 0
    with path.open("w") as file:
        while instructions < INSTRUCTIONS_AT_SCALE:
            listing = ADDRESS.sub(random_address, rng.choice(listings))
            instructions += listing.count("\n") - 1  # The first line is the heading.
            file.write(json.dumps({"asm": listing}) + "\n")
    return instructions


def measure_scale(arguments, scratch):
    """Extend from a large corpus with each `--sample-mb`, and return a table of the costs."""
    corpus = scratch / "large.jsonl"
    instructions = write_large_corpus(arguments.corpus, corpus)
    rows = [("--sample-mb", "instructions", *COST_HEADINGS)]
    for sample_mb in arguments.sample_mb:
        options = ["--new-tokens", arguments.new_tokens, "--domain", "asm"]
        options += ["--sample-mb", sample_mb, *arguments.flags]
        _, costs = run_extend(SMOLLM2, corpus, scratch / sample_mb, *options)
        rows.append((sample_mb, instructions, *costs))
    return rows


def main():
    """Run the measurement that the command line names, and print its table."""
    measures = {"asm": measure_assembly, "chinese": measure_chinese, "scale": measure_scale}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("measure", choices=measures)
    parser.add_argument("corpus", type=Path, nargs="?")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--c-folder", type=Path)
    parser.add_argument("--bases", nargs="+", default=["smollm2", "deepseek-coder", "llama"])
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS)
    for flag in ("--portable", "--keep-digits", "--keep-constants"):
        parser.add_argument(flag, action="append_const", const=flag, dest="flags", default=[])
    parser.add_argument("--sample-mb", nargs="+", default=["32"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = measures[arguments.measure](arguments, Path(scratch))
    print(table(rows))


if __name__ == "__main__":
    main()
