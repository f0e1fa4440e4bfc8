"""Hash a job's input files in parallel, to give each the version that identifies its content."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

import msgspec

from tokenmill.core.hashing import hashing_threads
from tokenmill.runner.forked_call import call_in_fork
from tokenmill.sources.input_file import InputFile

# In bytes of input. Hashing more than this would take longer than the preview itself.
_LARGEST_HASHED_PREVIEW = 2**30
# In bytes of input. Less than this is hashed in the time that a fork costs.
_SMALLEST_HASHED_IN_FORK = 2**26
# Each thread gets about this many batches, since a task for each of many small files is slow.
_BATCHES_PER_THREAD = 16

# Work that the driver can do during the hashing. It takes the files, which have no versions yet.
WhileHashing = Callable[[list[InputFile]], None]


def with_versions(
    files: list[InputFile], *, preview: bool = False, meanwhile: WhileHashing | None = None
) -> list[InputFile]:
    """Return the files with their `version` set, by hashing the local ones in parallel.

    For a `preview` (`--limit`) of more than 1 GiB of input, modification times are used instead.

    If there is much to hash and forking is safe, a child process does it, and this one calls
    `meanwhile(files)`. Otherwise `meanwhile` is not called, so it must be only an optimisation.
    """
    by_time = preview and sum(file.size for file in files) > _LARGEST_HASHED_PREVIEW
    compute_versions = partial(_versions_of, files, by_time=by_time)
    bytes_to_hash = sum(file.size for file in files if file.stamp and not file.version)
    if meanwhile and not by_time and bytes_to_hash >= _SMALLEST_HASHED_IN_FORK:
        versions = call_in_fork(compute_versions, meanwhile=partial(meanwhile, files))
    else:
        versions = compute_versions()
    return [
        msgspec.structs.replace(file, version=version)
        for file, version in zip(files, versions, strict=True)
    ]


def _versions_of(files: list[InputFile], *, by_time: bool) -> list[str]:
    """Return the version of each of `files`: its checksum, or with `by_time` its time."""

    def version_of(file: InputFile) -> str:
        return file.versioned(by_time=by_time).version

    # A very large file needs all the threads for itself. The others get a thread each.
    others = [file for file in files if not file.is_hashed_in_ranges]
    threads = hashing_threads()
    batch_size = max(len(others) // (threads * _BATCHES_PER_THREAD), 1)

    def versions_of_batch(start: int) -> list[str]:
        return [version_of(file) for file in others[start : start + batch_size]]

    with ThreadPoolExecutor(threads) as pool:
        batches = list(pool.map(versions_of_batch, range(0, len(others), batch_size)))
    other_versions = chain.from_iterable(batches)
    return [
        version_of(file) if file.is_hashed_in_ranges else next(other_versions) for file in files
    ]
