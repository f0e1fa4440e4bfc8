"""Does a model gain from assembly tokens? Train it with each vocabulary for equal CPU time.

    python benchmarks/vocabularies.py prepare WORK --listings newlib.jsonl --prose BOOK.txt
    python benchmarks/vocabularies.py arm WORK base
    python benchmarks/vocabularies.py arm WORK extended --start last --rows-first 0.3

Everything runs on one thread, so an arm may share the machine with other work.
"""

import argparse
import json
import math
import random
import time
from pathlib import Path

import torch
from transformers import TrainerCallback

import tokenmill
from tokenmill import model, vocab
from tokenmill.model.generation import Generator
from tokenmill.tokenizer import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 1892
HELD_OUT_BYTES = 20_000
PROSE_PASSAGES, PASSAGE_LENGTH = 6, 1500
WARMUP = 0.05


class CpuBudget(TrainerCallback):
    """Runs the warm-up and the cosine over CPU seconds instead of steps, then stops."""

    def __init__(self, seconds, peak):
        self.seconds, self.peak, self.spent, self.step_ids = seconds, peak, 0.0, []

    def on_train_begin(self, args, state, control, model, **_):
        self.started = time.process_time()
        model.register_forward_pre_hook(self.note_ids, with_kwargs=True)

    def note_ids(self, module, args, kwargs):
        self.step_ids.append(kwargs["input_ids"][kwargs["labels"] != -100].tolist())

    def on_step_begin(self, args, state, control, optimizer, **_):
        share = (time.process_time() - self.started) / self.seconds
        decay = (1 + math.cos(math.pi * min(max(share - WARMUP, 0) / (1 - WARMUP), 1))) / 2
        for group in optimizer.param_groups:
            group["lr"] = self.peak * min(share / WARMUP, decay)

    def on_step_end(self, args, state, control, **_):
        self.spent = time.process_time() - self.started
        control.should_training_stop |= self.spent >= self.seconds


def write_texts(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def prepare(work, listings, prose):
    """Hold out a tenth of the source files, from the tokenizers as well as from the models."""
    work.mkdir(parents=True, exist_ok=True)
    records = [json.loads(line) for line in listings.read_text().splitlines()]
    rng = random.Random(0)
    files = sorted({record["source_file"] for record in records})
    held_out_files = set(rng.sample(files, len(files) // 10))
    training = {r["asm"]: None for r in records if r["source_file"] not in held_out_files}
    write_texts(work / "train.jsonl", training)

    rng.shuffle(records)
    held_out = {}
    for record in records:
        wanted = record["source_file"] in held_out_files and record["asm"] not in training
        full = sum(map(len, held_out.values())) >= HELD_OUT_BYTES
        if wanted and not full and 300 <= len(record["asm"]) <= 1500:
            held_out.setdefault(record["source_file"], record["asm"])
    write_texts(work / "assembly.jsonl", held_out.values())

    paragraphs = [" ".join(text.split()) for text in prose.read_text().split("\n\n")]
    long_enough = [text for text in paragraphs if 1000 <= len(text) <= PASSAGE_LENGTH]
    write_texts(work / "prose.jsonl", rng.sample(long_enough, PROSE_PASSAGES))

    corpus, options = [work / "train.jsonl"], {"new_tokens": NEW_TOKENS, "domain": "asm"}
    vocab.extend(MODEL, corpus, work / "extended", overwrite=True, **options)
    vocab.extend(MODEL, corpus, work / "keep-digits", keep_digits=True, overwrite=True, **options)


def generation_speed(trained, work):
    """Bytes a CPU second when continuing the first half of held-out listings, one at a time."""
    texts = [json.loads(line)["text"] for line in (work / "assembly.jsonl").open()][:4]
    prompts = [text[: text.index("\n", len(text) // 2) + 1] for text in texts]
    generator = Generator(trained)
    started = time.process_time()
    done = [generator.complete([prompt], max_new_tokens=48)[0] for prompt in prompts]
    seconds = time.process_time() - started
    return {
        "generated_bytes_a_second": sum(len(c.text.encode()) for c in done) / seconds,
        "generated_tokens_a_second": sum(c.tokens for c in done) / seconds,
        "sample": done[0].text,
    }


def measure(trained, work):
    texts = ("assembly", "prose")
    return {name: model.evaluate(trained, work / f"{name}.jsonl").bits_per_byte for name in texts}


def arm(work, vocabulary, minutes, start, rows_first, learning_rate):
    folder = work / f"arm-{vocabulary}-{start}-{rows_first}-{learning_rate}-{minutes}"
    current, tokenizer = MODEL, MODEL
    if vocabulary != "base":
        current, tokenizer = folder / "resized", work / vocabulary
        model.resize(MODEL, tokenizer, current, start=start, overwrite=True)
    data = folder / "data"
    tokenmill.pretrain([work / "train.jsonl"], tokenizer, data, seq_len=256, val=0, workers=1)
    before = measure(current, work)

    budgets = []
    for seed, (tune, share) in enumerate([("rows", rows_first), ("lora", 1 - rows_first)]):
        if not share:
            continue
        budgets.append(CpuBudget(60 * minutes * share, learning_rate))
        adapter, merged = folder / tune, folder / f"{tune}-merged"
        settings = {"batch_size": 1, "lora_dropout": 0.0, "save_every": 10**6}
        settings |= {
            "learning_rate": learning_rate,
            "steps": 10**5,
            "seed": seed,
            "callbacks": budgets[-1:],
            "overwrite": True,
        }
        model.train(current, data, adapter, tune=tune, **settings)
        current = model.merge(adapter, merged, overwrite=True).output

    steps = [ids for budget in budgets for ids in budget.step_ids]
    seconds = sum(budget.spent for budget in budgets)
    decoder = Tokenizer.load(tokenizer)
    trained = [token for ids in steps for token in ids if token != decoder.eos_id]
    result = {
        "arm": folder.name,
        "cpu_seconds": seconds,
        "steps": len(steps),
        "trained_tokens_a_second": len(trained) / seconds,
        "trained_bytes_a_second": len(decoder.decode(trained).encode()) / seconds,
        "bits_per_byte_before": before,
        "bits_per_byte": measure(current, work),
        **generation_speed(current, work),
    }
    (folder / "result.json").write_text(json.dumps(result, indent=1))
    print(json.dumps(result, indent=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    first, second = commands.add_parser("prepare"), commands.add_parser("arm")
    for command, function in ((first, prepare), (second, arm)):
        command.add_argument("work", type=Path)
        command.set_defaults(function=function)
    first.add_argument("--listings", type=Path, required=True, help="from tokenmill asm build")
    first.add_argument("--prose", type=Path, required=True)
    second.add_argument("vocabulary", choices=["base", "extended", "keep-digits"])
    second.add_argument("--minutes", type=float, default=10)
    second.add_argument("--start", choices=["mean", "last"], default="mean")
    second.add_argument("--rows-first", type=float, default=0, help="share of the time")
    second.add_argument("--learning-rate", type=float, default=1e-3)
    arguments = vars(parser.parse_args())
    torch.set_num_threads(1)
    arguments.pop("function")(**arguments)


if __name__ == "__main__":
    main()
