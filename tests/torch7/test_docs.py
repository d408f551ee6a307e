"""The manual's list of layers. Run this module to write it again."""

from pathlib import Path

from torchrelay.weights.lua_nn.layer import by_class
from torchrelay.weights.lua_nn.packages import PACKAGES

PAGE = Path(__file__).parents[2] / "docs" / "torch7.md"
MARKER = "<!-- Generated: python -m tests.torch7.test_docs -->\n"


def current_page():
    rows = []
    for package, table in PACKAGES.items():
        names = sorted({name for name, spec in by_class(table) if spec.convert or spec.read_as})
        rows.append(f"| {package} | {', '.join(f'`{name}`' for name in names)} |")
    start, marker, _ = PAGE.read_text().partition(MARKER)
    return start + marker + "\n".join(["", "| Package | Classes |", "| --- | --- |", *rows, ""])


def test_the_layer_list_is_current():
    assert PAGE.read_text() == current_page(), f"run python -m {__name__}"


if __name__ == "__main__":
    PAGE.write_text(current_page())
