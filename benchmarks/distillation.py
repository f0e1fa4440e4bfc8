"""What does distillation give, beside `--tune rows` for the same CPU time?

    python benchmarks/distillation.py assembly WORK --data DATA --listings newlib.jsonl
    python benchmarks/distillation.py chinese WORK --data DATA

It runs on one thread. `assembly` asks whether a context in new tokens helps the model.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from decompilers import ENDLESS, PRECISION, CpuBudget, write_records

import tokenmill
from tokenmill import model, vocab
from tokenmill.model.loss import Loss
from tokenmill.model.merging import load_for_inference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 1892
PROBED_LISTINGS, CONTEXT_LINES, SCORED_LINES = 40, 24, 6
PARAGRAPHS = 24


def trained_ways(work, corpus, start, arguments, *, read_only, field):
    """The name and the folder of the resized model, and of each way to train its rows."""
    resized = model.resize(
        MODEL, work / "tokenizer", work / start, start=start, overwrite=True
    ).output
    yield f"resized, {start}", resized
    options = {
        "steps": ENDLESS["steps"],
        "save_every": ENDLESS["save_every"],
        "read_only": read_only,
        **PRECISION,
    }
    budget = [CpuBudget(60 * arguments.minutes)]
    done = model.distill(resized, corpus, work / f"{start}-distilled", callbacks=budget, **options)
    yield f"distilled, {start}, {done.steps} steps", done.output
    data = work / "data"
    tokenmill.pretrain(corpus, resized, data, field=field, seq_len=128, val=0, workers=1)
    options = {"tune": "rows", "batch_size": 1, "learning_rate": arguments.rows_rate}
    options |= ENDLESS | PRECISION
    budget = [CpuBudget(60 * arguments.minutes)]
    done = model.train(resized, data, work / f"{start}-rows", callbacks=budget, **options)
    yield f"--tune rows, {start}, {done.steps} steps", done.output


def probe(name, listings, context_lines=CONTEXT_LINES):
    """Nats a token on six old-token lines, after a context in the model's tokens and one in old."""
    (network, own), base = load_for_inference(name, "fp32"), tokenmill.Tokenizer.load(MODEL)
    # Only old tokens are in the softmax, so that nothing but reading is measured.
    loss, nats, count = Loss(network, list(range(base.vocab_size, own.vocab_size))), 0.0, 0
    for lines in listings:
        context = own.encode("".join(lines[:context_lines]))
        given = [base.bos_id, *context, *base.encode(lines[CONTEXT_LINES])]
        scored = base.encode("".join(lines[CONTEXT_LINES + 1 :][:SCORED_LINES]))
        ids, labels = torch.tensor([given + scored]), torch.tensor([[-100] * len(given) + scored])
        with torch.inference_mode():
            nats += float(loss.summed(labels, input_ids=ids, use_cache=False)[0])
        count += len(scored)
    return nats / count


def assembly(work, arguments):
    tasks = json.loads(
        (arguments.data / "decompile/decompile-eval-executable-gcc-obj.json").read_text()
    )
    listings = [task["input_asm_prompt"].splitlines(keepends=True) for task in tasks]
    long_enough = [lines for lines in listings if len(lines) > CONTEXT_LINES + SCORED_LINES]
    listings = random.Random(0).sample(long_enough, PROBED_LISTINGS)
    options = {"domain": "asm", "portable": True, "keep_constants": True, "overwrite": True}
    vocab.extend(MODEL, arguments.listings, work / "tokenizer", new_tokens=NEW_TOKENS, **options)
    yield "context in old tokens", probe(MODEL, listings)
    yield "no context", probe(MODEL, listings, 0)
    for start in arguments.start or ["last"]:
        ways = trained_ways(work, arguments.listings, start, arguments, read_only=True, field="asm")
        yield from ((name, probe(folder, listings)) for name, folder in ways)


def chinese(work, arguments):
    """Learn from four fifths of a book, and give the bits per byte of paragraphs from the rest."""
    lines = (arguments.data / "text/zh_d2l_book.jsonl").read_text().splitlines()
    texts, cut = [json.loads(line)["content"] for line in lines], len(lines) * 4 // 5
    corpus = write_records(work / "first.jsonl", ({"text": text} for text in texts[:cut]))
    prose = [
        {"text": paragraph}
        for text in texts[cut:]
        for paragraph in text.split("\n\n")
        if 150 < len(paragraph) < 400 and len(paragraph.encode()) > 2.4 * len(paragraph)
    ]
    held_out = write_records(work / "held-out.jsonl", random.Random(0).sample(prose, PARAGRAPHS))
    vocab.extend(MODEL, corpus, work / "tokenizer", new_tokens=NEW_TOKENS, overwrite=True)
    yield "base", model.evaluate(MODEL, held_out, batch_size=2).bits_per_byte
    for start in arguments.start or ["ends", "mean"]:
        for name, folder in trained_ways(
            work, corpus, start, arguments, read_only=False, field="text"
        ):
            yield name, model.evaluate(folder, held_out, batch_size=2).bits_per_byte


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("domain", choices=["assembly", "chinese"])
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="the tests' real data")
    parser.add_argument("--listings", type=Path, help="from tokenmill asm build")
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--start", action="append", choices=["mean", "last", "ends"])
    parser.add_argument("--rows-rate", type=float, default=1e-3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name, figure in globals()[arguments.domain](arguments.work, arguments):
        print(f"{name}: {figure:.3f}", flush=True)


if __name__ == "__main__":
    main()
