"""Names that are imported when first used, so that the command line starts quickly."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def resolve(target: str) -> Any:
    """What `"package.module:name"` under tokenmill stands for; without a colon, the module."""
    module, _, name = target.partition(":")
    imported = import_module(f"tokenmill.{module}")
    return getattr(imported, name) if name else imported


def lazy_names(package: str, targets: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `package`, which gives each name of `targets` through `resolve`."""

    def find(name: str) -> Any:
        if name not in targets:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return resolve(targets[name])

    return find
