"""Every example in the README, the docs and `examples/` runs as it stands."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fuser

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = [p for p in sorted((ROOT / "examples").glob("*.py")) if "__main__" not in p.read_text()]
"""The others download a model, and have tests of their own that give them a small one."""
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def name(path):
    return path.name


@pytest.fixture
def elsewhere(tmp_path, monkeypatch, fresh):
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    return tmp_path


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name)
def test_a_pages_examples_run(page, elsewhere):
    script = elsewhere / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    runpy.run_path(str(script))


def test_the_architecture_page_shows_what_its_code_prints(elsewhere, capsys, monkeypatch):
    monkeypatch.setenv("FUSER_TARGET", "auto")
    text = (ROOT / "docs" / "architecture.md").read_text()
    listings = re.findall(r"^```output\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert listings
    scope = {}
    for code, listing in zip(BLOCK.findall(text), listings, strict=True):
        exec(code, scope)
        assert capsys.readouterr().out.strip() == listing.strip()


@pytest.mark.parametrize("example", SCRIPTS, ids=name)
def test_an_example_runs_and_compiles_something(example, elsewhere):
    runpy.run_path(str(example))
    assert fuser.stats().kernels_compiled


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_scripts_and_source_files_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", text)]
    scripts = [ROOT / script for script in re.findall(r"\bscripts/[\w-]+(?:\.py)?", text)]
    named = re.findall(r"`((?:fuser|codegen|concretize|tests|benchmarks)/[\w./]+)`", text)
    scripts += [ROOT / path for path in named]
    assert [path for path in links + scripts if not path.exists()] == []


def test_every_public_name_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    methods = [method for method in vars(fuser.FusionDefinition) if not method.startswith("_")]
    assert [public for public in (*fuser.__all__, *methods) if public not in manual] == []


def test_the_demo_checks_both_fusions_and_a_transformer():
    command = [sys.executable, "-m", "fuser", "demo", "--calls", "40"]
    output = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    assert re.search(r"sliding window\s+40\s", output)
    assert re.search(r"nanoGPT heads\s+40\s", output)
    assert "largest difference from eager" in output
