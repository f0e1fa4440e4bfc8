"""Teach a model of a million parameters to decompile small generated functions, from scratch.

    python benchmarks/closed_loop.py WORK [--benchmark FILE]

A demonstration that the stages fit together, not a decompiler. It runs on one thread, and the
same command again resumes.
"""

import argparse
import json
import re
import time
from pathlib import Path

import msgspec
import small_c_functions
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tokenmill
from tokenmill import asm, model, vocab
from tokenmill.asm.prompt import decompile_prompt
from tokenmill.tokenizer import Tokenizer

TRAINING_FUNCTIONS = 8000
HELD_OUT_FUNCTIONS = 100
SEQ_LEN = 192
ROUNDS = [(4500, 2e-3), (6500, 1e-3)]  # steps, and the peak learning rate


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def compiled(work, name, functions, count):
    small_c_functions.write_files(functions, count, work / name)
    output = work / f"{name}.jsonl"
    # Identical-code folding would turn a function into a jump to its twin.
    asm.build(work / name, output, cflags="-fno-ipa-icf", func0=True, workers=1)
    return [json.loads(line) for line in output.read_text().splitlines()]


def held_out_tasks(candidates, training):
    """Leave out any function that, at any level and wherever it lies, compiles to a trained one."""

    def shape(record):
        return re.sub(r"[0-9a-f]+ <|-?0x[0-9a-f]+\(%rip\)", "", record["asm"])

    seen = set(map(shape, training))
    twins = {record["name"] for record in candidates if shape(record) in seen}
    names = sorted({r["name"] for r in candidates} - twins, key=lambda name: int(name[1:]))
    numbers = {name: number for number, name in enumerate(names[:HELD_OUT_FUNCTIONS])}
    return [
        {
            "task_id": numbers[record["name"]],
            "type": record["opt"],
            "c_func": record["c"],
            "c_test": small_c_functions.checks_for(record["c"]),
            "input_asm_prompt": record["asm"],
        }
        for record in candidates
        if record["name"] in numbers
    ]


def make_untrained_model(work, training):
    """A small BPE, extended with lines of assembly, under random weights."""
    texts = ({"text": decompile_prompt(r["asm"]) + r["c"]} for r in training)
    corpus = [write_records(work / "texts.jsonl", texts)]
    vocab.train(corpus, work / "bpe", kind="bpe", vocab_size=450, overwrite=True)
    options = {"new_tokens": 600, "domain": "asm", "overwrite": True}
    vocab.extend(work / "bpe", [work / "training.jsonl"], work / "tokenizer", **options)
    tokenizer = Tokenizer.load(work / "tokenizer")
    config = LlamaConfig(
        vocab_size=tokenizer.vocab_size,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=1024,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_id,
        eos_token_id=tokenizer.eos_id,
    )
    torch.manual_seed(0)
    tokenizer.save(work / "untrained")
    LlamaForCausalLM(config).save_pretrained(work / "untrained")


def score(work, name, benchmark, decompiler):
    answers = work / f"answers-{name}.jsonl"
    asm.decompile(decompiler, benchmark, answers, max_new_tokens=96, batch_size=16, overwrite=True)
    results = work / f"results-{name}.jsonl"
    report(name, asm.score(benchmark, answers, output=results, workers=1, overwrite=True))


def report(name, result):
    print(f"{name}: {msgspec.json.encode(result).decode()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("--benchmark", type=Path, help="LLM4Decompile's, to score as well")
    arguments = parser.parse_args()
    work = arguments.work
    torch.set_num_threads(1)

    functions = small_c_functions.functions(seed=0)
    training = compiled(work, "training", functions, TRAINING_FUNCTIONS)
    candidates = compiled(work, "candidates", functions, 3 * HELD_OUT_FUNCTIONS)
    held_out = write_records(work / "held-out.jsonl", held_out_tasks(candidates, training))
    if not (work / "untrained" / "model.safetensors").exists():
        make_untrained_model(work, training)
    data = work / "data"
    options = {"seq_len": SEQ_LEN, "pack": "best-fit", "val": 0.02, "workers": 1}
    report("data", tokenmill.sft([work / "training.jsonl"], work / "tokenizer", data, **options))

    current = work / "untrained"
    for number, (steps, learning_rate) in enumerate(ROUNDS):
        started = time.process_time()
        trained = model.train(
            current,
            data,
            work / f"trained-{number}",
            tune="full",
            steps=steps,
            batch_size=4,
            learning_rate=learning_rate,
            save_every=500,
            val_rows=48,
            seed=number,
        )
        report("training", [trained, {"cpu_seconds": time.process_time() - started}])
        current = trained.output
    score(work, "held-out", held_out, current)
    if arguments.benchmark:
        score(work, "benchmark", arguments.benchmark, current)


if __name__ == "__main__":
    main()
