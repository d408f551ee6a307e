"""Copies docstrings into docs/reference.md, and `--help` into docs/commands.md: `python -m scripts.reference`."""

import ast
import copy
import operator
import re
from pathlib import Path

import click

import torchrelay
from torchrelay.cli import main

ROOT = Path(__file__).resolve().parents[1]
ENTRY = re.compile(r"^- \[`([\w.]+).*", re.MULTILINE)  # a public name's line in the reference


def entry(name):
    """The name's signature, the first sentence of its docstring, and a link to the file that has the rest."""
    module, _, bare = name.rpartition(".")
    if module.startswith("integrations"):  # These are slow to import.
        path = f"src/torchrelay/{module.replace('.', '/')}.py"
    else:
        path = f"src/{operator.attrgetter(name)(torchrelay).__module__.replace('.', '/')}.py"
    tree = ast.parse((ROOT / path).read_text(encoding="utf-8"))
    node = [node for node in tree.body if getattr(node, "name", None) == bare][-1]
    sentence = re.split(r"(?<=\.)\s", ast.get_docstring(node))[0].replace("\n", " ")
    return f"- [`{name}{_signature(node)}`](../{path}): {sentence}"


def _signature(node):
    if isinstance(node, ast.ClassDef):
        node = next((each for each in node.body if getattr(each, "name", None) == "__init__"), None)
        if node is None:
            return ""
    for each in ast.walk(node.args):
        if isinstance(each, ast.arg):
            each.annotation = None
    return "(" + re.sub(r"^self(, )?", "", ast.unparse(node.args)) + ")"


def help_of(name):
    command = copy.copy(main.get_command(None, name) if name else main)
    if name == "average":  # The page says once that it has the options of release.
        shared = {each.name for each in main.get_command(None, "release").params} - {"best"}
        command.params = [each for each in command.params if each.name not in shared]
    context = click.Context(command, info_name=f"torchrelay {name}".strip(), terminal_width=100, help_option_names=[])
    return f"```text\n{command.get_help(context)}\n```"


def current_pages():
    reference, commands = ROOT / "docs" / "reference.md", ROOT / "docs" / "commands.md"
    usage = re.compile(r"```text\nUsage: torchrelay ?([a-z_]*).*?```", re.DOTALL)
    return {
        reference: ENTRY.sub(lambda line: entry(line[1]), reference.read_text(encoding="utf-8")),
        commands: usage.sub(lambda block: help_of(block[1]), commands.read_text(encoding="utf-8")),
    }


if __name__ == "__main__":
    for page, text in current_pages().items():
        page.write_text(text, encoding="utf-8")
