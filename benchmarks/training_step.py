"""A LoRA step on pairs with the model's own loss and with tokenmill's, and what 7B would take.

    python benchmarks/training_step.py time|7b

Weights are random. `time` runs each loss in a process of its own. `7b` uses fake tensors, which
have sizes and no contents.
"""

import argparse
import multiprocessing
import resource
import time
import weakref

import torch
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokenmill.model import memory
from tokenmill.model.loss import Loss
from tokenmill.model.tuning import make_trainable

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
HEADS = ("num_attention_heads", "num_key_value_heads")
SHAPES = {
    "Qwen2.5-0.5B": (151_936, 896, 4864, 24, 14, 2),
    "Qwen2.5-7B": (152_064, 3584, 18_944, 28, 28, 4),
    "deepseek-coder-6.7b": (32_256, 4096, 11_008, 32, 32, 32),
}
ANSWER_SHARE = 0.2  # about as in LLM4Decompile's benchmark


def lora(name, dtype, ours):
    torch.manual_seed(0)
    shape = dict(zip(SIZES + HEADS, SHAPES[name], strict=True))
    config = transformers.Qwen2Config(**shape, tie_word_embeddings=name.endswith("0.5B"))
    network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    adapted = make_trainable(network, "lora", range(0), (8, 32, 0.05)).train()
    if ours:
        loss = Loss(network)
        loss._in_chunks = network.device.type == "meta" or None  # Fake logits cannot be compared.
        loss.install()
    return adapted


def one_step(ours):
    torch.set_num_threads(1)
    network, ids = lora("Qwen2.5-0.5B", torch.float32, ours), torch.randint(150_000, (1, 1024))
    labels = ids.where(torch.arange(1024) >= 1024 * (1 - ANSWER_SHARE), -100)
    started = time.process_time()
    loss = network(input_ids=ids, labels=labels, use_cache=False)["loss"]
    loss.backward()
    seconds = time.process_time() - started
    gradient = torch.cat(
        [each.grad.flatten() for each in network.parameters() if each.requires_grad]
    )
    return (
        seconds,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        loss.item(),
        gradient.numpy(),
    )


def timed():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        theirs, ours = pool.map(one_step, [False, True], chunksize=1)
    for name, (seconds, megabytes, loss, _) in (("own loss", theirs), ("tokenmill", ours)):
        print(f"{name}: {seconds:.1f} CPU-s, {megabytes:,.0f} MiB, loss {loss:.6f}")
    print(f"ratios: {ours[0] / theirs[0]:.2f} of the time, {ours[1] / theirs[1]:.2f} of the memory")
    print(
        f"gradients differ by {abs(ours[3] - theirs[3]).max() / abs(theirs[3]).max():.1e} of the "
        "largest"
    )


class Peak(TorchDispatchMode):
    """The most bytes that are held at once by the tensors made within it."""

    now = most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given, made = (
            {
                id(s): s
                for s in (t.untyped_storage() for t in tree_leaves(each) if torch.is_tensor(t))
            }
            for each in ((args, kwargs), result)
        )
        for key in made.keys() - given.keys():
            self.change(made[key].nbytes())
            weakref.finalize(made[key], self.change, -made[key].nbytes())
        return result

    def change(self, size):
        self.now += size
        self.most = max(self.most, self.now)


def make_fake(network):
    """Only the weights, and so all that is made from them. Labels stay real."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for module in network.modules():
        for name, each in [
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
        ]:
            with mode:
                fake = torch.empty(each.shape, dtype=each.dtype)
            is_weight = isinstance(each, torch.nn.Parameter)
            setattr(
                module, name, torch.nn.Parameter(fake, each.requires_grad) if is_weight else fake
            )


def seven_billion():
    """At the defaults, 4 rows of 2,048 in bf16, with a label on every token."""
    for name in list(SHAPES)[1:]:
        with torch.device("meta"):
            network = lora(name, torch.bfloat16, ours=True)
        make_fake(network)
        with torch.autocast("cpu", torch.bfloat16):
            planned = memory.step_bytes(network, 4 * 2048)
            if recomputes := memory.is_tight(planned, 80 * 2**30):
                network.gradient_checkpointing_enable({"use_reentrant": False})
            ids = torch.ones(4, 2048, dtype=torch.int64)
            with Peak() as peak:
                network(input_ids=ids, labels=ids, use_cache=False)["loss"].backward()
        most = memory.step_bytes(network, 0) + peak.most
        print(f"{name}: {planned / 2**30:.0f} GiB planned, checkpointing {recomputes}, ", end="")
        print(f"peak {most / 2**30:.0f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["time", "7b"])
    {"time": timed, "7b": seven_billion}[parser.parse_args().what]()
