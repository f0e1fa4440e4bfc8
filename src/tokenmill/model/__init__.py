"""Fit a causal language model to a tokenizer, train it, merge it and measure it.

Importing this package needs no torch; calling its functions needs the `train` extra.
"""

from tokenmill.model.batches import Collator, TorchDataset
from tokenmill.model.distillation import distill
from tokenmill.model.evaluation import evaluate
from tokenmill.model.merging import merge
from tokenmill.model.resizing import resize
from tokenmill.model.training import train

eval = evaluate

__all__ = ["Collator", "TorchDataset", "distill", "eval", "evaluate", "merge", "resize", "train"]
