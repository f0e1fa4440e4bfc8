"""A training run's folder: what was asked for, its checkpoints, and how it ended."""

import json
import shutil
from pathlib import Path
from typing import Any

from tokenmill.atomic import write_atomically
from tokenmill.errors import TokenmillError
from tokenmill.model.loading import remove_model_files


class RunFolder:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.plot = path / "loss.svg"
        self._record = path / "training.json"
        self._settings = settings

    def finished(self) -> dict[str, Any] | None:
        """The summary of this very run, if it has ended."""
        return _read(self._record).get("summary") if self._is_mine() else None

    def check(self, *, overwrite: bool) -> None:
        if self.path.is_file():
            raise TokenmillError(f"{self.path} is a file. Give -o a folder.")
        earlier = _read(self._record).get("settings")
        if overwrite or earlier == self._settings or not any(self.path.glob("*")):
            return
        problem = "is not empty"
        if isinstance(earlier, dict):
            changed = [name for name, value in self._settings.items() if earlier.get(name) != value]
            problem = f"holds a run that differs in {', '.join(changed)}"
        raise TokenmillError(f"{self.path} {problem}. Choose another folder, or pass --overwrite.")

    def begin(self) -> None:
        """Clear away any other run's results, and keep this run's."""
        if not self._is_mine():
            self._remove_checkpoints()
            remove_model_files(self.path)
            self._write()

    def last_checkpoint(self) -> Path | None:
        """The newest whole one: `Trainer` writes its state last."""
        if not self._is_mine():
            return None
        steps = {
            step: folder
            for folder in self.checkpoints.glob("checkpoint-*")
            if (step := _read(folder / "trainer_state.json").get("global_step"))
        }
        return steps[max(steps)] if steps else None

    def finish(self, summary: dict[str, Any], history: list[dict[str, Any]]) -> None:
        self._write(summary=summary, history=history)
        self._remove_checkpoints()

    def _is_mine(self) -> bool:
        return _read(self._record).get("settings") == self._settings

    def _remove_checkpoints(self) -> None:
        for folder in self.checkpoints.glob("checkpoint-*"):
            shutil.rmtree(folder)
        if self.checkpoints.is_dir() and not any(self.checkpoints.iterdir()):
            self.checkpoints.rmdir()

    def _write(self, **results: Any) -> None:
        record = {"settings": self._settings, **results}
        write_atomically(self._record, json.dumps(record, indent=1).encode())


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
