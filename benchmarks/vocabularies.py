"""Does an extended vocabulary make a better decompiler? Fine-tune with each for equal CPU time.

    python benchmarks/vocabularies.py prepare WORK
    python benchmarks/vocabularies.py arm WORK base|lines|constants [--seed N] [--rows-rate R]
    python benchmarks/vocabularies.py table WORK

An arm runs on one thread, so two can run at once. Run again, it skips the stages that it finished.
"""

import argparse
import json
import time
from pathlib import Path

import generated_c
import msgspec
import torch
from decompilers import (
    ENDLESS,
    PRECISION,
    CpuBudget,
    as_tasks,
    compiled,
    unseen_names,
    write_records,
)

import tokenmill
from tokenmill import asm, model, vocab

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEVELS = ["O0", "O2"]
TRAINING_FUNCTIONS, HELD_OUT_FUNCTIONS = 1000, 150
NEW_TOKENS, LONGEST_ANSWER = 500, 140
VOCABULARIES = {"base": None, "lines": {}, "constants": {"keep_constants": True}}
ROWS = {"seq_len": 2048, "pack": "none", "val": 0, "workers": 1}


def prepare(work):
    functions, corpora = generated_c.functions(generated_c.LONG, seed=0), []
    for name, count in (("training", TRAINING_FUNCTIONS), ("candidates", 2 * HELD_OUT_FUNCTIONS)):
        generated_c.write_files(functions, count, work / name)
        corpora.append(
            compiled(work / name, work / f"{name}.jsonl", listing="labelled", opt=LEVELS)
        )
    training, candidates = corpora
    names = unseen_names(candidates, training, HELD_OUT_FUNCTIONS)
    held_out = [record for record in candidates if record["name"] in names]
    write_records(work / "held-out.jsonl", held_out)
    write_records(work / "tasks.jsonl", as_tasks(held_out))


def train(work, folder, vocabulary, seed, rows_rate, minutes, distill_share, new_tokens):
    corpus, current, spent = work / "training.jsonl", MODEL, 0.0
    if (options := VOCABULARIES[vocabulary]) is not None:
        options |= {"domain": "asm", "portable": True, "val": 0, "overwrite": True}
        vocab.extend(MODEL, corpus, folder / "tokenizer", new_tokens=new_tokens, **options)
        current = folder / "resized"
        model.resize(MODEL, folder / "tokenizer", current, start="last", overwrite=True)
        if distill_share:
            budget = CpuBudget(60 * minutes * distill_share)
            settings = {name: ENDLESS[name] for name in ("steps", "save_every", "overwrite")}
            settings |= PRECISION
            settings |= {"read_only": True, "seed": seed, "callbacks": [budget]}
            current = model.distill(current, corpus, folder / "distilled", **settings).output
            spent = budget.spent
    tokenmill.sft(corpus, current, folder / "data", overwrite=True, **ROWS)
    budget = CpuBudget(60 * minutes - spent)
    settings = {"batch_size": 1, "accumulate": 2, "learning_rate": 6e-4, "lora_dropout": 0.0}
    settings |= PRECISION
    settings |= {"rows_learning_rate": None if options is None else rows_rate, "seed": seed}
    trained = model.train(
        current, folder / "data", folder / "adapter", callbacks=[budget], **settings, **ENDLESS
    )
    return {"cpu_seconds": spent + budget.spent, "pairs": 2 * trained.steps}


def loss(work, folder):
    tokenmill.sft(work / "held-out.jsonl", folder / "adapter", folder / "held-out", **ROWS)
    documents = list(tokenmill.open_dataset(folder / "held-out").documents())
    prompt = sum(int((~document.loss_mask).sum()) for document in documents) / len(documents)
    scored = model.evaluate(
        folder / "adapter", folder / "held-out", split="train", batch_size=2, **PRECISION
    )
    return {"prompt_tokens": prompt, "nats_an_answer": scored.loss_per_document}


def score(work, folder):
    tasks, answers, started = work / "tasks.jsonl", folder / "answers.jsonl", time.process_time()
    # Long prompts waste more on padding in a large batch.
    size = 25 if folder.name.startswith("base") else 60
    asm.decompile(
        folder / "adapter",
        tasks,
        answers,
        max_new_tokens=LONGEST_ANSWER,
        batch_size=size,
        **PRECISION,
    )
    seconds = time.process_time() - started
    scores = asm.score(tasks, answers, output=folder / "results.jsonl", workers=1, overwrite=True)
    return {"decompile_seconds": seconds, "scores": msgspec.to_builtins(scores)}


def arm(work, until, **settings):
    folder = work / "arms" / "-".join(map(str, settings.values()))
    folder.mkdir(parents=True, exist_ok=True)
    for name, stage in (("train", train), ("loss", loss), ("score", score)):
        if not (path := folder / f"{name}.json").exists():
            path.write_text(json.dumps(stage(work, folder, **(settings if stage is train else {}))))
        print(folder.name, path.read_text(), flush=True)
        if name == until:
            break


def table(work):
    print("| Vocabulary | Seed | Rows' rate | Prompt tokens | Pairs | Nats | Re-executable |")
    for folder in sorted((work / "arms").iterdir()):
        result = {}
        for path in folder.glob("*.json"):
            result |= json.loads(path.read_text())
        if "scores" in result:
            total = result["scores"]["total"]
            low, high = total["executable_interval"]
            cells = [
                *folder.name.split("-")[:3],
                f"{result['prompt_tokens']:.0f}",
                result["pairs"],
                f"{result['nats_an_answer']:.1f}",
                f"{total['executable']} of {total['tasks']} ({low:.1%} to {high:.1%})",
            ]
            print("|", " | ".join(map(str, cells)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    for function in (prepare, table, arm):
        command = commands.add_parser(function.__name__)
        command.add_argument("work", type=Path)
        command.set_defaults(function=function)
    command.add_argument("vocabulary", choices=VOCABULARIES)
    command.add_argument("--seed", type=int, default=0)
    command.add_argument("--rows-rate", type=float, default=0.02)
    command.add_argument("--minutes", type=float, default=20)
    command.add_argument("--distill-share", type=float, default=0.1, help="of the time")
    command.add_argument("--new-tokens", type=int, default=NEW_TOKENS)
    command.add_argument("--until", choices=["train", "loss", "score"], default="score")
    arguments = vars(parser.parse_args())
    torch.set_num_threads(1)
    arguments.pop("function")(**arguments)


if __name__ == "__main__":
    main()
