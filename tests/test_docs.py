"""The manual's examples run, its links lead somewhere, and it covers every public name, command and warning."""

import ast
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import torchrelay as tr
from benchmarks import headlines
from tests.support.api import core_names, example_of, integration_names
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
        listed = re.findall(r"^::: torchrelay\.(integrations\S+)", text_of(REFERENCE), re.MULTILINE)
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
    listed = re.findall(r"^::: torchrelay\.(\S+)", text_of(REFERENCE), re.MULTILINE)
    assert core_names().keys() - set(listed) == {"ConvertReport"}  # It is listed as torch7.ConvertReport.
    assert re.findall(r"^\$ torchrelay (\w+) --help", text_of(ROOT / "docs" / "commands.md"), re.MULTILINE) == list(
        main.list_commands(None)
    )


def wording(node):
    """The text of a string expression, with … for what is filled in."""
    if isinstance(node, ast.JoinedStr):
        return "".join(map(wording, node.values))
    if isinstance(node, ast.BinOp):
        return wording(node.left) + wording(node.right)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else "…"


@pytest.mark.slow
def test_troubleshooting_quotes_real_messages_and_every_warning():
    """A warning counts if its sentence is written in the call that gives or queues it."""
    quotes = re.findall(r'^\| "(.*?)" \|', text_of(ROOT / "docs" / "troubleshooting.md"), re.MULTILINE)
    nodes = [node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(text_of(path)))]
    messages = "\n".join(wording(node) for node in nodes if isinstance(node, ast.JoinedStr | ast.Constant))
    assert [quote for quote in quotes if quote not in messages] == []

    gives_warning = re.compile(r"(warnings\.)?warn|.*\.(once|warnings\.append|findings\.append)")
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.args]
    warnings = [wording(call.args[0]) for call in calls if gives_warning.fullmatch(ast.unparse(call.func))]
    sentences = [text for text in warnings if re.search("[a-z]", text)]
    assert len(sentences) > 10
    assert [text for text in sentences if not any(quote in text for quote in quotes)] == []
