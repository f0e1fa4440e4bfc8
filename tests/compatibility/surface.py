"""The Python API as data: names, parameters and the fields of results, found from public names."""

import inspect
import typing
from operator import attrgetter

import tokenmill

PACKAGES = ("asm", "model", "vocab")
_BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def public_names():
    inner = [f"{name}.{each}" for name in PACKAGES for each in getattr(tokenmill, name).__all__]
    return sorted([*tokenmill.__all__, *inner])


def instances(dataset):
    """One object of each public class, since only an object shows all its attributes."""
    rows = tokenmill.open_dataset(dataset)
    return {
        "Tokenizer": tokenmill.Tokenizer.load(dataset / "tokenizer"),
        "Dataset": rows,
        "Loader": tokenmill.Loader(rows, batch_size=2, seed=0),
        "TorchDataset": tokenmill.model.TorchDataset(dataset),
        "Collator": tokenmill.model.Collator(),
    }


def find(name, objects):
    """What a name such as `vocab.train` or `Loader.batch_at` stands for."""
    owner, _, member = name.partition(".")
    if member and owner in objects:
        return getattr(objects[owner], member)
    return attrgetter(name)(tokenmill)


def parameters(function):
    return {
        name: {"kind": parameter.kind.name}
        | ({} if parameter.default is parameter.empty else {"default": parameter.default})
        for name, parameter in inspect.signature(function).parameters.items()
    }


def positional(parameters):
    return [name for name, about in parameters.items() if about["kind"] in _BY_POSITION]


def result_fields(function):
    """The path of every field in the result, at any depth. A tuple's fields also have a place."""
    return sorted(set(_fields(typing.get_type_hints(function).get("return"), "")))


def _fields(kind, path):
    for argument in typing.get_args(kind):
        yield from _fields(argument, path)
    if not isinstance(kind, type):
        return
    for place, name in enumerate(getattr(kind, "_fields", ())):
        yield f"{path}[{place}] is {name}"
    holders = ("__struct_fields__", "__dataclass_fields__", "_fields")
    for name in (name for holder in holders for name in getattr(kind, holder, ())):
        yield f"{path}.{name}"
        yield from _fields(typing.get_type_hints(kind)[name], f"{path}.{name}")
