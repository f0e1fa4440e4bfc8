"""axolotl's format: Parquet with the three columns that it recognizes as already tokenized."""

from tokenmill.dataset.manifest import TOKENIZER_FOLDER
from tokenmill.exporters.blocks import document_blocks
from tokenmill.exporters.columns import SPLIT_NAMES, write_columns
from tokenmill.exporters.writer import ExportContext, TrainerAdvice

_CONFIG_KEYS = {"train": "datasets", "val": "test_datasets"}


def write_axolotl(export: ExportContext) -> TrainerAdvice:
    """Write each split as Parquet files under `data/`, and return axolotl's YAML settings.

    axolotl packs for itself, so each sample is one unpadded document. A document of more than
    `seq_len` tokens is cut into several samples.
    """
    manifest = export.manifest
    settings = []
    for name, split in export.nonempty_splits().items():
        blocks = (block.transformers_columns() for block in document_blocks(export, split))
        write_columns(export, f"data/{SPLIT_NAMES[name]}", "parquet", blocks)
        settings += [
            f"{_CONFIG_KEYS[name]}:",
            f"  - path: {export.quoted_path()}",
            f"    split: {SPLIT_NAMES[name]}",
        ]
    settings += [
        "val_set_size: 0",
        # axolotl keys its cache by the path alone, so it would outlive an export with --overwrite.
        f"dataset_prepared_path: last_run_prepared/{manifest.checksum[:16]}",
        f"tokenizer_config: {export.quoted_path(TOKENIZER_FOLDER)}",
        f"sequence_len: {manifest.seq_len}",
        "excess_length_strategy: raise",
        f"sample_packing: {str(export.packed).lower()}",
    ]
    notes = []
    if export.packed:
        settings += ["eval_sample_packing: false", "attn_implementation: sdpa"]
        notes.append(
            "axolotl packs for itself, so it gets unpacked samples. It keeps them apart only if "
            "attn_implementation is set: flash_attention_2 and flex_attention will do too."
        )
    longest_document = max(split.longest_document for split in manifest.splits.values())
    if longest_document > manifest.seq_len:
        notes.append(f"Documents of more than {manifest.seq_len:,} tokens are in several samples.")
    return TrainerAdvice(settings, notes, file="settings.yaml")
