"""`tokenmill export`: check the dataset, run one format's writer, and put its files in place."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec

from tokenmill.atomic import atomic_folder
from tokenmill.checksums import FileInfo
from tokenmill.errors import TokenmillError, require_choice, require_range
from tokenmill.exporters.datatrove import write_datatrove
from tokenmill.exporters.llmc import write_llmc
from tokenmill.exporters.megatron import write_megatron
from tokenmill.exporters.nano import write_nano
from tokenmill.exporters.nanogpt import write_nanogpt
from tokenmill.exporters.parquet import write_parquet
from tokenmill.exporters.plan import Advice, Export
from tokenmill.progress import progress, warn
from tokenmill.run.workspace import Workspace
from tokenmill.store.dataset import open_dataset
from tokenmill.store.manifest import SPLITS, TOKENIZER_FOLDER, SplitInfo
from tokenmill.tokenizer import Tokenizer

Format = Literal["nano", "megatron", "nanogpt", "llmc", "datatrove", "parquet"]


class ExportSummary(msgspec.Struct, kw_only=True):
    """`settings` are lines for the trainer's command or configuration. `files` has sizes in bytes.

    `reused` says that the export was already there, so nothing was written.
    """

    output: str
    format: str
    splits: dict[str, SplitInfo]
    files: dict[str, int]
    settings: list[str]
    notes: list[str]
    reused: bool = False


class _Finished(msgspec.Struct):
    """Kept in the folder: what this export was made from, and which files are its own."""

    source: list[str | int | None]
    files: dict[str, FileInfo]
    advice: Advice


def export(
    dataset: str | Path,
    output: str | Path,
    *,
    format: Format,
    number: int | None = None,
    tokenizer_name: str | None = None,
    overwrite: bool = False,
) -> ExportSummary:
    """Write a dataset's two splits and its tokenizer as another trainer reads them.

    `number` goes in the file names of "nano", and `tokenizer_name` in the metadata of "datatrove".

    >>> summary = export("out", "for-megatron", format="megatron")
    >>> print(*summary.settings)
    """
    write = _writer(format, number, tokenizer_name)
    splits = {name: open_dataset(dataset, name) for name in SPLITS}
    manifest, folder = splits["train"].manifest, Path(output)
    if folder.resolve().is_relative_to(Path(dataset).resolve()):
        raise TokenmillError(f"{output} is in the dataset's own folder. Choose another output.")
    # Numbered sets of Nano's files share a folder, so each has a record of its own.
    masked_nano = "-sft" if format == "nano" and manifest.masked else ""
    record = f".tokenmill-{format}{masked_nano}-{number or 0}.json"
    source: list[str | int | None] = [
        manifest.checksum,
        str(folder.absolute()),
        number,
        tokenizer_name,
    ]
    finished = earlier = Workspace(folder).load(record, _Finished) if folder.is_dir() else None
    reused = bool(
        earlier
        and earlier.source == source
        and not any(info.damage(folder / name) for name, info in earlier.files.items())
    )
    if finished is None or not reused:
        total = sum(split.info.tokens for split in splits.values())
        with (
            atomic_folder(folder, overwrite=overwrite) as staging,
            progress("Exporting", total, "tokens") as advance,
        ):
            for name, info in manifest.files.items():
                if damage := info.damage(Path(dataset, name)):
                    raise TokenmillError(f"The dataset is damaged: {damage}. Build it again.")
            tokenizer = Tokenizer.load(Path(dataset, TOKENIZER_FOLDER))
            advice = write(Export(splits, manifest, tokenizer, staging, folder.absolute(), advance))
            tokenizer.save(staging / TOKENIZER_FOLDER)
            finished = _Finished(source, _files_in(staging), advice)
            Workspace(staging).save(record, finished)
            if earlier:
                _remove_stale(folder, earlier.files.keys() - finished.files.keys())
    for name, split in splits.items():
        if not split.info.tokens:
            warn(f"The {name} split is empty. If the trainer needs it, build with another --val.")
    return ExportSummary(
        output=str(output),
        format=format,
        splits=manifest.splits,
        files={name: info.size for name, info in finished.files.items()},
        settings=finished.advice.settings,
        notes=finished.advice.notes,
        reused=reused,
    )


def _writer(
    format: Format, number: int | None, tokenizer_name: str | None
) -> Callable[[Export], Advice]:
    writers: dict[str, Callable[[Export], Advice]] = {
        "nano": partial(write_nano, number=number),
        "megatron": write_megatron,
        "nanogpt": write_nanogpt,
        "llmc": write_llmc,
        "datatrove": partial(write_datatrove, tokenizer_name=tokenizer_name),
        "parquet": write_parquet,
    }
    require_choice("--format", format, writers)
    if number is not None:
        require_range("--number", number, 0)
        if format != "nano":
            raise TokenmillError("--number is for --format nano. Leave it out.")
    if tokenizer_name is not None and format != "datatrove":
        raise TokenmillError("--tokenizer-name is for --format datatrove. Leave it out.")
    return writers[format]


def _files_in(folder: Path) -> dict[str, FileInfo]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): FileInfo.of(path) for path in files}


def _remove_stale(folder: Path, names: set[str]) -> None:
    """Trainers find shards by a glob, and would read on into those of the earlier export."""
    for name in names:
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            (folder / name).unlink(missing_ok=True)
