"""Helpers for the decompilation benchmarks: corpora, held-out tasks and a budget of CPU time."""

import json
import math
import time

import generated_c
import torch
from transformers import TrainerCallback

from tokenmill import asm

# The share of the budget in which the learning rate rises.
WARMUP = 0.05
# Options of `model.train` for a run that goes on until a `CpuBudget` stops it.
ENDLESS = {"steps": 10**6, "save_every": 10**6, "warmup": 0, "val_rows": 0, "overwrite": True}
# With the instructions for it, a CPU multiplies about three times as fast in bf16.
PRECISION = {"precision": "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"}


class CpuBudget(TrainerCallback):
    """Schedules warm-up and cosine decay over `seconds` of CPU time, and then stops training."""

    def __init__(self, seconds):
        self.seconds = seconds
        self.spent = 0.0
        self.started = None

    def on_step_begin(self, args, state, control, optimizer, **_):
        """Set the learning rate from the share of the budget that is spent."""
        if self.started is None:
            self.started = time.process_time()
        share = (time.process_time() - self.started) / self.seconds
        share_of_decay = min(max(share - WARMUP, 0) / (1 - WARMUP), 1)
        decay = (1 + math.cos(math.pi * share_of_decay)) / 2
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min(share / WARMUP, decay)

    def on_step_end(self, args, state, control, **_):
        """Stop training if the budget is spent."""
        self.spent = time.process_time() - self.started
        if self.spent >= self.seconds:
            control.should_training_stop = True


def read_records(path):
    """Return the records of a JSON Lines file."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_records(path, records):
    """Write `records` to `path` as JSON Lines, and return `path`."""
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def compiled(folder, output, **options):
    """Compile `folder` into the corpus `output` with `asm.build`, and return its records."""
    # Identical-code folding would turn a function into a jump to its twin.
    asm.build(folder, output, cflags="-fno-ipa-icf", func0=True, workers=1, **options)
    return read_records(output)


def unseen_names(candidates, training, count):
    """Return the names of the first `count` candidate functions whose code is not in training.

    Both arguments are lists of records. Their listings must be labelled, since raw ones differ by
    their addresses. A function is left out if its listing at any level is also in `training`.
    """
    seen = {record["asm"] for record in training}
    twins = {record["name"] for record in candidates if record["asm"] in seen}
    unseen = {record["name"] for record in candidates} - twins
    names = sorted(unseen, key=lambda name: int(name.removeprefix("f")))
    assert len(names) >= count, f"only {len(names)} candidates are new"
    return names[:count]


def as_tasks(records):
    """Return generated functions' records as tasks in the format of LLM4Decompile's benchmark."""
    return [
        {
            "task_id": int(record["name"].removeprefix("f")),
            "type": record["opt"],
            "c_func": record["c"],
            "c_test": generated_c.checks_for(record["c"]),
            "input_asm_prompt": record["asm"],
        }
        for record in records
    ]
