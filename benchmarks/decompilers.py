"""What the decompilation benchmarks share: pairs, held-out tasks and a budget of CPU time."""

import json
import math
import time

import generated_c
import torch
from transformers import TrainerCallback

from tokenmill import asm

WARMUP = 0.05
# For a run that a `CpuBudget` ends.
ENDLESS = {"steps": 10**6, "save_every": 10**6, "warmup": 0, "val_rows": 0, "overwrite": True}
# With the instructions for it, a CPU multiplies about three times as fast in bf16.
PRECISION = {"precision": "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"}


class CpuBudget(TrainerCallback):
    """Runs the warm-up and the cosine over CPU seconds instead of steps, then stops."""

    def __init__(self, seconds):
        self.seconds, self.spent, self.started = seconds, 0.0, None

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.started = self.started or time.process_time()
        share = (time.process_time() - self.started) / self.seconds
        decay = (1 + math.cos(math.pi * min(max(share - WARMUP, 0) / (1 - WARMUP), 1))) / 2
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min(share / WARMUP, decay)

    def on_step_end(self, args, state, control, **_):
        self.spent = time.process_time() - self.started
        control.should_training_stop |= self.spent >= self.seconds


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def compiled(folder, output, **options):
    # Identical-code folding would turn a function into a jump to its twin.
    asm.build(folder, output, cflags="-fno-ipa-icf", func0=True, workers=1, **options)
    return read_records(output)


def unseen_names(candidates, training, count):
    """Functions that, at any level, compile to nothing that is trained. Give labelled listings."""
    seen = {record["asm"] for record in training}
    twins = {record["name"] for record in candidates if record["asm"] in seen}
    names = sorted({r["name"] for r in candidates} - twins, key=lambda name: int(name[1:]))
    assert len(names) >= count, f"only {len(names)} candidates are new"
    return names[:count]


def as_tasks(records):
    """In the format of LLM4Decompile's benchmark."""
    return [
        {
            "task_id": int(record["name"][1:]),
            "type": record["opt"],
            "c_func": record["c"],
            "c_test": generated_c.checks_for(record["c"]),
            "input_asm_prompt": record["asm"],
        }
        for record in records
    ]
