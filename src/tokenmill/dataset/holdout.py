"""Decide train or validation, by a hash that related documents share."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.core.errors import RecordError
from tokenmill.core.permutation import derive_key, scramble
from tokenmill.sources.records import Record, content_hash

# The fields that `tokenmill split` gives each piece.
PIECE_FIELDS = ("split_document", "split_piece", "split_start")


def held_out(groups: NDArray[np.uint64], share: float, val_seed: int) -> NDArray[np.bool_]:
    """A larger share keeps all that a smaller one held out."""
    fractions = scramble(groups, derive_key("validation", val_seed)) >> np.uint64(11)
    return fractions < np.uint64(share * 2**53)


def group_hash(record: Record, content: bytes, group_by: str | None) -> bytes:
    """The hash of the chosen field; else of the document that `split` cut; else `content`."""
    if group_by is not None:
        return _value_hash(record, group_by)
    fields = record.fields
    if len(fields) > len(PIECE_FIELDS):
        name = PIECE_FIELDS[0]
        for key in sorted((key for key in fields if key.endswith(name)), key=len):
            if whole := _document_of_piece(fields, key.removesuffix(name)):
                return whole
    return content


def _value_hash(record: Record, name: str) -> bytes:
    value = record.fields.get(record.find(name) or name)
    if value is None:
        raise RecordError("no group field", f"no value for {name!r}; {record.describe_fields()}")
    # 7 in JSON and "7" in CSV are one group.
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return content_hash(text)


def _document_of_piece(fields: dict[str, Any], prefix: str) -> bytes | None:
    if prefix.strip("_") or not all(prefix + name in fields for name in PIECE_FIELDS):
        return None
    try:
        whole = bytes.fromhex(fields[prefix + PIECE_FIELDS[0]])
    except (TypeError, ValueError):
        return None
    return whole if len(whole) == 16 else None
