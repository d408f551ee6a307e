"""What `make docs` adds to the Markdown in docs/: pages from elsewhere in the repository, and whole docstrings."""

import os
import re
import textwrap
from pathlib import Path

import griffe
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
LISTINGS = sorted([*ROOT.glob("examples/*.py"), *ROOT.glob("benchmarks/*.py")])
# The site's page for each file outside docs/ that a page may link to.
PAGES = {ROOT / "README.md": "index.md", ROOT / "CONTRIBUTING.md": "contributing.md"}
PAGES |= {ROOT / "examples" / "README.md": "examples.md"}
PAGES |= {path: f"{path.parent.name}-{path.stem}.md" for path in LISTINGS}
SOURCES = {page: path for path, page in PAGES.items()}


def on_files(files, config):
    for path, page in PAGES.items():
        text = path.read_text(encoding="utf-8")
        if path in LISTINGS:
            text = f"# {path.relative_to(ROOT)}\n\n````python\n{text}````\n"
        files.append(File.generated(config, page, content=text, inclusion=InclusionLevel.NOT_IN_NAV))


def on_page_markdown(markdown, page, **_):
    folder = SOURCES.get(page.file.src_uri, DOCS / page.file.src_uri).parent

    def link(match):
        target = (folder / match[0]).resolve()
        return PAGES.get(target) or os.path.relpath(target, DOCS)

    if page.file.src_uri == "reference.md":
        markdown = re.sub(r"^- \[`([\w.]+).*", whole_entry, markdown, flags=re.MULTILINE)
    return re.sub(r"(?<=\]\()[\w./-]+(?=[#)])", link, markdown)


def whole_entry(line):
    """Reports list their attributes in their docstrings, and the frameworks' classes have only overrides."""
    hides_members = re.search(r"(?<!Tune)Report$|^integrations", line[1])
    return f"\n::: torchrelay.{line[1]}\n" + "    options: {members: false}\n" * bool(hides_members)


class Reference(griffe.Extension):
    def on_package(self, *, pkg, **_):
        """Read statically, a function that is named after its own module is taken for that module."""
        for name, member in list(pkg.members.items()):
            if member.is_alias and name in pkg.exports and member.is_module and name in member.members:
                pkg.set_member(name, griffe.Alias(name, member.final_target[name]))

    def on_instance(self, *, obj, **_):
        """A docstring's `Example:` is bare code, which reads well in `help()`. Markdown needs a fence around it."""
        if obj.docstring:
            text, found, code = obj.docstring.value.partition("\nExample:\n")
            if found:
                obj.docstring.value = f"{text}\n**Example:**\n\n```python\n{textwrap.dedent(code)}\n```"
