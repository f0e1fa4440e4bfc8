"""Draw a training run's losses."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def plot_losses(history: Sequence[Mapping[str, Any]], path: Path) -> None:
    """`history` is a `Trainer`'s log."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss (nats a token)")
    for key, label, style in (("loss", "training", "-"), ("eval_loss", "validation", "o-")):
        if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
            axes.plot(*zip(*points, strict=True), style, label=label)
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(path)
