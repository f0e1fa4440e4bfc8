"""Runs the `sh` and `python` blocks of each page, in order, in a copy of the checkout's text.

An `output` block must be what the block before it prints, where `...` stands for any text.
"""

import doctest
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# Each command is a process of its own, so the other pages are left to `-m slow`.
QUICK_PAGES = {"README.md", "docs/guides/preference.md", "docs/guides/retrieval.md"}
HUB_NAME = re.compile(r"(?:HuggingFaceTB|openai-community|sentence-transformers)/[\w-]+")
BLOCK = re.compile(r"(?m)^```(sh|python)\n((?:.*\n)*?)```$(?:\n\n```output\n((?:.*\n)*?)```$)?")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def printed_by(page, folder):
    """Each block with what it prints."""
    for name in ("docs", "src", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for block in BLOCK.finditer(page.read_text("utf-8")):
        runner = ["bash", "-euo", "pipefail", "-c"] if block[1] == "sh" else [sys.executable, "-c"]
        done = subprocess.run(
            [*runner, block[2]],
            cwd=folder,
            env={**os.environ, "PATH": path},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{block[2]}\n{done.stderr}"
        yield block, done.stdout


def shows(shown, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, printed, flags)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (name_of(page) not in QUICK_PAGES))
        for page in PAGES
        if BLOCK.search(page.read_text("utf-8"))
    ],
    ids=name_of,
)
def test_the_examples_print_what_the_page_shows(page, tmp_path, real_tokenizer):
    for name in HUB_NAME.findall(page.read_text("utf-8")):
        real_tokenizer(name)  # skips where the hub does not give it
    for block, printed in printed_by(page, tmp_path):
        assert block[3] is None or shows(block[3], printed), f"{block[0]}\nprinted:\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_output_that_is_shown_is_checked(page):
    text = page.read_text("utf-8")
    shown = [block[3] for block in BLOCK.finditer(text) if block[3] is not None]
    assert len(shown) == text.count("```output")
    assert not any(shows(each, "something else") for each in shown)


def test_the_reference_is_current():
    pytest.importorskip("torch")
    for name, text in runpy.run_path(str(ROOT / "scripts/write-reference"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "Run scripts/write-reference."


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_every_public_name_is_listed():
    pages = (ROOT / "docs" / name for name in ("commands.md", "classes.md", "python.md"))
    listed = "".join(page.read_text("utf-8") for page in pages)
    packages = {"asm": tokenmill.asm, "model": tokenmill.model, "vocab": tokenmill.vocab}
    names = [name for name in tokenmill.__all__ if name not in packages]
    names += [
        f"{package}.{name}" for package, module in packages.items() for name in module.__all__
    ]
    assert [name for name in names if not re.search(rf"tokenmill\.{name}\b", listed)] == []
