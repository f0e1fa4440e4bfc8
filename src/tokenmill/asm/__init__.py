"""Assembly: build a corpus from C, decompile it with a model, and score the answers."""

from typing import TYPE_CHECKING

from tokenmill.core.lazy import lazy_names

_HOMES = {
    "build": "asm.corpus.build:build",
    "decompile": "asm.decompilation.run:decompile",
    "held_out": "asm.decompilation.held_out:held_out",
    "lines": "asm.corpus.lines:lines",
    "score": "asm.decompilation.score:score",
}
__all__ = [*_HOMES]

if TYPE_CHECKING:
    from tokenmill.asm.corpus.build import build as build
    from tokenmill.asm.corpus.lines import lines as lines
    from tokenmill.asm.decompilation.held_out import held_out as held_out
    from tokenmill.asm.decompilation.run import decompile as decompile
    from tokenmill.asm.decompilation.score import score as score
else:
    __getattr__, __dir__ = lazy_names(__name__, _HOMES), __all__.copy
