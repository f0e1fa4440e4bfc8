"""Datasets at URLs: on a real S3 server and a web server, both on loopback, and in an archive."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from corpora import all_rows, sentences, write_texts

import tokenmill
from tokenmill import TokenmillError, open_dataset
from tokenmill.core.hashing import FileInfo
from tokenmill.dataset.manifest import read_manifest, write_manifest

IDS = "shards/00000.ids"
# Waits for a line of input, so that several processes start together.
OPEN = """
import sys, s3fs, tokenmill
open_dataset = tokenmill.open_dataset
print(flush=True)
input()
print(sum(int(row.ids.sum()) for row in open_dataset(sys.argv[1])))
"""
# Is killed once it has stored the first 1,000 bytes of the ids.
KILLED = f"""
import os, signal, sys, tokenmill
from tokenmill.sources.remote import web
read_from = web.read_from
def read_and_die(url, start):
    for block in read_from(url, start):
        yield block[:1000] if {IDS!r} in url else block
        if {IDS!r} in url:
            os.kill(os.getpid(), signal.SIGKILL)
web.read_from = read_and_die
tokenmill.open_dataset(sys.argv[1])
"""


@pytest.fixture(scope="module")
def local(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    texts = write_texts(folder / "in.jsonl", sentences(400))
    tokenmill.pretrain(texts, tiny, folder / "data", seq_len=64, val=0.1, workers=1)
    return folder / "data"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("tokenmill.sources.remote.retry._PAUSES", (0,))
    return tmp_path / "cache"


def upload(server, folder, url):
    for path in folder.rglob("*"):
        if path.is_file():
            server.files.pipe_file(f"{url}/{path.relative_to(folder)}", path.read_bytes())
    server.sent.clear()


@pytest.fixture
def url(server, local, tmp_path):
    url = f"s3://bucket/{tmp_path.name}/data"
    upload(server, local, url)
    return url


@pytest.fixture
def web(local):
    """The URL of the dataset on a web server that serves no ranges, and needs no password."""

    class QuietHandler(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    handler = partial(QuietHandler, directory=local.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}/data"
        http.shutdown()


def downloaded_bytes(server):
    return sum(size for path, size in server.sent if not path.endswith("manifest.json"))


def flipped(content):
    return bytes([content[0] ^ 1]) + content[1:]


def test_two_processes_download_each_byte_once(server, url, local):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", OPEN, url], **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    totals = [int(process.communicate(timeout=600)[0]) for process in processes]
    assert totals == [sum(int(row.ids.sum()) for row in open_dataset(local))] * 2

    val = pickle.loads(pickle.dumps(open_dataset(f"{url}/", "val")))
    assert (val.url, val.sources) == (url, ["data"])
    assert downloaded_bytes(server) == sum(info.size for info in val.manifest.files.values())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flipped, "does not match its checksum"),
        (lambda content: content[:-2], "does not have its size"),
        (lambda content: content + b"more", "does not have its size"),
    ],
)
def test_a_damaged_download_is_detected_and_not_kept(server, url, local, damage, message):
    content = (local / IDS).read_bytes()
    server.files.pipe_file(f"{url}/{IDS}", damage(content))
    with pytest.raises(TokenmillError, match=f"damaged: {url}/{IDS} {message}"):
        open_dataset(url)
    server.files.pipe_file(f"{url}/{IDS}", content)
    server.failures = 1
    assert all_rows(url) == all_rows(local)


def test_verify_is_about_the_remote_dataset_and_repairs_the_cache(server, url, local):
    cached = open_dataset(url).folder / IDS
    content = cached.read_bytes()
    cached.write_bytes(flipped(content))
    with pytest.raises(TokenmillError, match=f"run tokenmill verify on {url}"):
        open_dataset(url).require_whole()
    assert tokenmill.verify(url).describe().startswith(f"{url} is whole")
    assert cached.read_bytes() == content

    server.files.pipe_file(f"{url}/{IDS}", flipped(content))
    with pytest.raises(TokenmillError, match=f"{url}/{IDS} does not match"):
        tokenmill.verify(url)
    server.files.rm_file(f"{url}/{IDS}")
    with pytest.raises(TokenmillError, match=f"Cannot read {url}/{IDS}"):
        tokenmill.verify(url)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_killed_download_continues(server, url, local, cache, is_damaged):
    server.files.chmod(url, "public-read", recursive=True)
    address = url.replace("s3:/", os.environ["AWS_ENDPOINT_URL"])
    assert subprocess.run([sys.executable, "-c", KILLED, address]).returncode == -signal.SIGKILL
    start = (local / IDS).read_bytes()[:1000]
    [left] = [path for path in cache.rglob("partial/*") if path.read_bytes() == start]
    if is_damaged:
        left.write_bytes(flipped(start))
    server.sent.clear()
    assert all_rows(address) == all_rows(local)
    size = (local / IDS).stat().st_size
    sent = [count for path, count in server.sent if path.endswith(IDS)]
    assert sent == ([size - 1000, size] if is_damaged else [size - 1000])


def test_a_replaced_dataset_gets_a_new_copy(server, url, local, tmp_path, caplog):
    before = open_dataset(url)
    tokenmill.repack(local, tmp_path / "new", seq_len=32)
    upload(server, tmp_path / "new", url)
    assert all_rows(url) == all_rows(tmp_path / "new")
    assert "has been replaced" in caplog.text
    assert not any(path.endswith(IDS) for path, _ in server.sent)
    assert before[0].ids.tolist() == open_dataset(local)[0].ids.tolist()


@pytest.mark.parametrize(
    "name", ["../../../../../../escaped", "{tmp}/escaped", "a/./b", "manifest.json", "a::escaped"]
)
def test_no_name_in_a_manifest_leads_out_of_the_cache(local, tmp_path, name):
    shutil.copytree(local, tmp_path / "data")
    manifest = read_manifest(local)
    manifest.files[name.format(tmp=tmp_path)] = FileInfo.of(local / IDS)
    write_manifest(tmp_path / "data", manifest)
    with pytest.raises(TokenmillError, match=r"outside its folder|a name that no URL can have"):
        open_dataset(f"local://{tmp_path}/data")
    assert not list(tmp_path.rglob("*escaped"))


def test_every_command_takes_a_url_and_keeps_no_secret(web, local, tmp_path, caplog):
    secret = web.replace("//", "//me:hunter2@") + "?signature=hunter2"
    results = [
        tokenmill.inspect(secret, html=tmp_path / "page.html"),
        tokenmill.inspect(secret, step=0, batch_size=2, seed=0),
        tokenmill.verify(secret),
        tokenmill.repack(secret, tmp_path / "repacked"),
        tokenmill.mix(f"{secret}=1x", tmp_path / "mixed", after=secret),
        tokenmill.export(secret, tmp_path / "text", format="jsonl"),
        tokenmill.inspect(tmp_path / "mixed"),
    ]
    assert results[0].summary.output == results[2].dataset == web
    assert open_dataset(tmp_path / "mixed").sources == [web]
    assert all_rows(tmp_path / "repacked") == all_rows(local)
    assert "password or a signature" in results[-1].provenance.notes[0]

    shown = [caplog.text, *map(repr, results)]
    failures = [
        lambda: open_dataset(secret.replace("/data", "/absent")),
        lambda: tokenmill.mix([secret], tmp_path / "out"),
        lambda: tokenmill.mix({secret: 0}, tmp_path / "out"),
    ]
    for fail in failures:
        with pytest.raises(TokenmillError, match=r"127\.0\.0\.1") as raised:
            fail()
        shown.append(str(raised.value))
    assert "hunter2" not in json.dumps(shown)
    for path in tmp_path.rglob("*"):
        assert "hunter2" not in path.name
        assert path.is_dir() or b"hunter2" not in path.read_bytes()


def test_a_wrong_url_is_named_without_its_password(server):
    with pytest.raises(TokenmillError, match=r"Cannot read s3://bucket/absent/manifest\.json"):
        open_dataset("s3://bucket/absent")
    with pytest.raises(TokenmillError, match="Cannot read s3://bucket/absent") as raised:
        open_dataset("s3://me:hunter2@bucket/absent")
    assert "hunter2" not in str(raised.value)


def test_an_archive_a_file_url_and_an_unusable_cache(local, tmp_path, monkeypatch):
    archive = shutil.make_archive(tmp_path / "all", "zip", local.parent)
    assert all_rows(f"zip://data::{archive}") == all_rows(f"file://{local}") == all_rows(local)
    monkeypatch.setenv("XDG_CACHE_HOME", archive)
    with pytest.raises(TokenmillError, match="Set XDG_CACHE_HOME"):
        open_dataset(f"zip://data::{archive}")
