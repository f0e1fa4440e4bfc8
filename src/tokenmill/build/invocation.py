"""Record in a dataset's manifest the command that builds it, for `inspect` to show.

A job's identity does not suffice for that: it has the text of a template and not the file's name,
and the files of a folder and not the folder. So `records_invocation` remembers the arguments of a
public function while it runs, and `DatasetOutput` spells them as a command when it publishes. A new
option needs nothing more, and a new command needs only the decorator.
"""

import glob
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

from tokenmill.core.command_line import (
    ParameterSpelling,
    UntypableArgument,
    parameter_spellings,
    words_for_call,
)
from tokenmill.core.hashing import FileInfo
from tokenmill.core.progress import escape_surrogates
from tokenmill.dataset.manifest import MANIFEST_FILE, Invocation, Manifest
from tokenmill.sources.input_file import is_url, local_path
from tokenmill.sources.remote.retry import without_secrets
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.files import names

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# These decide where and how fast a dataset is built, and never what it holds.
_UNRECORDED_PARAMETERS = ("output", "overwrite", "workers", "executor")
# Glob patterns for the files that matter if an option names a tokenizer's or a dataset's folder.
_FILES_IN_FOLDER = (
    names.JSON_FILE,
    names.SENTENCEPIECE_FILE,
    names.VOCAB_FILE,
    names.MERGES_FILE,
    names.TEKKEN_FILE,
    names.RANKS_FILE,
    *names.COMPANION_FILES,
    MANIFEST_FILE,
)


class _Call(NamedTuple):
    """A running public function, and the arguments that it was given, by name."""

    function: Callable[..., Any]
    arguments: dict[str, Any]


_current_call: ContextVar[_Call | None] = ContextVar("current_call", default=None)


def records_invocation(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a command that writes a dataset, so that the manifest records how it was called.

    While the command runs, `current_invocation` describes its call. Publishing a dataset stores
    that description in the manifest.
    """

    @wraps(function)
    def recording(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        """Call the command, with its arguments available to `current_invocation` meanwhile."""
        arguments = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
        token = _current_call.set(_Call(function, arguments))
        try:
            return function(*args, **kwargs)
        finally:
            _current_call.reset(token)

    return recording


def current_invocation(manifest: Manifest) -> Invocation | None:
    """Return the record of the running command, which has built `manifest`, or None if none runs.

    If no command line can repeat the call, the record has only the reason. So it never holds a
    secret of a URL, nor documents that were passed from Python.
    """
    call = _current_call.get()
    if call is None:
        return None
    try:
        arguments = {
            name: _tokenizer_name(value) if isinstance(value, Tokenizer) else value
            for name, value in call.arguments.items()
            if name not in _UNRECORDED_PARAMETERS
        }
        require_repeatable_inputs(manifest)
        return _describe_call(call.function, arguments, manifest)
    except UntypableArgument as reason:
        return Invocation(unrepeatable=escape_surrogates(str(reason)))


def require_repeatable_inputs(manifest: Manifest) -> None:
    """Raise `UntypableArgument` if an input or a test set came from a pipe or a Python object.

    No command line could read it again. Standard input, a FIFO and `/dev/fd/N` all count as pipes.
    """
    job = manifest.job
    copied = [each.name for each in job.inputs if each.location.startswith("<")]
    if job.options.get("exclude"):
        copied += [each.name for each in manifest.test_sets]
    for name in copied:
        is_descriptor = name.startswith(("/dev/fd/", "/proc/self/fd/"))
        if name.startswith("<") or is_descriptor or Path(name).is_fifo():
            raise UntypableArgument(f"{name} came from a pipe or a Python object")


def _tokenizer_name(tokenizer: Tokenizer) -> str:
    """Return the path or hub name that `tokenizer` was loaded from, or raise if there is none."""
    if tokenizer.origin is None:
        raise UntypableArgument("its tokenizer was made in Python, and not loaded from files")
    return tokenizer.name


def _describe_call(
    function: Callable[..., Any], arguments: dict[str, Any], manifest: Manifest
) -> Invocation:
    """Return the command line that repeats a call of the public `function`, for the manifest.

    `arguments` are the call's, by parameter name, and `manifest` is that of the dataset it built.
    The result also has the checksums of the files that options name, and the working directory if a
    path is relative. Raises `UntypableArgument` if a value cannot be typed on a command line, or is
    a URL with a password or a signature.
    """
    invocation = Invocation(words=words_for_call(function, arguments))
    for word in invocation.words:
        if is_url(word) and without_secrets(word) != word:
            raise UntypableArgument("a URL had a password or a signature, which is never stored")

    input_names = {each.name for each in manifest.job.inputs}
    paths = []
    for spelling in parameter_spellings(function).values():
        if spelling.is_argument:
            texts = spelling.texts(arguments.get(spelling.name))
            paths += texts
            if Iterable in spelling.type_arguments:  # as only the input files of a build are
                invocation.listed += [text for text in texts if not _names_file(text, input_names)]
        elif Path in spelling.types:
            for path in _local_paths(spelling, arguments.get(spelling.name)):
                paths.append(path)
                invocation.files |= _describe_files(path)
    if not all(is_url(path) or path.startswith(("/", "~")) for path in paths):
        with suppress(FileNotFoundError):
            invocation.directory = escape_surrogates(os.getcwd())
    return invocation


def _names_file(typed: str, file_names: set[str]) -> bool:
    """Return True if the input argument `typed` is one of `file_names`, not a folder or a glob.

    It may have a format prefix such as `csv:`, or lack the `.bin` of a Megatron pair.
    """
    path = os.path.normpath(local_path(typed))
    without_prefix = os.path.normpath(typed.partition(":")[2])
    if not file_names.isdisjoint((typed, path, without_prefix)):
        return True
    return f"{path}.bin" in file_names and not os.path.isdir(path)


def _local_paths(spelling: ParameterSpelling, value: Any) -> Iterator[str]:
    """Yield those of an option's values that are local paths or globs, and not hub names."""
    for text in spelling.texts(value):
        if not is_url(text) and (os.path.exists(os.path.expanduser(text)) or glob.has_magic(text)):
            yield text


def _describe_files(typed: str) -> dict[str, FileInfo]:
    """Return the size and checksum of the file at the path `typed`, keyed by that path.

    A leading `~` is expanded, also in the key. For a folder, there is an entry for each tokenizer
    file or dataset manifest directly in it, keyed by that file's path. If nothing is there, the
    result is empty.
    """
    path = Path(typed).expanduser()
    files = [path]
    if path.is_dir():
        files = sorted(file for pattern in _FILES_IN_FOLDER for file in path.glob(pattern))
    return {escape_surrogates(str(file)): FileInfo.of(file) for file in files if file.is_file()}
