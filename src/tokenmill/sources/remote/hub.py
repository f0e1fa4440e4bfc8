"""Repositories of the Hugging Face hub.

One commit is listed, once, and read from then on. So a push cannot change a file in the middle of
a run, and no worker needs to list anything.
"""

import glob
import re
from typing import Any

from tokenmill.sources.input_file import InputFile, Listing
from tokenmill.sources.remote.retry import retrying
from tokenmill.sources.remote.stores import locate

_TIMEOUT = 60


def is_repository(url: str) -> bool:
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


def list_files(url: str) -> Listing:
    return retrying(url, lambda: _list_files(url))


def _list_files(url: str) -> Listing:
    from fsspec.utils import glob_translate
    from huggingface_hub import HfApi, hf_hub_url

    filesystem, typed = locate(url)
    filesystem.invalidate_cache()
    place, api = filesystem.resolve_path(typed), HfApi()
    repo, path, kind = place.repo_id, place.path_in_repo, place.repo_type
    commit = api.repo_info(repo, revision=place.revision, repo_type=kind).sha
    at: dict[str, Any] = {"repo_type": kind, "revision": commit}
    how, entries = "file", api.get_paths_info(repo, [path], **at) if path else []
    if not entries and glob.has_magic(path):
        folder = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        deep = "**" in path or "/" in path[len(folder) + 1 :]
        tree = api.list_repo_tree(repo, folder or None, recursive=deep, **at)
        how, entries = "glob", [each for each in tree if re.match(glob_translate(path), each.path)]
    elif path and not entries:
        raise FileNotFoundError(f"{repo} has no {path}")
    elif not (entries and hasattr(entries[0], "blob_id")):
        how, entries = "folder", list(api.list_repo_tree(repo, path or None, recursive=True, **at))
    root = place.unresolve().removesuffix(path).rstrip("/")
    files = []
    for entry in entries:
        if hasattr(entry, "blob_id") and hasattr(entry, "size"):
            name, address = f"hf://{root}/{entry.path}", hf_hub_url(repo, entry.path, **at)
            inner = entry.path[len(path) :] if how == "folder" else entry.path.rpartition("/")[2]
            file = InputFile(name, name, entry.size, entry.blob_id, address=address)
            files.append((inner.lstrip("/"), file))
    return how, files


def fetch(file: InputFile, start: int, end: int) -> bytes:
    from huggingface_hub import utils

    headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    hub: Any = utils
    response = hub.get_session().get(
        file.address, headers=hub.build_hf_headers() | headers, timeout=_TIMEOUT
    )
    response.raise_for_status()
    block: bytes = response.content
    return block
