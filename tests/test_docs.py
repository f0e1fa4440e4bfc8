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
# A fenced example, and the `output` block that follows it after one empty line, if there is one.
BLOCK = re.compile(
    r"^```(?P<language>sh|python)\n(?P<code>(?:.*\n)*?)```$"
    r"(?:\n\n```output\n(?P<output>(?:.*\n)*?)```$)?",
    re.MULTILINE,
)
# The file and the anchor of a link within the repository. Either may be empty.
LOCAL_LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
INTERPRETERS = {"sh": ["bash", "-euo", "pipefail", "-c"], "python": [sys.executable, "-c"]}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def printed_by(page, folder):
    """Run a page's examples in `folder`, and yield each match of `BLOCK` with what it prints."""
    for name in ("docs", "src", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for block in BLOCK.finditer(page.read_text("utf-8")):
        done = subprocess.run(
            [*INTERPRETERS[block["language"]], block["code"]],
            cwd=folder,
            env={**os.environ, "PATH": path},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{block['code']}\n{done.stderr}"
        yield block, done.stdout


def shows(shown, printed):
    """Return True if an `output` block matches what was printed, but for white space."""
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown, printed, flags)


def pages_with_examples():
    """Yield a test parameter for each page that has examples to run."""
    for page in PAGES:
        if BLOCK.search(page.read_text("utf-8")):
            marks = () if name_of(page) in QUICK_PAGES else pytest.mark.slow
            yield pytest.param(page, marks=marks, id=name_of(page))


def anchors_of(page):
    """Return the anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


@pytest.mark.parametrize("page", list(pages_with_examples()))
def test_the_examples_print_what_the_page_shows(page, tmp_path, real_tokenizer):
    for name in HUB_NAME.findall(page.read_text("utf-8")):
        real_tokenizer(name)  # Skips the test if the hub does not give it.
    for block, printed in printed_by(page, tmp_path):
        if block["output"] is not None:
            assert shows(block["output"], printed), f"{block[0]}\nprinted:\n{printed}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_output_that_is_shown_is_checked(page):
    text = page.read_text("utf-8")
    shown = [block["output"] for block in BLOCK.finditer(text) if block["output"] is not None]
    assert len(shown) == text.count("```output")
    assert not any(shows(each, "something else") for each in shown)


def test_the_reference_is_current():
    pytest.importorskip("torch")
    for name, text in runpy.run_path(str(ROOT / "scripts/write-reference"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text("utf-8") == text, "Run scripts/write-reference."


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in LOCAL_LINK.findall(page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            assert anchor in anchors_of(linked)


def test_every_public_name_is_listed():
    page_names = ("commands.md", "model-commands.md", "classes.md", "python.md")
    pages = (ROOT / "docs" / name for name in page_names)
    listed = "".join(page.read_text("utf-8") for page in pages)
    packages = {"asm": tokenmill.asm, "model": tokenmill.model, "vocab": tokenmill.vocab}
    names = [name for name in tokenmill.__all__ if name not in packages]
    names += [
        f"{package}.{name}" for package, module in packages.items() for name in module.__all__
    ]
    assert [name for name in names if not re.search(rf"tokenmill\.{name}\b", listed)] == []
