"""`tokenmill export`: check the dataset, run one format's writer, and put its files in place."""

import shlex
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from tokenmill.build.hybrid_models import warn_of_mixed_documents
from tokenmill.core.errors import TokenmillError, require_choice, require_range
from tokenmill.core.option_help import with_shared_help
from tokenmill.core.options import DatasetFolder, Flag, OutputFolder, flag_of
from tokenmill.core.progress import escape_surrogates, progress, warn
from tokenmill.core.table import reused_suffix, table
from tokenmill.dataset.location import public_name
from tokenmill.dataset.manifest import SPLITS, TOKENIZER_FOLDER, Manifest, SplitInfo
from tokenmill.dataset.reader import Dataset, open_dataset
from tokenmill.exporters.axolotl import write_axolotl
from tokenmill.exporters.datatrove import write_datatrove
from tokenmill.exporters.jsonl import print_jsonl, write_jsonl
from tokenmill.exporters.litdata import write_litdata
from tokenmill.exporters.llamafactory import write_llamafactory
from tokenmill.exporters.llmc import write_llmc
from tokenmill.exporters.mds import write_mds
from tokenmill.exporters.megatron import write_megatron
from tokenmill.exporters.megatron_bridge import write_megatron_bridge
from tokenmill.exporters.nano import nano_file_name, write_nano
from tokenmill.exporters.nanogpt import write_nanogpt
from tokenmill.exporters.olmo import write_olmo
from tokenmill.exporters.parquet import write_parquet
from tokenmill.exporters.writer import ExportContext, ExportOptions, TrainerAdvice
from tokenmill.runner.job import Job
from tokenmill.runner.ledger import Ledger, load_json
from tokenmill.runner.output import Output
from tokenmill.tokenizer import Tokenizer


class Exporter(NamedTuple):
    """An export format.

    Attributes:
        write: Writes the files, and returns the settings with which the trainer reads them.
        own_options: The parameters of `export` that only this format takes.
        takes_pairs: Whether the format can hold preference pairs.
        for_trainer: Whether a trainer reads it, which needs the tokenizer, and often both splits.
        follows_packing: Whether the trainer gets packed rows unless the dataset has `--pack none`.
    """

    write: Callable[[ExportContext], TrainerAdvice]
    own_options: tuple[str, ...] = ()
    takes_pairs: bool = False
    for_trainer: bool = True
    follows_packing: bool = False


EXPORTERS = {
    "nano": Exporter(write_nano, own_options=("number",), follows_packing=True),
    "megatron": Exporter(write_megatron),
    "nanogpt": Exporter(write_nanogpt),
    "llmc": Exporter(write_llmc),
    "datatrove": Exporter(write_datatrove, own_options=("tokenizer_name",)),
    "parquet": Exporter(write_parquet, takes_pairs=True, follows_packing=True),
    "axolotl": Exporter(write_axolotl, follows_packing=True),
    "llamafactory": Exporter(write_llamafactory, takes_pairs=True, follows_packing=True),
    "megatron-bridge": Exporter(write_megatron_bridge, follows_packing=True),
    "olmo": Exporter(write_olmo),
    "mds": Exporter(write_mds, follows_packing=True),
    "litdata": Exporter(write_litdata),
    "jsonl": Exporter(write_jsonl, takes_pairs=True, for_trainer=False),
}
_MOST_FILES_SHOWN = 12
_COMMENT_WIDTH = 98


class ExportSummary(msgspec.Struct, kw_only=True):
    """What `export` wrote.

    Attributes:
        output: The export's folder.
        format: The format's name.
        splits: The size of each of the dataset's splits.
        files: The size in bytes of each file, by its path within the folder.
        settings: Lines for the trainer's command or configuration.
        notes: What to know about the trainer's limits, and how the data was changed for it.
        reused: Whether the export was already there, so that nothing was written.
    """

    output: str
    format: str
    splits: dict[str, SplitInfo]
    files: dict[str, int]
    settings: list[str]
    notes: list[str]
    reused: bool = False

    def describe(self) -> str:
        """Return the summary as the command line prints it."""
        splits = [(name, split.documents, split.tokens) for name, split in self.splits.items()]
        files = list(self.files.items())
        if rest := files[_MOST_FILES_SHOWN:]:
            files[_MOST_FILES_SHOWN:] = [(f"{len(rest):,} more", sum(size for _, size in rest))]
        paragraphs = [
            f"Export     {self.output}, for {self.format}{reused_suffix(self.reused)}",
            table([("split", "documents", "tokens"), *splits]),
        ]
        if files:
            paragraphs.append(table([("file", "bytes"), *files]))
        if self.settings:
            paragraphs.append("\n  ".join(["Trainer settings:", *self.settings]))
        if self.notes:
            paragraphs.append("\n".join(f"Note: {note}" for note in self.notes))
        return "\n\n".join(paragraphs)


class _ExportLocation(msgspec.Struct):
    """An export's absolute folder. It is part of the job, because the settings name it."""

    output: str


class _ExportOutput(Output):
    """A folder that several exports may share, as Nano's numbered sets do.

    Each export has a ledger of its own, and all share one copy of the tokenizer.
    """

    def _shared(self) -> set[str]:
        """Return the files that other exports into the same folder wrote, as paths within it.

        They are read from those exports' `.tokenmill-*.json` records, and must not be deleted.
        """
        names: set[str] = set()
        for path in self.root.glob(".tokenmill-*.json"):
            if path.name == self.ledger_name:
                continue
            if ledger := load_json(path, Ledger):
                names.update(ledger.files)
        return names

    def _read_ledger(self) -> Ledger | None:
        """Return this export's own ledger, or None if the folder has none."""
        return load_json(self.root / self.ledger_name, Ledger)

    def warn_if_tokenizer_differs(self, tokenizer: Tokenizer) -> None:
        """Warn if the folder holds another export, made with another tokenizer than this one."""
        folder = self.root / TOKENIZER_FOLDER
        if not (self._shared() and folder.is_dir()):
            return
        if Tokenizer.load(folder).fingerprint != tokenizer.fingerprint:
            warn(
                f"{self.path} also holds an export with the ids of another tokenizer, whose copy "
                f"in {TOKENIZER_FOLDER}/ is now replaced. Do not train on the two together."
            )


@with_shared_help
def export(
    dataset: DatasetFolder,
    output: OutputFolder,
    *,
    format: Annotated[str, Flag(choices=tuple(EXPORTERS))],
    number: int | None = None,
    tokenizer_name: str | None = None,
    overwrite: bool = False,
) -> ExportSummary:
    """Write a dataset's two splits and its tokenizer in another trainer's format, or as text.

    >>> summary = export("out", "for-megatron", format="megatron")
    >>> print(*summary.settings)

    Args:
        output: The folder to write. For the `jsonl` format, - means standard output.
        format: The trainer's format. Hugging Face datasets, TRL and unsloth read `parquet`.
            nanotron reads `datatrove`, LLM Foundry reads `mds`, and litgpt reads `litdata`. `jsonl`
            writes each document's text and where it came from.
        number: For `nano`, the format of the bd4sur/Nano trainer: the number in the file names,
            such as the 0 in pt_train_0.base64.
        tokenizer_name: For `datatrove`: the hub name or path from which the trainer will load the
            tokenizer. Default: the name that the dataset records.
    """
    options = ExportOptions(format=format, number=number, tokenizer_name=tokenizer_name)
    _check_options(options)
    if output == "-":
        return _export_to_standard_output(dataset, format)
    out = _ExportOutput(output, overwrite=overwrite)
    source = open_dataset(dataset)
    splits = {name: source.other_split(name) for name in SPLITS}
    manifest = source.manifest
    if out.root.resolve().is_relative_to(source.folder.resolve()):
        raise TokenmillError(f"{output} is in the dataset's own folder. Choose another output.")
    if manifest.paired and not EXPORTERS[format].takes_pairs:
        for_pairs = [
            name for name, each in EXPORTERS.items() if each.takes_pairs and each.for_trainer
        ]
        raise TokenmillError(
            f"{public_name(dataset)} holds preference pairs, and --format {format} has no place "
            f"for two sides. Export to {' or '.join(for_pairs)}."
        )

    out.ledger_name = _ledger_name(options, manifest, out.root)
    location = _ExportLocation(escape_surrogates(str(out.root)))
    job = Job.of("export", options, location, inputs=[source.as_input()])
    with out.open(job, [source.folder]):
        ledger = out.finished or _write_and_publish(options, splits, out)

    for name, split in splits.items():
        if not split.info.tokens and EXPORTERS[format].for_trainer:
            warn(f"The {name} split is empty. If the trainer needs it, build with another --val.")
    if manifest.hybrid_model and manifest.pack != "none" and EXPORTERS[format].follows_packing:
        repack = f"tokenmill repack {shlex.quote(public_name(dataset))} -o DIR --pack none"
        warn_of_mixed_documents(manifest.tokenizer_name, f"To keep them apart, first run: {repack}")
    advice = msgspec.convert(ledger.result, TrainerAdvice)
    return ExportSummary(
        output=str(output),
        format=format,
        splits=manifest.splits,
        files={name: info.size for name, info in ledger.files.items()},
        settings=advice.settings,
        notes=advice.notes,
        reused=bool(out.finished),
    )


def _export_to_standard_output(dataset: str | Path, format: str) -> ExportSummary:
    """Print both splits of `dataset` as JSON Lines, and return a summary that lists no files.

    Raises a TokenmillError unless `format` is "jsonl". The checksums are not read first, so that
    the first lines of a huge dataset come at once.
    """
    if format != "jsonl":
        raise TokenmillError("Only --format jsonl can go to standard output. Give -o a folder.")
    source = open_dataset(dataset)
    print_jsonl({name: source.other_split(name) for name in SPLITS})
    return ExportSummary(
        output="-", format=format, splits=source.manifest.splits, files={}, settings=[], notes=[]
    )


def _check_options(options: ExportOptions) -> None:
    """Raise a TokenmillError if the options of `export` are invalid.

    That is so for an unknown format, a negative `number`, or an option that only another format
    takes.
    """
    require_choice("--format", options.format, EXPORTERS)
    if options.number is not None:
        require_range("--number", options.number, 0)
    allowed = EXPORTERS[options.format].own_options
    for format, exporter in EXPORTERS.items():
        for name in exporter.own_options:
            if getattr(options, name) is not None and name not in allowed:
                raise TokenmillError(f"{flag_of(name)} is for --format {format}. Leave it out.")


def _ledger_name(options: ExportOptions, manifest: Manifest, folder: Path) -> str:
    """Return the name of the export's ledger, which differs for exports that may share `folder`."""
    is_nano_sft = options.format == "nano" and manifest.masked
    if not is_nano_sft:
        return f".tokenmill-{options.format}-{options.number or 0}.json"

    # Earlier releases used one name for the set without a number and for set 0, whose files differ.
    # Such a ledger stays with the set whose files it lists.
    train_file = nano_file_name("train", options.number, masked=True)
    old_name = f".tokenmill-nano-sft-{options.number or 0}.json"
    old_ledger = load_json(folder / old_name, Ledger)
    if old_ledger and train_file in old_ledger.files:
        return old_name
    if options.number is None:
        return ".tokenmill-nano-sft.json"
    return f".tokenmill-nano-sft-number-{options.number}.json"


def _write_and_publish(
    options: ExportOptions, splits: dict[str, Dataset], out: _ExportOutput
) -> Ledger:
    """Export the splits, the trainer's settings and the tokenizer, and move the files into place.

    `out` must be open, and `splits` has `train` and `val`. The settings get a file only if the
    format names one, and `jsonl` gets no tokenizer. Raises if the dataset is damaged, or changes
    meanwhile.

    Returns:
        The record of the finished export. Its `files` are those written, and its `result` is a dict
        with the trainer's `settings` and the `notes` for the user.
    """
    source = splits["train"]
    source.require_whole()
    tokenizer = source.load_tokenizer()
    exporter = EXPORTERS[options.format]
    if exporter.for_trainer:
        out.warn_if_tokenizer_differs(tokenizer)
    total_tokens = sum(split.info.tokens for split in splits.values())
    with progress("Exporting", total_tokens, "tokens") as advance:
        context = ExportContext(
            options=options,
            splits=splits,
            manifest=source.manifest,
            tokenizer=tokenizer,
            staging=out.staged,
            output=out.root,
            advance=advance,
        )
        advice = exporter.write(context)
    if advice.file:
        _save_settings(advice, out.staged / advice.file)
    if exporter.for_trainer:
        tokenizer.save(out.staged / TOKENIZER_FOLDER)
    source.require_unchanged()
    return out.publish(msgspec.to_builtins(advice))


def _save_settings(advice: TrainerAdvice, path: Path) -> None:
    """Write the settings to `path`, after the notes as `#` comments."""
    comments = [
        f"# {line}" for note in advice.notes for line in textwrap.wrap(note, _COMMENT_WIDTH)
    ]
    text = "\n".join([*comments, *advice.settings, ""])
    path.write_text(text, "utf-8", errors="surrogateescape")  # a path need not be UTF-8
