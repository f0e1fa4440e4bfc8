"""Runs the `sh` and `python` blocks of each page, in order, in a copy of the checkout's text."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Each command is a process of its own, so the other pages are left to `-m slow`.
QUICK_PAGES = {"README.md", "preference.md"}


def blocks(page):
    return re.findall(r"(?ms)^```(sh|python)\n(.*?)^```$", page.read_text("utf-8"))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name not in QUICK_PAGES))
        for page in PAGES
        if blocks(page)
    ],
)
def test_the_examples_run(page, tmp_path, real_tokenizer):
    real_tokenizer("gpt2")  # skips where the hub is out of reach
    for folder in ("docs", "src", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for language, code in blocks(page):
        runner = ["bash", "-euc"] if language == "sh" else [sys.executable, "-c"]
        done = subprocess.run(
            [*runner, code],
            cwd=tmp_path,
            env={**os.environ, "PATH": path},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, f"{code}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_every_public_name_is_listed():
    listed = (ROOT / "docs/python.md").read_text("utf-8")
    packages = {"asm": tokenmill.asm, "model": tokenmill.model, "vocab": tokenmill.vocab}
    names = [name for name in tokenmill.__all__ if name not in packages]
    names += [
        f"{package}.{name}" for package, module in packages.items() for name in module.__all__
    ]
    assert [name for name in names if not re.search(rf"`{name}[`(]", listed)] == []
