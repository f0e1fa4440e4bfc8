"""Turn raw text into training-ready tokens, and fit tokenizers and models to a new domain.

Names are imported when first used, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenmill import asm as asm
    from tokenmill import model as model
    from tokenmill import vocab as vocab
    from tokenmill.errors import TokenmillError as TokenmillError
    from tokenmill.exporters.export import export as export
    from tokenmill.jobs.mix import mix as mix
    from tokenmill.jobs.pretrain import pretrain as pretrain
    from tokenmill.jobs.repack import repack as repack
    from tokenmill.jobs.sft import sft as sft
    from tokenmill.jobs.split import split as split
    from tokenmill.jobs.split import split_text as split_text
    from tokenmill.jobs.verify import verify as verify
    from tokenmill.loader import Loader as Loader
    from tokenmill.report.inspection import inspect as inspect
    from tokenmill.store.dataset import open_dataset as open_dataset
    from tokenmill.tokenizer import Tokenizer as Tokenizer

_HOMES = {
    "Loader": "loader",
    "Tokenizer": "tokenizer",
    "TokenmillError": "errors",
    "export": "exporters.export",
    "inspect": "report.inspection",
    "mix": "jobs.mix",
    "open_dataset": "store.dataset",
    "pretrain": "jobs.pretrain",
    "repack": "jobs.repack",
    "sft": "jobs.sft",
    "split": "jobs.split",
    "split_text": "jobs.split",
    "verify": "jobs.verify",
}
_PACKAGES = ("asm", "model", "vocab")

__all__ = [*_HOMES, *_PACKAGES]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # a type checker would take any misspelt name for one of these

    def __getattr__(name: str) -> object:
        if name in _PACKAGES:
            return import_module(f"tokenmill.{name}")
        if name in _HOMES:
            return getattr(import_module(f"tokenmill.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
