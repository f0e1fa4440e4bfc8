"""What the `model` commands print."""

from tokenmill.model.evaluation import Evaluated
from tokenmill.model.merging import Merged
from tokenmill.model.resizing import Resized
from tokenmill.model.training import Trained


def show_resized(done: Resized) -> str:
    return (
        f"Wrote {done.output}: {done.new_tokens:,} new tokens, {done.rows_before:,} -> "
        f"{done.rows_after:,} rows, head {'tied' if done.tied else 'untied'}."
    )


def show_trained(done: Trained) -> str:
    lines = [
        f"Wrote {done.output}: {'a whole model' if done.tune == 'full' else 'an adapter'}, "
        f"with its loss in loss.svg.",
        f"Trained {done.trained_parameters:,} parameters ({done.new_rows:,} new rows) "
        f"to step {done.steps:,} in {done.seconds:,.0f} s"
        + (f", on {done.processes} processes" if done.processes > 1 else "")
        + (f", resuming from step {done.resumed_from_step:,}." if done.resumed_from_step else "."),
        f"Training loss at the end: {done.train_loss:.4f}",
    ]
    if done.val_loss is not None:
        lines.append(f"Validation loss: {done.val_loss_before:.4f} -> {done.val_loss:.4f}")
    return "\n".join(lines)


def show_merged(done: Merged) -> str:
    return (
        f"Wrote {done.output}: {done.parameters:,} parameters in {done.dtype}, "
        f"{done.rows:,} embedding rows, from the base {done.base}."
    )


def show_evaluated(done: Evaluated) -> str:
    return (
        f"{done.bits_per_byte:.4f} bits per byte ({done.bits_per_token:.3f} per token)\n"
        f"{done.documents:,} documents, {done.bytes:,} bytes, {done.tokens:,} tokens"
        + (f"; {done.rejected:,} records rejected" if done.rejected else "")
    )
