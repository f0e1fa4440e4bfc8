"""Decide what the input argument of a Python call means: paths, or the data itself.

The libraries of data objects are never imported here. Whoever has such an object has imported its
library already, so `sys.modules` has its class.
"""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from tokenmill.core.errors import TokenmillError
from tokenmill.sources.formats import FORMATS
from tokenmill.sources.guesses import STRINGS_AS_DOCUMENTS, STRINGS_AS_PATHS, Guess
from tokenmill.sources.input_file import CODE_PREFIX, is_url

# How many of an iterable's first items are examined to tell paths from documents.
_ITEMS_SAMPLED = 100
# What file systems allow for one name in a path.
_LONGEST_FILE_NAME = 255
_SENTENCE = re.compile(
    r"""
      \s.*\w ["')”]? [.!?] ["')”]? \Z   # several words and a final stop, perhaps with a quote
    | [。！？]                           # or a Chinese or Japanese stop anywhere
    """,
    re.VERBOSE,
)
_FORMAT_SUFFIXES = "|".join(re.escape(suffix) for each in FORMATS for suffix in each.suffixes)
# The suffix of a format, and perhaps one more such as `.gz`, at the end of a text.
_DATA_FILE_ENDING = re.compile(rf"(?i)({_FORMAT_SUFFIXES})(\.\w+)?\Z")


@dataclass(frozen=True)
class RecordIterable:
    """An iterable that was found to hold texts or records, and not paths.

    Attributes:
        type_name: The name of the type that the user passed, for messages.
        items: All of its items, including those that were sampled.
    """

    type_name: str
    items: Iterable[Any]


def resolve_sources(inputs: Any, guesses: set[Guess]) -> list[Any]:
    """Return the sources in the user's argument: paths or URLs as strings, and data objects.

    A data object is a data set, table, DataFrame, open file or `RecordIterable`, which
    `objects.copy_object` takes. An iterable of texts or records gives one `RecordIterable`. Read it
    through that, since an iterator's first items are consumed here to classify it. An empty list
    gives no source. A list of strings normally holds paths, and any other iterable of strings
    documents. Where their content says otherwise, that is added to `guesses`.

    Raises:
        TokenmillError: The argument's type is not an input, or it is a set of documents.
    """
    if isinstance(inputs, str | os.PathLike):
        return [os.fspath(inputs)]
    if _is_data_object(inputs):
        return [inputs]
    type_name = type(inputs).__name__
    is_indexable = hasattr(inputs, "__getitem__") and hasattr(inputs, "__len__")
    is_iterable = isinstance(inputs, Iterable) or is_indexable
    if not is_iterable or isinstance(inputs, Mapping | bytes):
        raise TokenmillError(
            f"An input cannot be of type {type_name}. Give paths, a Dataset, a table, a DataFrame, "
            "or an iterable of texts or of records."
        )

    is_list = isinstance(inputs, list | tuple)
    sample: Sequence[Any]
    items: Iterable[Any]
    if is_list:
        sample = inputs
        items = inputs
    else:
        iterator = iter(inputs)
        sample = list(islice(iterator, _ITEMS_SAMPLED))
        items = chain(sample, iterator)

    if any(isinstance(item, os.PathLike | Iterator) or _is_data_object(item) for item in sample):
        return [source for item in items for source in resolve_sources(item, guesses)]
    if _are_paths(sample, default=is_list):
        if not is_list:
            guesses.add(Guess(STRINGS_AS_PATHS, f"<{type_name}>"))
        return list(map(str, items))
    if isinstance(inputs, Set):
        raise TokenmillError("A set has no order, so no run could be repeated. Sort it first.")
    if is_list and not sample:
        return []
    if is_list and all(isinstance(item, str) for item in sample):
        guesses.add(Guess(STRINGS_AS_DOCUMENTS, f"<{type_name}>"))
    return [RecordIterable(type_name, items)]


def is_instance_of(value: object, module: str, *class_names: str) -> bool:
    """Return True if `value` is of one of the named classes of `module`, without importing it."""
    loaded = sys.modules.get(module)
    classes = tuple(getattr(loaded, name, ()) for name in class_names)
    return isinstance(value, classes)


def _is_data_object(value: object) -> bool:
    """Return True for a Hugging Face data set, a DataFrame, an open file or an Arrow table."""
    data_set_classes = ("Dataset", "IterableDataset", "DatasetDict", "IterableDatasetDict")
    return (
        is_instance_of(value, "datasets", *data_set_classes)
        or is_instance_of(value, "pandas", "DataFrame")
        or isinstance(value, io.IOBase)
        or _is_arrow_table(value)
    )


def _is_arrow_table(value: object) -> bool:
    """Return True for a pyarrow data set, or any table that can be read as an Arrow stream."""
    # A single column has the stream interface too, but no schema.
    if hasattr(type(value), "__arrow_c_stream__") and hasattr(value, "schema"):
        return True
    return is_instance_of(value, "pyarrow.dataset", "Dataset")


def _are_paths(items: Sequence[Any], *, default: bool) -> bool:
    """Return True if `items` are strings that name files, and False if they are the data.

    `default` is the answer for strings where the evidence is mixed or absent: some look like paths
    and some like prose, or none looks like either.
    """
    if not items or not all(isinstance(item, str) for item in items):
        return False
    has_prose = any(map(_is_prose, items))
    has_path = any(map(_looks_like_a_path, items))
    if has_prose == has_path:
        return default
    return has_path


def _is_prose(text: str) -> bool:
    """Return True if nobody would mean `text` as a path: it is a sentence, or several lines.

    So is a text that is too long to be a file's name, unless it is a URL.
    """
    text = text.strip()  # a line from a list of files ends in a newline
    if "\n" in text:
        return True
    if is_url(text) and " " not in text:
        return False
    if len(text) > _LONGEST_FILE_NAME and max(map(len, text.split("/"))) > _LONGEST_FILE_NAME:
        return True
    return bool(_SENTENCE.search(text))


def _looks_like_a_path(text: str) -> bool:
    """Return True if `text` exists as a path, or is not prose and has the shape of one.

    That shape is a data file's suffix, such as `.jsonl` or `.csv.gz`, or a single word with a
    slash. `code:DIR` counts if the folder exists.
    """
    if not _is_prose(text):
        is_one_word = len(text.split()) == 1
        if _DATA_FILE_ENDING.search(text.strip()) or (is_one_word and "/" in text):
            return True
    return os.path.lexists(text) or os.path.isdir(text.removeprefix(CODE_PREFIX))
