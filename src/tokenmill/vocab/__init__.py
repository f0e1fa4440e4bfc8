"""Train, merge, extend, convert and compare tokenizers."""

from tokenmill.vocab.comparison import compare
from tokenmill.vocab.conversion import convert
from tokenmill.vocab.extension import extend
from tokenmill.vocab.merging import merge
from tokenmill.vocab.training import train

__all__ = ["compare", "convert", "extend", "merge", "train"]
