"""The keys of manifest.json, some of which come from the structs of other packages."""

import msgspec.inspect

from tokenmill.dataset.manifest import Manifest

JOB = "command options tokenizer inputs revision"
INPUT = "name location size version read_as"

# The keys of the objects at each path. Released datasets have these, so none may be renamed.
KEYS = {
    "": "format version job seq_len pack seed dtype vocab_size pad_id eos_id tokenizer_name "
    "hybrid_model records engine counters fields guesses splits sources stage loader_fingerprints "
    "test_sets invocation origins shards files "
    "receipts checksum",
    "job": JOB,
    "job.inputs": INPUT,
    "records": "read kept rejected reasons",
    "engine": "name text_bytes checked_bytes fault",
    "fields": "shapes used unread renamed",
    "fields.unread": "name records file line may_matter",
    "guesses": "kind file detail",
    "splits": "documents tokens trained_tokens rows padding longest_document",
    "sources": "name weight tokens share epochs withheld left_out asked_epochs total_epochs "
    "repeated_tokens unused_tokens",
    "stage": "number after position most_tokens_without_repeats tokens_left",
    "test_sets": "name items found share records unusable fields",
    "invocation": "words directory listed files unrepeatable",
    "invocation.files": "size checksum",
    "origins": "job reading tokenizer_name test_sets source",
    "origins.source": "name location",
    "origins.job": JOB,
    "origins.job.inputs": INPUT,
    "origins.reading": "text_field separator encoding columns limit huge_document where",
    "origins.test_sets": INPUT,
    "shards": "origin parts lines_before documents tokens masked paired hashed compacted "
    "side_tables fim_markers may_be_cut",
    # `copy` is set only while a worker reads the part, and is never stored.
    "shards.parts": "file size start end inside copy",
    "files": "size checksum",
}


def keys_by_path(type_info, path=""):
    """Return the keys of every struct within a type, by their dotted path."""
    if isinstance(type_info, msgspec.inspect.ListType):
        return keys_by_path(type_info.item_type, path)
    if isinstance(type_info, msgspec.inspect.DictType):
        return keys_by_path(type_info.value_type, path)
    if isinstance(type_info, msgspec.inspect.UnionType):  # an optional value
        return keys_by_path(type_info.types[0], path)
    if not isinstance(type_info, msgspec.inspect.StructType):
        return {}
    keys = {path: " ".join(field.encode_name for field in type_info.fields)}
    for field in type_info.fields:
        keys |= keys_by_path(field.type, f"{path}.{field.encode_name}".lstrip("."))
    return keys


def test_no_struct_has_changed_the_format_unnoticed():
    assert keys_by_path(msgspec.inspect.type_info(Manifest)) == KEYS
