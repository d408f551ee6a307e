"""Imports run one way, private names and system calls stay fenced, and the file tools need no PyTorch."""

import ast
import functools
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchrelay as tr

SOURCE = Path(tr.__file__).parent
FILES = sorted(SOURCE.rglob("*.py"))
MAY_IMPORT = {
    "_fs": set(),  # which every package may import
    "_torch": {"torch"},
    "formats": set(),
    "weights": {"formats"},
    "checkpoint": {"weights", "formats", "_torch", "torch"},
    "torch7": {"weights", "formats", "_torch", "torch"},
    "cli": {"torch7", "weights", "formats"},
    "parallel": {"_torch", "torch"},
    "data": {"parallel", "_torch", "torch"},
    "sync": {"_torch", "torch"},
    "softmax": {"_torch", "torch"},
    "tuning": {"softmax", "_torch", "torch"},
    "integrations": {"checkpoint", "data", "parallel", "_torch", "torch"},
    "ops": {"softmax", "tuning"},
}
# Within parallel/, a part imports only from the levels below its own.
ENGINE_LEVELS = [
    {"context", "options", "origins", "patching"},
    {"turns", "batch"},
    {"comm", "state"},
    {"replica", "combine"},
    {"autograd", "check"},
    {"driver"},
    {"workers", "torchrun", "ladder", "methods"},
    {"fsdp"},
    {"engine"},
    {"api"},
    {"verification"},
]


def name_of(path):
    return ".".join(("torchrelay", *path.relative_to(SOURCE).with_suffix("").parts)).removesuffix(".__init__")


MODULES = {name_of(path): path for path in FILES}


@functools.cache
def nodes(path):
    return list(ast.walk(ast.parse(path.read_text())))


def imports(path):
    """The modules that a file imports anywhere, inside functions too. Of torch's, also the names taken from them."""
    names = set()
    for node in nodes(path):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            full = {f"{node.module}.{alias.name}" for alias in node.names}
            names |= {name if name in MODULES or not name.startswith("torchrelay") else node.module for name in full}
    return {name for name in names if name.partition(".")[0] in ("torch", "torchrelay")}


def packages(paths):
    tops = {name.removeprefix("torchrelay.").partition(".")[0] for path in paths for name in imports(path)}
    return tops & {*MAY_IMPORT, "torch"} - {"_fs"}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_import_directions(package):
    paths = set((SOURCE / package).rglob("*.py")) - {SOURCE / "weights/loader/probe.py"}  # a script, never imported
    assert packages(paths) <= MAY_IMPORT[package] | {package}


def test_every_package_has_a_rule_and_leaf_modules_import_none():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == set(MAY_IMPORT)
    assert packages(path for path in SOURCE.glob("_[a-z]*.py") if path.name != "_job.py") == set()
    assert packages([SOURCE / "_job.py"]) <= {"torch", "_torch"}  # when the store is first asked for


def test_import_directions_in_the_engine():
    level = {part: number for number, parts in enumerate(ENGINE_LEVELS) for part in parts}
    for name, path in MODULES.items():
        if name.startswith("torchrelay.parallel."):
            own = name.split(".")[2]
            others = {other.split(".")[2] for other in imports(path) if other.startswith("torchrelay.parallel.")}
            assert [other for other in others - {own} if level[other] >= level[own]] == [], name


def test_no_import_circle():
    """The top package is left out, since it loads its names on first use."""
    graph = {name: imports(path) & MODULES.keys() for name, path in MODULES.items() if name != "torchrelay"}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


def test_system_calls_are_in_one_module():
    fenced = re.compile(r"CDLL|pythonapi|/proc/")
    assert [name for name, path in MODULES.items() if fenced.search(path.read_text())] == ["torchrelay._os"]


def test_private_names_of_other_libraries_are_in_one_module():
    """Among the files that use torch, an attribute with an underscore must be one that our own source defines."""
    ours = {"_asdict", "_replace", "_make", "_fields", "_field_defaults", "_exit"}  # Python's are public.
    ours |= {"_dynamic_function_reduce", "_reconstructor"}  # cloudpickle's and copyreg's
    others = [path for path in FILES if name_of(path) not in ("torchrelay._torch.private", "torchrelay._torch.fsdp")]
    users = [path for path in others if "torch" in packages([path])]
    for node in (node for path in others for node in nodes(path)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Attribute | ast.Name):
            ours.add(node.attr if isinstance(node, ast.Attribute) else node.id)
    for path in users:
        used = {node.attr for node in nodes(path) if isinstance(node, ast.Attribute)} - ours
        used |= {part for name in imports(path) if name.startswith("torch.") for part in name.split(".")}
        assert [name for name in used if re.match("_[a-zA-Z]", name)] == [], path


def test_without_torch_a_torch_feature_says_what_to_install():
    code = (
        "import sys; sys.modules['torch'] = None; import torchrelay as tr; tr.release, tr.torch7.load; tr.parallelize"
    )
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "torchrelay.parallelize needs the package 'torch'" in error and "pip install '.[torch]'" in error
