"""`verify --retokenize`: build every shard again with the reference engine, and compare.

Each origin of the dataset is run again from its stored options and its original input files. The
new shards go to a temporary folder, and only their checksums are compared. Imported ids have no
text, so they are imported again.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenmill.build.encoder import EncoderOptions, WriteShard
from tokenmill.build.original_inputs import find_input
from tokenmill.build.shard_task import ProcessShard
from tokenmill.chat.encoder import ChatOptions
from tokenmill.chat.pair_encoder import PairOptions
from tokenmill.core.errors import TokenmillError
from tokenmill.core.hashing import checksum
from tokenmill.dataset.manifest import Origin
from tokenmill.dataset.mapping import map_table
from tokenmill.dataset.reader import Dataset
from tokenmill.dataset.tables import DOCUMENT, read_chunks, shard_file
from tokenmill.runner.executor import Workers
from tokenmill.runner.job import REVISIONS, Job
from tokenmill.runner.receipts import TaskFiles
from tokenmill.sources.accounting import record_place
from tokenmill.sources.input_file import InputFile
from tokenmill.sources.plan import Shard
from tokenmill.sources.reader import ShardReader
from tokenmill.text.code.encoder import CodeOptions
from tokenmill.text.encoder import TextOptions
from tokenmill.tokenizer import Tokenizer
from tokenmill.tokenizer.files.find import find_tokenizer
from tokenmill.tokenizer.files.folder import consolidate_folder
from tokenmill.tokenizer.files.names import JSON_FILE, SENTENCEPIECE_FILE
from tokenmill.tools.importing.encoder import ImportOptions
from tokenmill.tools.importing.layouts import with_layouts
from tokenmill.tools.retokenize_compacted import CompactedShards
from tokenmill.tools.retokenize_joined import require_same_joined_ids
from tokenmill.tools.retokenize_runner import tokenized_again, wrong_ids_error
from tokenmill.tools.stored_exclusions import StoredExclusions

_ENCODER_OPTIONS: dict[str, Any] = {
    "pretrain": TextOptions,
    "sft": ChatOptions,
    "preference": PairOptions,
    "import": ImportOptions,
}

# The checksum of each of a shard's files, by suffix.
_Checksums = dict[str, str]


class _RewriteShard(msgspec.Struct):
    """The `ShardWork` that writes a shard again, and returns its files' checksums.

    To save disk space, it deletes the files at once. Only ids whose checksum is not among
    `stored_ids` stay, so that the first difference can be found. The checksum of the table of
    documents is that of `_documents_checksum`. If the stored shards are `compacted`, the new one is
    first reduced to the same documents.
    """

    write_shard: WriteShard[Any]
    stored_ids: frozenset[str]
    exclusions: StoredExclusions | None
    compacted: CompactedShards | None

    @property
    def parse_special(self) -> bool:
        return self.write_shard.parse_special

    def extra_dependencies(self, shard: Shard, files: list[InputFile]) -> Shard:
        """Return the shard itself, since its table of documents has the indices of its files."""
        return shard

    def start(self, tokenizer: Tokenizer) -> ProcessShard[_Checksums]:
        """Return a function that encodes a shard again and returns its checksums by file suffix.

        That function takes the shard's reader and its task's files. It deletes the files that it
        writes, except for ids that match no stored shard.
        """
        write = self.write_shard.start(tokenizer)

        def rewrite(reader: ShardReader, files: TaskFiles) -> _Checksums:
            """Encode `reader`'s shard into `files` again, and return their checksums by suffix.

            Records that `--exclude` left out, and documents that compaction removed, are left out
            again. The files are then deleted, except for ids that match no stored shard.
            """
            if self.exclusions:
                options = self.write_shard.options
                record_filter = self.exclusions.filter_for(reader.shard, options, tokenizer)
                WriteShard(options, record_filter).start(tokenizer)(reader, files)
            else:
                write(reader, files)
            if self.compacted:
                self.compacted.reduce(reader.shard, files)
            checksums = {suffix: extent.checksum for suffix, extent in files.extents.items()}
            checksums["docs"] = _documents_checksum(files.path("docs"))
            for suffix, extent in files.extents.items():
                if suffix != "ids" or extent.checksum in self.stored_ids:
                    files.path(suffix).unlink()
            return checksums

        return rewrite


def _documents_checksum(path: Path) -> str:
    """Return a checksum of a table of documents without its hashes, which releases changed."""
    layout_fields = [name for name in DOCUMENT.names or () if name not in ("group", "content")]
    chunks = read_chunks(path, DOCUMENT)
    return checksum(chunk[name].tobytes() for chunk in chunks for name in layout_fields)


def _stored_checksums(dataset: Dataset, number: int) -> _Checksums:
    """Return the checksums of the files of a stored shard, as `_RewriteShard` would give them."""
    names = dataset.manifest.shards[number].files(number)
    checksums = {Path(name).suffix[1:]: dataset.manifest.files[name].checksum for name in names}
    checksums["docs"] = _documents_checksum(dataset.folder / shard_file(number, "docs"))
    return checksums


def require_same_ids(dataset: Dataset, workers: Workers) -> int:
    """Tokenize the input again, and return how many stored documents were compared with it.

    Raises `TokenmillError` if one differs, or if an input file is missing or has changed. Imported
    ids are imported again. If `dataset` is a later stage of a mix, the sources that only its
    earlier stages had are skipped, since their input may well be gone.
    """
    manifest = dataset.manifest
    source_names = {source.name for source in manifest.sources}
    documents = 0
    for index, origin in enumerate(manifest.origins):
        if manifest.stage and origin.source and origin.source.name not in source_names:
            continue
        _check_origin(dataset, index, workers)
        documents += sum(shard.documents for shard in manifest.shards if shard.origin == index)
    return documents


def _check_origin(dataset: Dataset, origin_index: int, workers: Workers) -> None:
    """Tokenize the input of one of a dataset's builds again, and compare it with the shards.

    `origin_index` is an index into the manifest's `origins`, of which a mix has several. Raises
    `TokenmillError` for the first shard that differs, or if an input file is missing or has
    changed.
    """
    manifest = dataset.manifest
    origin = manifest.origins[origin_index]
    numbers = [
        number for number, shard in enumerate(manifest.shards) if shard.origin == origin_index
    ]
    tokenizer, misreadings = _reference_tokenizer(dataset, origin)
    options, template_misreadings = _encoder_options(origin.job, tokenizer)
    if isinstance(options, CodeOptions) and options.join_by:
        require_same_joined_ids(dataset, numbers, tokenizer, options, workers)
        return
    stored_ids = frozenset(manifest.files[shard_file(number, "ids")].checksum for number in numbers)
    work = _RewriteShard(
        WriteShard(options),
        stored_ids,
        StoredExclusions.read(dataset, origin_index),
        CompactedShards.of(dataset, numbers),
    )
    files = [find_input(original) for original in origin.job.inputs]
    if isinstance(options, ImportOptions):
        files = with_layouts(files, options, tokenizer)
    shards = [manifest.shards[number].parts for number in numbers]
    with tokenized_again(
        origin, files, work, _Checksums, tokenizer=tokenizer, workers=workers, shards=shards
    ) as (runner, output):
        for number, shard in zip(numbers, runner.finished, strict=True):
            stored = _stored_checksums(dataset, number)
            if any(shard.value.get(suffix) != stored[suffix] for suffix in stored):
                new_ids = output.root / shard.receipt.files["ids"].name
                raise _mismatch_error(dataset, number, new_ids, misreadings + template_misreadings)


def _reference_tokenizer(dataset: Dataset, origin: Origin) -> tuple[Tokenizer, list[str]]:
    """Return an origin's tokenizer on the reference engine, and how its release misread it.

    The list has a phrase for each thing in the tokenizer's folder that release 7f576cd ignored. It
    is empty for a dataset of a later release.
    """
    stored = dataset.load_tokenizer(dataset.manifest.tokenizer_folder(origin.job))
    if origin.job.revision > 0:
        return Tokenizer(stored.files, stored.name, "reference"), []
    files = _original_tokenizer_files(origin.tokenizer_name, stored.files)
    consolidated = consolidate_folder(files, stored.name)
    return Tokenizer(consolidated.files, stored.name, "reference"), consolidated.changes


def _original_tokenizer_files(path: str, stored: dict[str, bytes]) -> dict[str, bytes]:
    """Return all files of the tokenizer at `path` if it has the `stored` vocabulary, else `stored`.

    Release 7f576cd copied only some of a folder's files, so the folder itself may say more. Both
    `stored` and the result map file names to their content.
    """
    if os.path.exists(path):
        with suppress(TokenmillError):
            files = find_tokenizer(path).files
            vocabulary = JSON_FILE if JSON_FILE in files else SENTENCEPIECE_FILE
            if vocabulary in files and files[vocabulary] == stored.get(vocabulary):
                return files
    return stored


def _encoder_options(job: Job, tokenizer: Tokenizer) -> tuple[EncoderOptions[Any], list[str]]:
    """Return `(options, misreadings)` for encoding again the build that `job` describes.

    The options are those that the job stored, and `misreadings` is normally empty. Release 7f576cd
    ignored a tokenizer's chat template for tools. For a job affected by that, the options gain that
    template from `tokenizer`, and the list has a phrase for the error message.
    """
    stored = dict(job.options)
    misreadings = []
    templates = tokenizer.chat_templates
    used_only_the_default = stored.get("template") == {"default": templates.get("default")}
    if job.revision == 0 and "tool_use" in templates and used_only_the_default:
        stored["template"] = {name: templates[name] for name in ("default", "tool_use")}
        misreadings.append("it has a template for chats with tools")
    if stored.get("fim") or stored.get("join_by"):
        return msgspec.convert(stored, CodeOptions), misreadings
    return msgspec.convert(stored, _ENCODER_OPTIONS[job.command]), misreadings


def _mismatch_error(
    dataset: Dataset, number: int, new_ids: Path, misreadings: list[str]
) -> TokenmillError:
    """Return the error for shard `number`, which differs from the one that was written again.

    `new_ids` is the new shard's file of ids, which is absent if only its other files differ.
    `misreadings` are phrases for what an earlier release ignored in the tokenizer's folder.
    """
    origin = dataset.manifest.origins[dataset.manifest.shards[number].origin]
    place = _first_difference(dataset, number, new_ids)
    if misreadings:
        return TokenmillError(
            f"{dataset.folder} has the wrong ids for {origin.tokenizer_name}{place}: an earlier "
            f"tokenmill read only part of that folder, and {'; '.join(misreadings)}. "
            "Build the dataset again with --overwrite."
        )
    if origin.job.revision < REVISIONS[origin.job.command]:
        return TokenmillError(
            f"{dataset.folder} differs from what its input gives now{place}: an earlier tokenmill "
            "read or rendered some records differently. "
            "Build the dataset again with --overwrite."
        )
    if origin.job.command == "import":
        return TokenmillError(
            f"{dataset.folder} differs from the ids that it was imported from{place}. "
            "Import them again with --overwrite."
        )
    return wrong_ids_error(dataset, number, place)


def _first_difference(dataset: Dataset, number: int, new_ids: Path) -> str:
    """Return " for FILE, line N" for the first document whose ids differ in a rewritten shard.

    The stored shard `number` is compared with the file of ids at `new_ids`. Returns "" if no
    document differs, or if that file does not exist.
    """
    if not new_ids.exists():
        return ""
    manifest = dataset.manifest
    shard = manifest.shards[number]
    stored = map_table(dataset.folder / shard_file(number, "ids"), manifest.dtype)
    new = map_table(new_ids, manifest.dtype)
    for entry in map_table(dataset.folder / shard_file(number, "docs"), DOCUMENT):
        tokens = slice(int(entry["start"]), int(entry["start"] + entry["length"]))
        if not np.array_equal(stored[tokens], new[tokens]):
            name = manifest.origins[shard.origin].job.inputs[entry["file"]].name
            return f" for {record_place(name, shard.lines_before + entry['line'])}"
    return ""
