"""Match the sources of a later stage with those of the stage before it.

A later stage starts with all the shards of the one before, under the same numbers, and adds those
of any new source. A source is recognised by the checksums of its shards, so it may have been moved,
renamed or repacked in between.
"""

from os.path import basename

import numpy as np

from tokenmill.core.errors import TokenmillError
from tokenmill.core.hashing import value_checksum
from tokenmill.core.progress import warn
from tokenmill.dataset.manifest import SourceName
from tokenmill.dataset.tables import Table, shard_file
from tokenmill.sources.input_file import is_checksum_of_ranges
from tokenmill.tools.derived import TakenOrigin, origins_of
from tokenmill.tools.mixing.sources import MixSource


def next_stage_origins(earlier: MixSource, sources: list[MixSource]) -> list[TakenOrigin]:
    """Return the origins of the stage that follows the dataset `earlier` and mixes `sources`.

    An origin is one build's group of shards. Those of `earlier` come first, in order, so that its
    shards keep their numbers, and then come the new ones. A source's origin takes the place of an
    earlier one with the same shards. Raises `TokenmillError` if a source has been rebuilt.
    """
    own_name = SourceName(earlier.train.sources[0], earlier.source_name.location)
    origins = [each._replace(source=each.source or own_name) for each in origins_of(earlier.train)]
    for source in sources:
        _require_not_rebuilt(source, earlier, origins)

    free_places = {place: _shards_key(taken) for place, taken in enumerate(origins)}
    unplaced = [taken for source in sources for taken in source.origins()]
    # Several sources may have the same shards, so those that kept their name choose first.
    for must_keep_name in (True, False):
        still_unplaced = []
        for taken in unplaced:
            key = _shards_key(taken)
            places = [place for place, free_key in free_places.items() if free_key == key]
            if must_keep_name:
                places = [each for each in places if _is_same(taken.source, origins[each].source)]
            if places:
                origins[places[0]] = taken
                del free_places[places[0]]
            else:
                still_unplaced.append(taken)
        unplaced = still_unplaced

    _warn_of_shared_input(earlier, unplaced, [origins[place] for place in free_places])
    return [*origins, *unplaced]


def first_equal_shards(origins: list[TakenOrigin]) -> Table:
    """Return, for each shard of `origins` in turn, the number of the first shard that equals it.

    Shards are numbered from 0 across all of `origins`, and one with no earlier copy gets its own
    number. Shards count as equal only if their two origins agree in every shard, as when one's
    source is a repacked copy of the other's.
    """
    first_shard_by_key: dict[str, int] = {}
    numbers: list[int] = []
    for taken in origins:
        first_shard = first_shard_by_key.setdefault(_shards_key(taken), len(numbers))
        numbers += range(first_shard, first_shard + len(taken.shards))
    return np.array(numbers, np.uint32)


def _require_not_rebuilt(
    source: MixSource, earlier: MixSource, earlier_origins: list[TakenOrigin]
) -> None:
    """Raise `TokenmillError` if `source` was mixed into the `earlier` stage and rebuilt since.

    That is so if it has the name or location of one of that stage's sources, but shards or split
    options that none of `earlier_origins` has. A source that is new passes.
    """
    earlier_names = [each.name for each in earlier.train.manifest.sources]
    was_a_source = source.name in earlier_names or any(
        _is_same(source.source_name, each.source) for each in earlier_origins
    )
    earlier_builds = {_build_key(taken) for taken in earlier_origins}
    if not was_a_source or earlier_builds.issuperset(map(_build_key, source.origins())):
        return
    _require_not_compacted(earlier)
    raise TokenmillError(
        f"{source.name} has been rebuilt since {earlier.name} was made from it, so what was "
        "trained on can no longer be found in it. Give the source as it was. To add it as a "
        "new source instead, which may repeat what was trained on, move it to another name."
    )


def _require_not_compacted(earlier: MixSource) -> None:
    """Raise `TokenmillError` if `repack --compact` wrote the `earlier` stage.

    Call it only once a source has failed to match that stage, since compaction would explain that.
    """
    if earlier.train.manifest.loader_fingerprints:
        raise TokenmillError(
            f"{earlier.name} was compacted, so its documents can no longer be found in the "
            "sources. Give --after the dataset that it was compacted from. If both have the same "
            "rows, a loader's state fits either."
        )


def _warn_of_shared_input(
    earlier: MixSource, new: list[TakenOrigin], dropped: list[TakenOrigin]
) -> None:
    """Warn of each `new` origin that may be a `dropped` one, rebuilt under another name.

    An origin is one build's group of shards. `new` are those that the `earlier` stage does not
    have, and `dropped` are those of that stage that no source matches. The warning is given if one
    of each was built from the same input file. In that case, if `earlier` was compacted, this
    raises `TokenmillError` instead.
    """
    dropped_by_version = {}
    # Earlier releases hashed a large file in one piece, so only its name and size can be compared.
    dropped_by_name_and_size = {}
    for taken in dropped:
        for file in taken.origin.job.inputs:
            if file.version:
                dropped_by_version[file.version] = taken.source
            if not is_checksum_of_ranges(file.version):
                dropped_by_name_and_size[basename(file.name), file.size] = taken.source

    for taken in new:
        for file in taken.origin.job.inputs:
            dropped_source = dropped_by_version.get(file.version)
            if not dropped_source and is_checksum_of_ranges(file.version):
                dropped_source = dropped_by_name_and_size.get((basename(file.name), file.size))
            if dropped_source and taken.source:
                _require_not_compacted(earlier)
                warn(
                    f"{taken.source.name} counts as a new source, but was built from {file.name} "
                    f"like {dropped_source.name}. It may repeat what was trained on."
                )
                break


def _is_same(one: SourceName | None, other: SourceName | None) -> bool:
    """Return True if two sources have the same name or the same location."""
    if one is None or other is None:
        return False
    return one.name == other.name or one.location == other.location


def _shards_key(taken: TakenOrigin) -> str:
    """Return a hash of the ids, masks and tables of documents of an origin's shards."""
    files = taken.dataset.manifest.files
    suffixes = ("ids", "mask", "docs")
    names = (shard_file(shard, suffix) for shard in taken.shards for suffix in suffixes)
    return value_checksum([files[name].checksum for name in names if name in files])


def _build_key(taken: TakenOrigin) -> tuple[object, ...]:
    """Return what decides an origin's shards, and which of their documents are in which split."""
    options = taken.origin.job.options
    return _shards_key(taken), options.get("val"), options.get("val_seed"), options.get("dedup")
