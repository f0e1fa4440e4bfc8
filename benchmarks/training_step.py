"""Compare a LoRA step with the model's own loss and tokenmill's, and estimate a 7B model's memory.

    python benchmarks/training_step.py time|7b

Weights are random. `time` runs each loss in a process of its own. `7b` uses fake tensors, which
have sizes and no contents.
"""

import argparse
import multiprocessing
import resource
import time
import weakref
from typing import Any, NamedTuple

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokenmill.dataset.batch import IGNORED_LABEL
from tokenmill.model import memory
from tokenmill.model.loss import ChunkedLoss
from tokenmill.model.tuning import LoraSettings, make_trainable

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
HEADS = ("num_attention_heads", "num_key_value_heads")
SHAPES = {
    "Qwen2.5-0.5B": (151_936, 896, 4864, 24, 14, 2),
    "Qwen2.5-7B": (152_064, 3584, 18_944, 28, 28, 4),
    "deepseek-coder-6.7b": (32_256, 4096, 11_008, 32, 32, 32),
}
ANSWER_SHARE = 0.2  # about as in LLM4Decompile's benchmark
GIB = 2**30


class StepMeasurement(NamedTuple):
    """The cost and the result of one forward and backward pass."""

    cpu_seconds: float
    peak_mib: float
    loss: float
    gradient: Any


def lora_model(name, dtype, chunked):
    """Return a random model of the shape `SHAPES[name]`, with LoRA and, if `chunked`, our loss."""
    torch.manual_seed(0)
    shape = dict(zip(SIZES + HEADS, SHAPES[name], strict=True))
    config = transformers.Qwen2Config(**shape, tie_word_embeddings=name.endswith("0.5B"))
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    lora = LoraSettings(rank=8, alpha=32, dropout=0.05)
    adapted = make_trainable(network, "lora", range(0), lora).train()
    if chunked:
        loss = ChunkedLoss(network)
        if network.device.type == "meta":
            loss._can_chunk = True  # Fake logits have no values for the usual check to compare.
        loss.install()
    return adapted


def measure_step(chunked):
    """Measure a step on 1,024 tokens, on one thread. The memory is the whole process's peak."""
    torch.set_num_threads(1)
    network = lora_model("Qwen2.5-0.5B", torch.float32, chunked)
    ids = torch.randint(150_000, (1, 1024))
    is_answer = torch.arange(1024) >= 1024 * (1 - ANSWER_SHARE)
    labels = ids.where(is_answer, IGNORED_LABEL)
    started = time.process_time()
    loss = network(input_ids=ids, labels=labels, use_cache=False)["loss"]
    loss.backward()
    seconds = time.process_time() - started
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    gradient = torch.cat([parameter.grad.flatten() for parameter in trained])
    return StepMeasurement(
        cpu_seconds=seconds,
        peak_mib=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        loss=loss.item(),
        gradient=gradient.numpy(),
    )


def compare_losses():
    """Measure a step with each loss in a new process, and print the results and their ratios."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        plain, chunked = pool.map(measure_step, [False, True], chunksize=1)
    for name, step in (("own loss", plain), ("tokenmill", chunked)):
        print(
            f"{name}: {step.cpu_seconds:.1f} CPU-s, {step.peak_mib:,.0f} MiB, loss {step.loss:.6f}"
        )
    time_ratio = chunked.cpu_seconds / plain.cpu_seconds
    memory_ratio = chunked.peak_mib / plain.peak_mib
    print(f"ratios: {time_ratio:.2f} of the time, {memory_ratio:.2f} of the memory")
    difference = abs(chunked.gradient - plain.gradient).max() / abs(plain.gradient).max()
    print(f"gradients differ by {difference:.1e} of the largest")


def storages_by_id(values):
    """Return the storages of all the tensors in the nested `values`, each under its `id`."""
    storages = (leaf.untyped_storage() for leaf in tree_leaves(values) if torch.is_tensor(leaf))
    return {id(storage): storage for storage in storages}


class MemoryTracker(TorchDispatchMode):
    """Finds the most bytes that the tensors made within its `with` block hold at once."""

    current_bytes = 0
    peak_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        """Run an operator, and count each storage that it allocates until that is freed."""
        result = function(*args, **(kwargs or {}))
        inputs = storages_by_id((args, kwargs))
        for key, storage in storages_by_id(result).items():
            if key not in inputs:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.current_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.current_bytes)


def make_weights_fake(network):
    """Replace all parameters and buffers with fake tensors, in place.

    All that is computed from them is then fake too. The inputs and the labels stay real.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for module in network.modules():
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in tensors:
            with mode:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype)
            if isinstance(tensor, torch.nn.Parameter):
                fake = torch.nn.Parameter(fake, tensor.requires_grad)
            setattr(module, name, fake)


def estimate_7b_memory():
    """Print the planned and the simulated peak memory of a step of each 7B model, on 80 GiB.

    The step has the defaults: 4 rows of 2,048 tokens in bf16. Every token has a label.
    """
    for name in ("Qwen2.5-7B", "deepseek-coder-6.7b"):
        with torch.device("meta"):
            network = lora_model(name, torch.bfloat16, chunked=True)
        make_weights_fake(network)
        with torch.autocast("cpu", torch.bfloat16):
            planned = memory.step_bytes(network, 4 * 2048, 2048)
            checkpointing = memory.is_tight(planned, 80 * GIB)
            if checkpointing:
                network.gradient_checkpointing_enable({"use_reentrant": False})
            ids = torch.ones(4, 2048, dtype=torch.int64)
            with MemoryTracker() as tracker:
                network(input_ids=ids, labels=ids, use_cache=False)["loss"].backward()
        peak = memory.step_bytes(network, 0) + tracker.peak_bytes
        print(
            f"{name}: {planned / GIB:.0f} GiB planned, checkpointing {checkpointing}, "
            f"peak {peak / GIB:.0f} GiB"
        )


def main():
    """Run the measurement that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["time", "7b"])
    if parser.parse_args().what == "time":
        compare_losses()
    else:
        estimate_7b_memory()


if __name__ == "__main__":
    main()
