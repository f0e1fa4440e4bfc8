"""Decide how much memory gigatoken's cache of words may take in one worker.

gigatoken never forgets a word, and its cache can only be emptied by loading the engine again. That
takes up to a quarter of a second, and the common words must then be merged again too. So the cache
gets as much memory as a worker can spare.
"""

from tokenmill.core.cpus import usable_cpus
from tokenmill.core.memory import available_bytes

# A worker's resident memory should stay below this.
_MOST_WORKER_BYTES = 500 * 10**6
# Kept free for the batch that is being encoded, and for the words that a new engine starts with.
_RESERVED_BYTES = 48 * 10**6
# A full hash table is copied into one of twice its size, so for a moment it takes three times it.
_PEAK_FACTOR = 3
# For a process that is large for other reasons, such as a driver that has imported PyTorch, and for
# a system on which the available memory is unknown.
_DEFAULT_ALLOWANCE = 56 * 2**20
# With less, the engine would spend most of its time on loading.
_SMALLEST_ALLOWANCE = 16 * 2**20


def word_cache_allowance(resident_bytes: int) -> int:
    """Return by how many bytes a process may grow before its engine should be loaded again.

    `resident_bytes` is the size of the process while the engine's cache is still nearly empty. The
    allowance is about a third of the room below 500 MB, since a growing cache briefly triples, and
    at least 56 MiB. It shrinks to as little as 16 MiB if the machine or a cgroup has too little
    memory left to give that much to a worker on every CPU.
    """
    available = available_bytes()
    if available is None:
        return _DEFAULT_ALLOWANCE
    room_in_worker = _MOST_WORKER_BYTES - _RESERVED_BYTES - resident_bytes
    wanted = max(room_in_worker // _PEAK_FACTOR, _DEFAULT_ALLOWANCE)
    share_of_available = available // usable_cpus()
    affordable = max(share_of_available // _PEAK_FACTOR, _SMALLEST_ALLOWANCE)
    return min(wanted, affordable)
