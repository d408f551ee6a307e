"""The manual's list of layers. Run this module to write it again."""

from pathlib import Path

from torchrelay.torch7._converters import FAMILIES

PAGE = Path(__file__).parents[2] / "docs" / "torch7.md"
MARKER = "<!-- Generated: python -m tests.torch7.test_docs -->\n"


def current_page():
    rows = [f"| {family} | {', '.join(f'`{name}`' for name in sorted(table))} |" for family, table in FAMILIES.items()]
    start, marker, _ = PAGE.read_text().partition(MARKER)
    return start + marker + "\n".join(["", "| Family | Classes |", "| --- | --- |", *rows, ""])


def test_the_layer_list_is_current():
    assert PAGE.read_text() == current_page(), f"run python -m {__name__}"


if __name__ == "__main__":
    PAGE.write_text(current_page())
