"""Fixtures for all tests: tokenizers, real data, a private cache and a private Ray cluster."""

import functools
import logging
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Checking a new tokenizer against AutoTokenizer takes seconds, so only its own tests turn it on.
os.environ["TOKENMILL_ASK_TRANSFORMERS"] = "0"


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Give tokenmill an empty cache folder, but keep the user's downloads from the hub."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(usual / "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def default_log_level():
    """Undo the log level of any command line that an earlier test ran in this process."""
    logging.getLogger("tokenmill").setLevel(logging.NOTSET)


@pytest.fixture
def fast_for_any_size(monkeypatch):
    """Use a fast engine even for a job so small that the reference engine would get it."""
    monkeypatch.setattr("tokenmill.build.sizing.TINY_SHARE", 0)


HUB_TOKENIZERS = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
DATA_TOKENIZERS = {
    "qwen3": "qwen3",
    "deepseek": "deepseek-coder",
    "llama": "llama/tokenizer.model",
    "asm4000": "asm4000/Assembly-tokenizer.model",
    "nano": "nano/tokenizer_16384.json",
}


def hub_folder(repository):
    """Return the cache folder with a hub model's tokenizer files, or skip the test."""
    from tokenmill import TokenmillError
    from tokenmill.tokenizer.files.hub_download import download_tokenizer

    try:
        return download_tokenizer(repository, None)
    except TokenmillError as error:
        pytest.skip(f"the hub does not serve {repository}: {error}")


def real_data_folder():
    """Return the folder that TOKENMILL_TEST_DATA names, or skip the test."""
    folder = os.environ.get("TOKENMILL_TEST_DATA")
    if not folder:
        pytest.skip("set TOKENMILL_TEST_DATA to a folder of real data (see docs/architecture.md)")
    return Path(folder)


@pytest.fixture(scope="session")
def data():
    return real_data_folder()


@pytest.fixture(scope="session")
def real_tokenizer():
    """A function from a short name or a hub name to a real tokenizer's path. It may skip."""

    @functools.cache
    def find(name):
        if name in DATA_TOKENIZERS:
            return real_data_folder() / "tokenizers" / DATA_TOKENIZERS[name]
        return hub_folder(HUB_TOKENIZERS.get(name, name))

    return find


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small byte-level tokenizer that puts <s> first and ends with </s>."""
    from corpora import train_tiny_tokenizer

    return train_tiny_tokenizer(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def small_shards(monkeypatch):
    """Divide even a small input into many shards."""
    monkeypatch.setattr("tokenmill.sources.plan.SMALLEST_SHARD", 2000)


@pytest.fixture
def ray_environment():
    """Environment variables with which a command starts a private Ray cluster, on loopback."""
    pytest.importorskip("ray")
    # Ray puts Unix sockets there, whose paths must be shorter than pytest's folders.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short_path:
        yield {
            **os.environ,
            "RAY_ADDRESS": "",
            "RAY_TMPDIR": short_path,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A `mock_hub.MockHub` with an empty cache, at which this process's hub client points."""
    from mock_hub import serve_hub

    with serve_hub(tmp_path / "hub-home", monkeypatch) as server:
        yield server
