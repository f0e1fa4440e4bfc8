"""The Python API as data: names, parameters and the fields of results, found from public names."""

import importlib
import inspect
import typing
from operator import attrgetter

import tokenmill

_PACKAGES = ("asm", "model", "vocab")
# Functions that no package exports, but that the manual tells users to import from their module.
_DOCUMENTED_FUNCTIONS = ("vocab.serving.where_it_runs",)
_POSITIONAL_KINDS = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# The attributes in which a msgspec struct, a dataclass and a named tuple list their fields.
_FIELD_LISTS = ("__struct_fields__", "__dataclass_fields__", "_fields")


def public_names():
    """Return every public name, as it is written after `tokenmill.`, such as `vocab.train`."""
    names = [*tokenmill.__all__, *_DOCUMENTED_FUNCTIONS]
    for package in _PACKAGES:
        names += [f"{package}.{name}" for name in getattr(tokenmill, package).__all__]
    return sorted(names)


def instances(dataset):
    """Return an object of each public class, since only an object shows all its attributes."""
    rows = tokenmill.open_dataset(dataset)
    return {
        "Tokenizer": tokenmill.Tokenizer.load(dataset / "tokenizer"),
        "Dataset": rows,
        "Loader": tokenmill.Loader(rows, batch_size=2, seed=0),
        "TorchDataset": tokenmill.model.TorchDataset(dataset),
        "Collator": tokenmill.model.Collator(),
    }


def find(name, objects):
    """Return what `vocab.train` or `Loader.batch_at` names. `objects` is from `instances`."""
    if name in _DOCUMENTED_FUNCTIONS:
        module, _, function = name.rpartition(".")
        return getattr(importlib.import_module(f"tokenmill.{module}"), function)
    owner, _, member = name.partition(".")
    if member and owner in objects:
        return getattr(objects[owner], member)
    return attrgetter(name)(tokenmill)


def parameters(function):
    """Return the `kind` of each parameter, and its `default` if it has one."""
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        found[name] = {"kind": parameter.kind.name}
        if parameter.default is not parameter.empty:
            found[name]["default"] = parameter.default
    return found


def positional(parameters):
    """Return, in order, the names of those `parameters` that can be given by position."""
    return [name for name, about in parameters.items() if about["kind"] in _POSITIONAL_KINDS]


def result_fields(function):
    """Return the path of every field of the result, at any depth, such as `.records.kept`.

    A named tuple can be unpacked, so its fields also have entries such as `[0] is ids`.
    """
    result_type = typing.get_type_hints(function).get("return")
    return sorted(set(_field_paths(result_type, "")))


def _field_paths(annotation, path):
    """Yield the paths of the fields of a type, and of the types in it, each after `path`."""
    for argument in typing.get_args(annotation):
        yield from _field_paths(argument, path)
    if not isinstance(annotation, type):
        return
    for position, name in enumerate(getattr(annotation, "_fields", ())):
        yield f"{path}[{position}] is {name}"
    for field_list in _FIELD_LISTS:
        for name in getattr(annotation, field_list, ()):
            yield f"{path}.{name}"
            yield from _field_paths(typing.get_type_hints(annotation)[name], f"{path}.{name}")
