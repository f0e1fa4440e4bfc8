"""Download a dataset from its URL into the user's cache, once for each machine.

1. Fetch the manifest. Its checksum names the copy, so a dataset that was replaced at its URL gets
   a new copy, and a run that is reading the old one is not disturbed.
2. If the copy is not complete, take its lock. Other processes wait there, and then find it done.
3. Download each missing file beside the copy, from where a killed process stopped. Move it in only
   if it matches its checksum.
4. Write the manifest last, which marks the copy as complete.

The cache's `datasets` folder holds:

    URL-HASH/lock
    URL-HASH/CHECKSUM/copy/NAME/    the dataset, under the last part of its URL
    URL-HASH/CHECKSUM/partial/      downloads that have not finished
"""

import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tokenmill.core.atomic import link_or_copy, write_atomically
from tokenmill.core.cache import cache_folder
from tokenmill.core.errors import OUT_OF_SPACE_ERRORS, TokenmillError
from tokenmill.core.hashing import FileInfo, checksum, value_checksum
from tokenmill.core.progress import Advance, log, printable, progress, warn
from tokenmill.dataset.manifest import MANIFEST_FILE, Manifest, parse_manifest
from tokenmill.sources.remote.folder import RemoteFolder

_PARALLEL_DOWNLOADS = 8
_CACHE_ADVICE = "Set XDG_CACHE_HOME to a writable folder with room for the dataset."


def download_dataset(url: str, *, recheck: bool = False) -> Path:
    """Return the folder of a complete local copy of the dataset at `url`, downloading as needed.

    The manifest is fetched on every call. With `recheck`, every file is read from the URL too, even
    if it is in the cache, and a damaged file in the cache is replaced.

    Raises:
        TokenmillError: The URL cannot be read or has no dataset, a file there does not match its
            checksum, or the cache cannot be written.
    """
    remote = RemoteFolder(url)
    download = _Download(remote, _fetch_manifest(remote), recheck=recheck)
    if recheck or not download.is_complete():
        with _locked(download.lock_file, remote.name):
            download.run()
    return download.folder


def _fetch_manifest(remote: RemoteFolder) -> bytes:
    return remote.retrying(MANIFEST_FILE, lambda: b"".join(remote.blocks(MANIFEST_FILE)))


@contextmanager
def _locked(lock_file: Path, dataset_name: str) -> Iterator[None]:
    """Hold a file lock for the `with` block, waiting for as long as another process has it.

    `dataset_name` is only for the message about waiting. The file's folder is created if need be,
    and `TokenmillError` is raised if it cannot be written. A killed process releases the lock.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(lock_file)
    with ExitStack() as stack:
        try:
            lock_file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock.acquire(blocking=False))
        except Timeout:
            log.info("Waiting for another process to download %s", printable(dataset_name))
            stack.enter_context(lock.acquire())
        except OSError as error:
            raise _cache_error(lock_file.parent, error) from None
        yield


def _cache_error(path: Path, error: OSError) -> TokenmillError:
    return TokenmillError(f"{path} cannot be written ({error.strerror}). {_CACHE_ADVICE}")


class _Download:
    """The cached copy of one version of a remote dataset, and the work of completing it.

    Attributes:
        folder: The copy, which may not exist yet.
        lock_file: The lock that `run` needs.
    """

    def __init__(self, remote: RemoteFolder, manifest_content: bytes, *, recheck: bool) -> None:
        """Parse the manifest that was fetched from `remote`, and locate its copy in the cache.

        Nothing is downloaded yet. With `recheck`, `run` will also read the files that are already
        cached from the URL. Raises `TokenmillError` if the manifest is damaged.
        """
        self._remote = remote
        self._manifest_content = manifest_content
        self._manifest: Manifest = parse_manifest(manifest_content, remote.name_of(MANIFEST_FILE))
        self._recheck = recheck
        self._versions = cache_folder("datasets") / value_checksum(ascii(remote.name))
        version = self._versions / self._manifest.checksum
        # The folder's name becomes the dataset's name among `Dataset.sources`.
        name = remote.name.partition("::")[0].rstrip("/").rpartition("/")[2]
        self.folder = version / "copy" / (name if name.strip(".") else "dataset")
        self.lock_file = self._versions / "lock"
        self._partial_folder = version / "partial"
        self._is_abandoned = threading.Event()
        self._progress_lock = threading.Lock()

    def is_complete(self) -> bool:
        """Return True if the copy has its manifest, and every file at the right size."""
        return self._has_manifest() and all(map(self._has_file, self._manifest.files))

    def _has_manifest(self) -> bool:
        path = self.folder / MANIFEST_FILE
        return path.is_file() and path.read_bytes() == self._manifest_content

    def _has_file(self, name: str) -> bool:
        return self._manifest.files[name].damage(self.folder / name, read=False) is None

    def run(self) -> None:
        """Download the files that the cached copy lacks, and write its manifest last.

        The caller must hold the lock on `lock_file`. With `recheck`, every file is read from the
        URL and checked, and a damaged cached file is replaced. Raises `TokenmillError` if a remote
        file does not match the manifest.
        """
        files = self._manifest.files
        names = [name for name in files if self._recheck or not self._has_file(name)]
        manifests = self._versions.glob(f"*/copy/*/{MANIFEST_FILE}")
        earlier_copies = [path.parent for path in manifests if path.parent != self.folder]
        if self._recheck:  # what an earlier process downloaded says nothing about the URL now
            shutil.rmtree(self._partial_folder, ignore_errors=True)
        self._partial_folder.mkdir(parents=True, exist_ok=True)

        total_bytes = sum(files[name].size for name in names)
        with (
            progress("Downloading", total_bytes) as advance,
            ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool,
        ):
            tasks = [pool.submit(self._obtain, name, earlier_copies, advance) for name in names]
            try:
                for task in tasks:
                    task.result()
            except BaseException:
                self._is_abandoned.set()
                pool.shutdown(cancel_futures=True)
                raise
        shutil.rmtree(self._partial_folder)

        if not self._has_manifest():
            write_atomically(self.folder / MANIFEST_FILE, self._manifest_content)
            for earlier in earlier_copies:
                warn(
                    f"{self._remote.name} has been replaced, and the new dataset is used. Once "
                    f"nothing reads the old copy, you can delete {earlier.parents[1]}."
                )

    def _obtain(self, name: str, earlier_copies: list[Path], advance: Advance) -> None:
        """Download the dataset's file `name` into the cached copy, and check its checksum.

        `earlier_copies` are the cached folders of other versions of the dataset. If one has the
        same file, that is linked instead. With `recheck`, the remote file is always read. `advance`
        is called with the size in bytes of each block.

        An interrupted download is resumed. A file that does not match the manifest is downloaded
        once more from the start, and `TokenmillError` is raised if it still does not match.
        """
        expected = self._manifest.files[name]
        target = self.folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if self._recheck and expected.damage(target) is None:
            found = self._remote.retrying(name, lambda: self._describe_remote(name, advance))
            self._require_match(name, found)
            return

        partial = self._partial_folder / value_checksum(name)
        if not (self._recheck or partial.exists()):
            for earlier in earlier_copies:
                if expected.damage(earlier / name) is None:
                    link_or_copy(earlier / name, partial)
                    partial.replace(target)
                    return
        found = self._download_rest(name, partial, advance)
        if found != expected:
            # The damage may lie in what a killed process left, or have happened on the way.
            partial.unlink()
            found = self._download_rest(name, partial, lambda amount: None)
        if found != expected:
            partial.unlink()
        self._require_match(name, found)
        partial.replace(target)

    def _describe_remote(self, name: str, advance: Advance) -> FileInfo:
        """Read the remote file `name` without storing it, and return its size and checksum.

        `advance` is called with the size in bytes of each block. A file that is longer than the
        manifest says may not be read to its end.
        """
        sizes = []

        def blocks() -> Iterable[bytes]:
            for block in self._blocks(name, 0, advance):
                sizes.append(len(block))
                yield block

        found_checksum = checksum(blocks())
        return FileInfo(sum(sizes), found_checksum)

    def _download_rest(self, name: str, partial: Path, advance: Advance) -> FileInfo:
        """Append the rest of the remote file `name` to the local file `partial`, or create that.

        Returns the size and checksum of all of `partial`, without checking them. `advance` is
        called with the size in bytes of each block that is downloaded.
        """

        def append_rest() -> None:
            """Download from the present end of `partial`, so that a retry repeats nothing."""
            try:
                with partial.open("ab") as file:
                    for block in self._blocks(name, file.tell(), advance):
                        file.write(block)
                        file.flush()
            except OSError as error:
                if error.errno in OUT_OF_SPACE_ERRORS:
                    raise _cache_error(self.folder, error) from None
                raise

        partial.touch()
        self._remote.retrying(name, append_rest)
        return FileInfo.of(partial)

    def _blocks(self, name: str, start: int, advance: Advance) -> Iterator[bytes]:
        """Yield the remote file `name` in blocks, from the byte offset `start` on.

        `advance` is called with each block's size in bytes. A file that is longer than the manifest
        says is read only as far as the first block that goes beyond that size. Raises
        `TokenmillError` if the download of another file has failed.
        """
        remaining = self._manifest.files[name].size - start
        for block in self._remote.blocks(name, start):
            if self._is_abandoned.is_set():
                raise TokenmillError("The download was stopped.")
            yield block
            with self._progress_lock:
                advance(len(block))
            remaining -= len(block)
            if remaining < 0:
                return

    def _require_match(self, name: str, found: FileInfo) -> None:
        """Raise `TokenmillError` unless `found` is the manifest's size and checksum for `name`.

        Before raising, it fetches the manifest again, to tell a replaced dataset from a damaged
        one.
        """
        expected = self._manifest.files[name]
        if found == expected:
            return
        if _fetch_manifest(self._remote) != self._manifest_content:
            raise TokenmillError(
                f"{self._remote.name} was replaced while it was being read. Open it again."
            )
        fault = "does not match its checksum"
        if found.size != expected.size:
            fault = f"does not have its size of {expected.size:,} bytes"
        raise TokenmillError(
            f"The dataset is damaged: {self._remote.name_of(name)} {fault}. Upload it again, or if "
            "an upload is under way, wait for it."
        )
