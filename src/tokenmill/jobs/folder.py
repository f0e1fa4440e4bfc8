"""Take charge of a dataset's folder: reuse it, resume in it, clear it or refuse it."""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill.atomic import PARTIAL_SUFFIX
from tokenmill.errors import TokenmillError
from tokenmill.progress import warn
from tokenmill.run.workspace import Workspace, another_job, locked
from tokenmill.store.manifest import MANIFEST_FILE, Job, Manifest, is_manifest, read_manifest

_LOCK_FILE = ".tokenmill.lock"
_WORKSPACE = ".tokenmill-work"
_OUR_NAMES = re.compile(
    r"manifest\.json|rejected\.jsonl|(train|val)\.(order|rows|spans)|shards/\d{5,}\.(ids|mask|docs)"
    r"|tokenizer(-[0-9a-f]{32})?/"
    r"(tokenizer\.(json|model)|tokenizer_config\.json|chat_template\.jinja|extension\.json)"
)
_PARTIAL_NAME = re.compile(rf"\.(.+)\.[0-9a-f]{{8}}{re.escape(PARTIAL_SUFFIX)}")


def _our_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files that have a dataset's names: whole ones, and those that a killed run left."""
    whole, partial = list[Path](), list[Path]()
    for path in [*folder.glob("*"), *folder.glob("shards/*"), *folder.glob("tokenizer*/*")]:
        left = _PARTIAL_NAME.fullmatch(path.name)
        name = (path.with_name(left[1]) if left else path).relative_to(folder).as_posix()
        if _OUR_NAMES.fullmatch(name):
            (partial if left else whole).append(path)
    return whole, partial


def _finished(folder: Path, job: Job, *, overwrite: bool) -> Manifest | None:
    try:
        manifest = read_manifest(folder)
    except TokenmillError as error:
        if overwrite:
            return None
        raise TokenmillError(f"{error} To replace it, pass --overwrite.") from None
    if differences := job.differences(manifest.job):
        if not overwrite:
            raise another_job(folder, differences)
        return None
    for name, info in manifest.files.items():
        if damage := info.damage(folder / name):
            warn(f"Building again, because {damage}.")
            return None
    return manifest


def _check_foreign(folder: Path, *, overwrite: bool) -> None:
    if clashes := _our_files(folder)[0]:
        raise TokenmillError(
            f"{clashes[0]} is not tokenmill's, and would be replaced. Choose another folder."
        )
    if not overwrite and any(path.name != _LOCK_FILE for path in folder.iterdir()):
        raise TokenmillError(
            f"{folder} is not empty. Choose another folder, or pass --overwrite to write beside "
            "its files."
        )


@contextmanager
def dataset_folder(
    folder: Path, job: Job, *, overwrite: bool, spared: Collection[str] = ()
) -> Iterator[Manifest | Workspace]:
    """Yield the manifest if this job is already finished here, else the workspace to build in.

    `spared` names files that the job replaces at its end, and may have been loaded from.
    """
    if folder.exists() and not folder.is_dir():
        raise TokenmillError(f"{folder} is a file. Give -o a folder.")
    workspace = Workspace(folder / _WORKSPACE)
    with locked(folder / _LOCK_FILE, folder):
        resumes = False
        if is_manifest(folder / MANIFEST_FILE):
            if manifest := _finished(folder, job, overwrite=overwrite):
                workspace.remove()
                yield manifest
                return
        elif workspace.folder.is_dir():
            resumes = workspace.resumes(job, folder, overwrite=overwrite)
        else:
            _check_foreign(folder, overwrite=overwrite)

        whole, partial = _our_files(folder)
        if read := {str(path.resolve()) for path in whole} & {f.location for f in job.inputs}:
            raise TokenmillError(f"{min(read)} is both input and output. Choose another folder.")
        if not resumes:
            # From here on the workspace, not the manifest, shows that the files are ours.
            workspace.start(job)
            (folder / MANIFEST_FILE).unlink(missing_ok=True)
        for path in partial if resumes else partial + whole:
            if path.relative_to(folder).as_posix() not in spared:
                path.unlink(missing_ok=True)
        with workspace.running():
            yield workspace
            for path in _our_files(folder)[1]:  # of workers that died
                path.unlink(missing_ok=True)


@contextmanager
def scratch_folder(workspace: Workspace) -> Iterator[Path]:
    scratch = workspace.folder / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
