"""Assembly: build a corpus from C, decompile it with a model, and score the answers."""

from tokenmill.asm.building import build
from tokenmill.asm.decompiling import decompile
from tokenmill.asm.instruction_lines import lines
from tokenmill.asm.scoring import score

__all__ = ["build", "decompile", "lines", "score"]
