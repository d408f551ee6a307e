"""Imports point one way, and the file tools need no PyTorch."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import torchrelay as tr

SOURCE = Path(tr.__file__).parent
MAY_IMPORT = {
    "formats": set(),
    "weights": {"formats"},
    "checkpoint": {"weights", "formats", "torch"},
    "torch7": {"weights", "formats", "torch"},
    "cli": {"torch7", "weights", "formats"},
    "parallel": {"torch"},
    "sync": {"torch"},
    "ops": {"torch"},
}


def imports(paths):
    """Which of our packages, and whether torch, the files import anywhere, inside functions too."""
    names = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    tops = {name.removeprefix("torchrelay.").partition(".")[0] for name in names if name.startswith("torch")}
    return tops & {*MAY_IMPORT, "torch"}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_import_directions(package):
    assert imports((SOURCE / package).rglob("*.py")) <= MAY_IMPORT[package] | {package}


def test_every_package_has_a_rule_and_leaf_modules_import_none():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == set(MAY_IMPORT)
    assert imports(SOURCE.glob("_[a-z]*.py")) == set()


def test_without_torch_a_torch_feature_says_what_to_install():
    code = (
        "import sys; sys.modules['torch'] = None; import torchrelay as tr; tr.release, tr.torch7.load; tr.parallelize"
    )
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "torchrelay.parallelize needs the package 'torch'" in error and "pip install '.[torch]'" in error
