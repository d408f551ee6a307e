"""The manual's examples run, its links lead somewhere, and it covers every public name and command."""

import ast
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import torchrelay as tr
from benchmarks import headlines
from scripts import reference
from tests.support.api import core_names, example_of, integration_names
from tests.support.jobs import agent, finish
from torchrelay.cli import main
from torchrelay.formats import detect
from torchrelay.torch7 import _converters

ROOT = Path(__file__).parent.parent
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "examples" / "README.md", *DOCS]
REFERENCE = ROOT / "docs" / "reference.md"
HEAVY = re.compile(r"parallelize|tune\(|[sS]patial_?[sS]oftmax|fully_shard|transformers|lightning|convert\(")


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def case(name, blocks):
    marks = [pytest.mark.slow] if HEAVY.search("".join(blocks)) else []
    return pytest.param(blocks, id=name, marks=marks)


def run(blocks, **names):
    namespace = {"__name__": "__main__", **names}
    for code in blocks:
        exec(compile(code, "<example>", "exec"), namespace)
    return namespace


def docstring_cases():
    documented = core_names()
    for name, value in core_names().items():
        if isinstance(value, type):
            documented |= {f"{name}.{key}": each for key, each in vars(value).items() if inspect.isfunction(each)}
    return [case(name, [example_of(value)]) for name, value in documented.items() if example_of(value)]


@pytest.fixture
def new_user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_converters, "_REGISTERED", {})
    torch.manual_seed(0)


@pytest.mark.usefixtures("new_user")
@pytest.mark.filterwarnings("error::torchrelay.TorchrelayWarning")
class TestExamples:
    """An example passes if it ends with no error, no failed assertion of its own, and no warning of ours."""

    @pytest.mark.parametrize("blocks", [case(page.name, blocks_of(page)) for page in PAGES if blocks_of(page)])
    def test_in_pages(self, blocks):
        run(blocks)

    @pytest.mark.parametrize("blocks", docstring_cases())
    def test_in_docstrings(self, blocks):
        run(blocks, torch=torch, np=np, tr=tr, torch7=tr.torch7)

    @pytest.mark.slow
    def test_in_the_integrations(self):
        names = {name.rpartition(".")[2]: value for name, value in integration_names().items()}
        listed = [name for name in reference.ENTRY.findall(text_of(REFERENCE)) if name.startswith("integrations")]
        assert set(listed) == integration_names().keys()
        for value in names.values():
            run([example_of(value)], torch=torch, tr=tr, **names)


@pytest.mark.slow
def test_the_readme_shows_what_the_commands_print(new_user):
    run(blocks_of(ROOT / "README.md"))
    parts = str(tr.inspect("run", depth=1)).split("\n\n")[1]
    release = str(tr.release("run", "model.safetensors")).partition("  size")[0]  # The header's size may vary.
    assert parts in text_of(ROOT / "README.md") and release in text_of(ROOT / "README.md")


def test_the_readmes_figures_are_the_benchmarks():
    assert text_of(ROOT / "README.md") == headlines.current_readme(), "run python -m benchmarks.headlines"


def test_the_contributors_format_works(tmp_path, monkeypatch):
    example = run(blocks_of(ROOT / "CONTRIBUTING.md"))
    monkeypatch.setattr(detect, "_READERS", [(example["matches"], example["read"]), *detect._READERS])
    (tmp_path / "model.flat").write_bytes(b"FLAT" + torch.arange(3.0).numpy().tobytes())
    norm = torch.nn.RMSNorm(3)
    tr.load(tmp_path / "model.flat", model=norm)
    assert norm.weight.tolist() == [0, 1, 2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    """`make docs` checks the site's links. These are the links of the plain Markdown."""
    for path, heading in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], heading


def test_every_page_and_example_is_listed():
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in text_of(ROOT / "README.md")] == []
    scripts = {path.name for path in ROOT.glob("examples/*.py")} - {"digits.py"}  # which the others import
    assert scripts == set(re.findall(r"\]\((\w+\.py)\)", text_of(ROOT / "examples" / "README.md")))


def test_the_reference_has_every_name_and_command():
    listed = reference.ENTRY.findall(text_of(REFERENCE))
    assert core_names().keys() - set(listed) == {"ConvertReport"}  # It is listed as torch7.ConvertReport.
    assert re.findall(r"^## (\w+)", text_of(ROOT / "docs" / "commands.md"), re.MULTILINE) == main.list_commands(None)


def test_the_reference_says_what_the_source_says():
    for page, text in reference.current_pages().items():
        assert text_of(page) == text, "run python -m scripts.reference"


BOTH_SCRIPTS = """
import os, runpy, torch
os.chdir(os.path.dirname(__file__))
for name in "before", "after":
    found = runpy.run_path(f"{name}.py")
    if os.environ["RANK"] == "0":
        torch.save([found[key].state_dict() for key in ("net", "ema")] + [found["accuracy"], found["text"]], name)
"""


@pytest.mark.slow
def test_the_ddp_script_trains_alike_before_and_after_moving_over(tmp_path):
    page = text_of(ROOT / "docs" / "migrating.md")
    common, before, after = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    before = before.replace("dist.destroy_process_group()", "")  # One job serves both.
    for name, code in ("before", before), ("after", after):  # The two shuffle in different ways.
        (tmp_path / f"{name}.py").write_text(common + code.replace("shuffle=True", "shuffle=False"))
    (tmp_path / "both.py").write_text(BOTH_SCRIPTS)
    with agent(2, tmp_path / "both.py", forked=["torch._dynamo"], CUDA_VISIBLE_DEVICES="") as job:
        assert "TorchrelayWarning" not in finish(job)
    *old, old_accuracy, old_text = torch.load(tmp_path / "before")
    *new, accuracy, text = torch.load(tmp_path / "after")
    torch.testing.assert_close(new, old, atol=1e-3, rtol=0)  # float16's rounding
    assert accuracy == old_accuracy == 1 and text == old_text == list(range(8))


def wording(node):
    """The text of a string expression, with … for what is filled in."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(wording, node.values))
    if isinstance(node, ast.BinOp):
        return wording(node.left) + wording(node.right)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else "…"


@pytest.mark.slow
def test_troubleshooting_quotes_real_messages():
    quotes = re.findall(r'^\| "(.*?)" \|', text_of(ROOT / "docs" / "troubleshooting.md"), re.MULTILINE)
    nodes = [node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(text_of(path)))]
    messages = "\n".join(wording(node) for node in nodes if isinstance(node, ast.JoinedStr | ast.Constant))
    assert quotes and [quote for quote in quotes if quote not in messages] == []
