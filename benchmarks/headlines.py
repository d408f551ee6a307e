"""The README's figures, which are copied from the tables of docs/benchmarks.md. Run this module to copy them again."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE, README = ROOT / "docs" / "benchmarks.md", ROOT / "README.md"
# A field is {benchmark|pattern}: the ratio in the first row of that benchmark's section in which the pattern is found.
# {benchmark|pattern|ours} is our own cost in that row.
FIGURES = {
    "A training step on 2 replicas": "{training|replicas against DDP} times DDP's speed, and "
    "{training|against one process} times one process's. Under `torchrun`, {training|ranks against DDP} times DDP's",
    "With micro-batches, on a slow link": "{network|^1 Gb/s[^:]} times DDP's speed at 1 Gb/s, and "
    "{network|^10 Gb/s[^:]} at 10 Gb/s",
    "Micro-batches against an accumulation loop": "{micro_batches|on 2, loss inside} times its speed with the loss "
    "inside the module, and {micro_batches|on 2, loss outside} with a loss that sees the whole batch",
    "Activations with 32 micro-batches": "{micro_batches|^Activations} times less memory than the whole batch's",
    "Saving and loading 1 GB": "{checkpoint|^save} times the speed of `torch.save` with a sync, and {checkpoint|^load} "
    "times that of `torch.load`",
    "Releasing 1 GB of weights out of 3": "{release|^release|ours} in {release|^release.*memory|ours}: "
    "{release|^release} times the speed of a torch script that does not sync, or {release|^release.*imports} without "
    "its imports",
    "Softmax on images, forward": "{softmax|channels-last forward} times torch's speed channels-last, and "
    "{softmax|channel-first forward} channel-first",
}
_FIELD = re.compile(r"\{(\w+)\|(.*?)(\|ours)?\}")


def with_section(text, name, body):
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    return f"{text[: text.index(opening)]}{opening}\n\n{body}\n\n{text[text.index(closing) :]}"


def current_readme():
    """A figure whose benchmark has no table yet is left out."""
    sections = dict(re.findall(r"<!-- (\w+) -->(.*?)<!-- /", PAGE.read_text(), re.DOTALL))
    tables = {
        name: [row.split(" | ") for row in re.findall(r"^\| (.*) \|$", text, re.MULTILINE)]
        for name, text in sections.items()
    }

    def figure(field):
        cells = [cells for cells in tables[field[1]] if re.search(field[2], " | ".join(cells))]
        if not cells:
            raise LookupError(f"{PAGE} has no row for {field[0]}. Change FIGURES in {__file__}.")
        return cells[0][1] if field[3] else f"{float(cells[0][-1].split()[0]):.3g}"

    measured = {task: text for task, text in FIGURES.items() if all(tables[name] for name, *_ in _FIELD.findall(text))}
    rows = [f"| {task} | {_FIELD.sub(figure, text)} |" for task, text in measured.items()]
    return with_section(README.read_text(), "figures", "\n".join(["| Task | Result |", "| --- | --- |", *rows]))


if __name__ == "__main__":
    README.write_text(current_readme())
