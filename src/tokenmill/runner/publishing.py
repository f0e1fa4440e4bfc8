"""Replace an output's files with the staged ones, in a way that the next run can finish.

The plan is saved before the first file moves. All old files leave before the first new one
arrives, so the output never holds a mixture of the two.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from tokenmill.core.errors import TransientError
from tokenmill.runner.ledger import files_in, load_json, save_json, subfolders_of
from tokenmill.runner.work_folder import WorkFolder


class MovePlan(msgspec.Struct):
    """The content of `moves.json`. Names are relative to the output's folder.

    Attributes:
        leaving: The files to move out of the output's folder, if they exist.
        arriving: The staged files to move in, in order. The ledger is last.
    """

    leaving: list[str]
    arriving: list[str]


def flush_staged(work: WorkFolder) -> None:
    """Force the staged files to disk, so that a loss of power cannot take both old and new."""
    for name in files_in(work.staged):
        with (work.staged / name).open("rb") as file:
            os.fsync(file.fileno())


def publish(work: WorkFolder, plan: MovePlan) -> None:
    """Save `plan`, carry it out, and remove the work folder. Raises as `finish_moves` does."""
    work.remove_preview_links()
    save_json(work.moves_file, plan)
    finish_moves(work)


def finish_moves(work: WorkFolder) -> None:
    """Move an output's new files into place, as the plan saved in its work folder says.

    The files that they replace are deleted, together with the work folder. Without a saved plan,
    nothing is done. This is safe to repeat after a kill or an error.

    Raises:
        TransientError: A file cannot be moved. The plan and all files stay for the next run.
    """
    plan = load_json(work.moves_file, MovePlan)
    if plan is None:
        return
    still_staged = [name for name in plan.arriving if (work.staged / name).exists()]
    already_arrived = set(plan.arriving).difference(still_staged)
    try:
        for name in plan.leaving:
            if name not in already_arrived and os.path.lexists(work.root / name):
                _move(name, work.root, work.replaced)
        for name in still_staged:
            _move(name, work.staged, work.root)
    except OSError as error:
        raise TransientError(
            f"The new output is built, but {work.root / name} cannot be replaced "
            f"({error.strerror}). Correct that, and run the same command again to finish. "
            f"Until then the output is incomplete, and its other files are in {work.path}."
        ) from error

    for folder in subfolders_of(*plan.leaving):
        with suppress(OSError):  # it is not empty
            (work.root / folder).rmdir()
    work.moves_file.unlink()
    work.remove()


def _move(name: str, source_folder: Path, target_folder: Path) -> None:
    """Move the file with the relative path `name` from one folder to another."""
    # A dataset has thousands of files, and `Path` would take longer than the moves themselves.
    source = os.path.join(source_folder, name)
    target = os.path.join(target_folder, name)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    shutil.move(source, target)
