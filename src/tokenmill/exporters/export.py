"""`tokenmill export`: check the dataset, run one format's writer, and put its files in place."""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec

from tokenmill.core.errors import TokenmillError, require_choice, require_range
from tokenmill.core.options import DatasetFolder, Flag, OutputFolder, flag_of, select
from tokenmill.core.progress import progress, warn
from tokenmill.core.table import reuse_note, table
from tokenmill.dataset.manifest import SPLITS, TOKENIZER_FOLDER, SplitInfo
from tokenmill.dataset.reader import open_dataset
from tokenmill.exporters.axolotl import write_axolotl
from tokenmill.exporters.datatrove import write_datatrove
from tokenmill.exporters.litdata import write_litdata
from tokenmill.exporters.llamafactory import write_llamafactory
from tokenmill.exporters.llmc import write_llmc
from tokenmill.exporters.mds import write_mds
from tokenmill.exporters.megatron import write_megatron
from tokenmill.exporters.megatron_bridge import write_megatron_bridge
from tokenmill.exporters.nano import write_nano
from tokenmill.exporters.nanogpt import write_nanogpt
from tokenmill.exporters.olmo import write_olmo
from tokenmill.exporters.parquet import write_parquet
from tokenmill.exporters.writer import Advice, Export, ExportOptions
from tokenmill.runner.job import Job
from tokenmill.runner.ledger import Ledger, load
from tokenmill.runner.output import Output
from tokenmill.tokenizer import Tokenizer

# Each format's writer, and the parameters of `export` that only it takes.
EXPORTERS: dict[str, tuple[Callable[[Export], Advice], tuple[str, ...]]] = {
    "nano": (write_nano, ("number",)),
    "megatron": (write_megatron, ()),
    "nanogpt": (write_nanogpt, ()),
    "llmc": (write_llmc, ()),
    "datatrove": (write_datatrove, ("tokenizer_name",)),
    "parquet": (write_parquet, ()),
    "axolotl": (write_axolotl, ()),
    "llamafactory": (write_llamafactory, ()),
    "megatron-bridge": (write_megatron_bridge, ()),
    "olmo": (write_olmo, ()),
    "mds": (write_mds, ()),
    "litdata": (write_litdata, ()),
}
_FOR_PAIRS = ("parquet", "llamafactory")
_MOST_FILES_SHOWN = 12


class ExportSummary(msgspec.Struct, kw_only=True):
    """What `export` wrote. `files` has sizes in bytes.

    `settings` are lines for the trainer's command or configuration. `reused` says that the export
    was already there, so nothing was written.
    """

    output: str
    format: str
    splits: dict[str, SplitInfo]
    files: dict[str, int]
    settings: list[str]
    notes: list[str]
    reused: bool = False

    def describe(self) -> str:
        splits = [(name, split.documents, split.tokens) for name, split in self.splits.items()]
        files = list(self.files.items())
        if rest := files[_MOST_FILES_SHOWN:]:
            files[_MOST_FILES_SHOWN:] = [(f"{len(rest):,} more", sum(size for _, size in rest))]
        blocks = [
            f"Export     {self.output}, for {self.format}{reuse_note(self.reused)}",
            table([("split", "documents", "tokens"), *splits]),
            table([("file", "bytes"), *files]),
            "\n  ".join(["Trainer settings:", *self.settings]),
            "\n".join(f"Note: {note}" for note in self.notes),
        ]
        return "\n\n".join(filter(None, blocks))


class _Place(msgspec.Struct):
    """The settings name the folder, so an export that has moved is another."""

    output: str


class _ExportOutput(Output):
    """Exports may share a folder, as Nano's numbered sets do, so each has a ledger of its own."""

    def _shared(self) -> set[str]:
        others = (p for p in self.root.glob(".tokenmill-*.json") if p.name != self.ledger_name)
        ledgers = filter(None, (load(path, Ledger) for path in others))
        return {name for ledger in ledgers for name in ledger.files}

    def warn_of_another_tokenizer(self, tokenizer: Tokenizer) -> None:
        """The exports in one folder share one copy of it."""
        folder = self.root / TOKENIZER_FOLDER
        if not (self._shared() and folder.is_dir()):
            return
        if Tokenizer.load(folder).fingerprint != tokenizer.fingerprint:
            warn(
                f"{self.path} also holds an export with the ids of another tokenizer, whose copy "
                f"in {TOKENIZER_FOLDER}/ is now replaced. Do not train on the two together."
            )

    def _read_ledger(self) -> Ledger | None:
        return load(self.root / self.ledger_name, Ledger)


def export(
    dataset: DatasetFolder,
    output: OutputFolder,
    *,
    format: Annotated[str, Flag(choices=tuple(EXPORTERS))],
    number: int | None = None,
    tokenizer_name: str | None = None,
    overwrite: bool = False,
) -> ExportSummary:
    """Write a dataset's two splits and its tokenizer in another trainer's format.

    >>> summary = export("out", "for-megatron", format="megatron")
    >>> print(*summary.settings)

    Args:
        dataset: A tokenmill dataset.
        output: The folder to write.
        format: `parquet` is for datasets, TRL and unsloth, `datatrove` for nanotron too, `mds` for
            LLM Foundry, and `litdata` for litgpt.
        number: For `nano`: the number in names like pt_train_0.base64.
        tokenizer_name: For `datatrove`: what the training machine calls the tokenizer.
        overwrite: Replace the output of a different run, once the new one is whole.
    """
    options = select(ExportOptions, locals())
    _check(options)
    out = _ExportOutput(output, overwrite=overwrite)
    splits = {name: open_dataset(dataset, name) for name in SPLITS}
    source, manifest = splits["train"], splits["train"].manifest
    if out.root.resolve().is_relative_to(source.folder.resolve()):
        raise TokenmillError(f"{output} is in the dataset's own folder. Choose another output.")
    if manifest.paired and format not in _FOR_PAIRS:
        raise TokenmillError(
            f"{dataset} holds preference pairs, and --format {format} has no place for two sides. "
            f"Export to {' or '.join(_FOR_PAIRS)}."
        )
    masked_nano = "-sft" if format == "nano" and manifest.masked else ""
    out.ledger_name = f".tokenmill-{format}{masked_nano}-{number or 0}.json"
    job = Job.of("export", options, _Place(str(out.root)), inputs=[source.as_input()])
    with out.open(job, [dataset]):
        if not (ledger := out.finished):
            source.require_whole()
            tokenizer, (write, _) = source.load_tokenizer(), EXPORTERS[format]
            out.warn_of_another_tokenizer(tokenizer)
            total = sum(split.info.tokens for split in splits.values())
            with progress("Exporting", total, "tokens") as advance:
                advice = write(
                    Export(options, splits, manifest, tokenizer, out.staged, out.root, advance)
                )
            if advice.file:
                _save_settings(advice, out.staged / advice.file)
            tokenizer.save(out.staged / TOKENIZER_FOLDER)
            source.require_unchanged()
            ledger = out.publish(msgspec.to_builtins(advice))
    for name, split in splits.items():
        if not split.info.tokens:
            warn(f"The {name} split is empty. If the trainer needs it, build with another --val.")
    advice = msgspec.convert(ledger.result, Advice)
    return ExportSummary(
        output=str(output),
        format=format,
        splits=manifest.splits,
        files={name: info.size for name, info in ledger.files.items()},
        settings=advice.settings,
        notes=advice.notes,
        reused=bool(out.finished),
    )


def _save_settings(advice: Advice, path: Path) -> None:
    comments = [f"# {line}" for note in advice.notes for line in textwrap.wrap(note, 98)]
    path.write_text("\n".join([*comments, *advice.settings, ""]), "utf-8")


def _check(options: ExportOptions) -> None:
    require_choice("--format", options.format, EXPORTERS)
    if options.number is not None:
        require_range("--number", options.number, 0)
    for format, (_, own) in EXPORTERS.items():
        for name in own:
            if getattr(options, name) is not None and name not in EXPORTERS[options.format][1]:
                raise TokenmillError(f"{flag_of(name)} is for --format {format}. Leave it out.")
