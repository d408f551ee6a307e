"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch

import torchrelay as tr
from torchrelay.formats import detect
from torchrelay.torch7 import _converters

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run(page):
    namespace = {"__name__": "__main__"}
    for code in examples(page):
        exec(compile(code, page.name, "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_converters, "_REGISTERED", {})
    torch.manual_seed(0)
    assert run(page)


def test_the_contributors_format_works(tmp_path, monkeypatch):
    example = run(ROOT / "CONTRIBUTING.md")
    monkeypatch.setattr(detect, "_READERS", [(example["matches"], example["read"]), *detect._READERS])
    (tmp_path / "model.flat").write_bytes(b"FLAT" + torch.arange(3.0).numpy().tobytes())
    norm = torch.nn.RMSNorm(3)
    tr.load(tmp_path / "model.flat", model=norm)
    assert norm.weight.tolist() == [0, 1, 2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, heading in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], heading


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []
