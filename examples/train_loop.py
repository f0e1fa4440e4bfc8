"""Pretrain a small Llama on the stages of a run, with checkpoints and validation loss by source.

    torchrun --standalone --nproc-per-node 2 examples/train_loop.py out/main out/anneal -o out/run

Each stage is a dataset, trained on for one epoch, or for a number of steps if given as DIR=STEPS.
A stage with too few rows for those steps is an error, before any training.
The same command again resumes from the newest checkpoint, with any number of ranks. Rank 0 prints
a line of JSON for each step, and one with the validation losses after each stage.
"""

import argparse
import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import tokenmill


def parse_arguments():
    """Return the options from the command line."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="+", type=parse_stage, metavar="DIR[=STEPS]")
    parser.add_argument("-o", "--output", type=Path, required=True, help="holds the checkpoints")
    parser.add_argument("--batch-size", type=int, default=8, help="rows in a step, on all ranks")
    parser.add_argument("--micro-batches", type=int, default=2, help="in a step, on each rank")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--anneal", action="store_true", help="decay that to 0 in the last stage")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--width", type=int, default=64, help="a multiple of 32")
    parser.add_argument("--layers", type=int, default=2)
    return parser.parse_args()


def parse_stage(text):
    """Return the folder and the steps of `DIR=STEPS`. For a plain `DIR`, the steps are None."""
    folder, _, steps = text.rpartition("=")
    return (folder, int(steps)) if folder and steps.isdigit() else (text, None)


def start_process_group():
    """Join the other ranks that torchrun started, and return this rank's device."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def build_model(vocab_size, options):
    """Return a Llama with random weights, which depend only on the seed."""
    torch.manual_seed(options.seed)
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=options.width,
        intermediate_size=4 * options.width,
        num_hidden_layers=options.layers,
        num_attention_heads=options.width // 32,
    )
    return LlamaForCausalLM(config)


def open_loader(folder, split, options):
    """Return this rank's loader for the split "train" or "val" of a stage."""
    return tokenmill.Loader(
        tokenmill.open_dataset(folder, split),
        batch_size=options.batch_size,
        seed=options.seed,
        rank=dist.get_rank(),
        world_size=dist.get_world_size(),
        micro_batches=options.micro_batches,
        balance=True,
    )


def count_steps(folder, asked_steps, rows, batch_size):
    """Return how many steps to train on the stage `folder`, and report any rows that are left over.

    Exits if its `rows` are too few for `asked_steps`, which is None for as many as they fill.
    """
    full_steps = rows // batch_size
    steps = full_steps if asked_steps is None else asked_steps
    if steps > full_steps:
        sys.exit(
            f"{folder} has {rows} rows, and {steps} steps need {steps * batch_size}. "
            "Mix it again with more --tokens."
        )
    rows_left = rows - steps * batch_size
    if rows_left and dist.get_rank() == 0:
        print(
            f"{folder}: {steps} steps leave {rows_left} of {rows} rows untrained. To keep them for "
            "the next stage, pass the last checkpoint's loader.json to `tokenmill mix --state`.",
            file=sys.stderr,
        )
    return steps


def token_losses(model, batch, device):
    """Return the loss of each token but a row's first, in the shape (rows, seq_len - 1).

    It is 0 where the label is -100.
    """
    # transformers keeps a row's documents apart if the positions restart, there is no attention
    # mask, and the cache is off. Without any one of those, documents silently see each other.
    logits = model(
        input_ids=torch.as_tensor(batch.input_ids, device=device),
        position_ids=torch.as_tensor(batch.position_ids, device=device),
        use_cache=False,
    ).logits
    targets = torch.as_tensor(batch.labels[:, 1:], device=device)
    losses = cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets)


def train_step(parallel_model, optimizer, loader, device):
    """Train on the loader's next global batch, and return its mean loss for each trained token."""
    step_loss = torch.zeros((), device=device)
    for micro_batch in range(loader.micro_batches):
        batch = next(loader)
        is_last = micro_batch == loader.micro_batches - 1
        with nullcontext() if is_last else parallel_model.no_sync():
            # Dividing by the global count gives every token the same weight, wherever it landed.
            loss = token_losses(parallel_model, batch, device).sum() / max(batch.trained_tokens, 1)
            # DDP averages the ranks' gradients, but these losses are parts of a sum.
            (loss * dist.get_world_size()).backward()
        step_loss += loss.detach()
    torch.nn.utils.clip_grad_norm_(parallel_model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(step_loss)
    return step_loss.item()


@torch.no_grad()
def validate(model, loader, device):
    """Return the mean loss over the loader's whole split, by the name of each source in it."""
    sources = loader.dataset.sources
    losses = torch.zeros(len(sources), dtype=torch.float64, device=device)
    tokens = torch.zeros_like(losses)
    model.eval()
    for batch in loader.one_pass():
        has_loss = torch.as_tensor(batch.labels[:, 1:] != -100, device=device)
        source_ids = torch.as_tensor(batch.source_ids[:, 1:], device=device)[has_loss]
        batch_losses = token_losses(model, batch, device)[has_loss].double()
        losses.index_add_(0, source_ids, batch_losses)
        tokens.index_add_(0, source_ids, torch.ones_like(batch_losses))
    model.train()
    dist.all_reduce(losses)
    dist.all_reduce(tokens)
    totals = zip(sources, losses.tolist(), tokens.tolist(), strict=True)
    return {source: loss / count for source, loss, count in totals if count}


def save_checkpoint(folder, stage, model, optimizer, loader):
    """Write `folder` on rank 0. It gets its name only once it is complete and on the disk."""
    if dist.get_rank() != 0:
        return
    partial = folder.with_name("partial")
    partial.mkdir(parents=True, exist_ok=True)
    state = {"stage": stage, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, partial / "training.pt")
    # `tokenmill mix --state` reads this file.
    (partial / "loader.json").write_text(json.dumps(loader.state_dict()))
    for path in partial.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    partial.rename(folder)


def load_checkpoint(output, model, optimizer, loaders):
    """Restore the newest checkpoint in `output`, if any, and return the stage to continue with.

    `loaders` has a loader for each stage. Every rank must be able to read `output`.
    """
    folder = max(output.glob("stage-*-step-*"), default=None)
    if folder is None:
        return 0
    state = torch.load(folder / "training.pt", map_location="cpu")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    loaders[state["stage"]].load_state_dict(json.loads((folder / "loader.json").read_text()))
    return state["stage"]


def log(**fields):
    if dist.get_rank() == 0:
        print(json.dumps(fields), flush=True)


def train(options, device):
    """Train through the stages, from the newest checkpoint on."""
    loaders = [open_loader(folder, "train", options) for folder, _ in options.stages]
    stage_steps = [
        count_steps(folder, steps, len(loader.dataset), options.batch_size)
        for (folder, steps), loader in zip(options.stages, loaders, strict=True)
    ]
    # `mix --after` keeps the validation split, so the first stage's serves the whole run.
    validation_loader = open_loader(loaders[0].dataset.folder, "val", options)
    vocab_size = max(loader.dataset.manifest.vocab_size for loader in loaders)
    model = build_model(vocab_size, options).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    first_stage = load_checkpoint(options.output, model, optimizer, loaders)
    parallel_model = DistributedDataParallel(model)

    for stage in range(first_stage, len(loaders)):
        loader = loaders[stage]
        steps = stage_steps[stage]
        is_annealing = options.anneal and stage == len(loaders) - 1

        # Steps count from 0 in each stage, as `tokenmill inspect --step` counts them.
        for step in range(loader.position // options.batch_size, steps):
            decay = 1 - step / steps if is_annealing else 1
            optimizer.param_groups[0]["lr"] = options.learning_rate * decay
            log(stage=stage, step=step, loss=train_step(parallel_model, optimizer, loader, device))
            steps_done = step + 1
            if steps_done % options.save_every == 0 or steps_done == steps:
                folder = options.output / f"stage-{stage:02}-step-{steps_done:07}"
                save_checkpoint(folder, stage, model, optimizer, loader)
        log(stage=stage, validation=validate(model, validation_loader, device))


def main():
    """Join the process group, train, and leave the group."""
    options = parse_arguments()
    device = start_process_group()
    # The DDP wrapper is local to `train`, so that it is freed before the process group is
    # destroyed. Otherwise its destructor waits for gloo's threads while it holds the GIL, and the
    # process can hang at exit.
    train(options, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
