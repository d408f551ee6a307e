"""Models that are several: a diffusers pipeline, or the modules of a sentence-transformers folder."""

from torchrelay._fs import Location, entries, relative
from torchrelay.formats import bundles, naming
from torchrelay.formats.core.jsonfile import read_json
from torchrelay.formats.core.storage import Files, well_formed
from torchrelay.formats.core.tree import Contents, dotted, key_text
from torchrelay.formats.folders import locate
from torchrelay.formats.folders.companions import MODULES, PIPELINE
from torchrelay.formats.folders.shards import path_inside

_ROUTER = "router_config.json"


def component_folders(folder: Location) -> list[Location]:
    """The folders that `folder` lists as its parts, itself perhaps among them. An ordinary folder has none."""
    found: list[Location] = []
    with Files() as files, well_formed(folder, "its list of components"):
        if (folder / PIPELINE).is_file():
            index = files.open(folder / PIPELINE)
            names = [name for name, value in read_json(index).items() if isinstance(value, list)]
            found = [path_inside(index, name) for name in names]
        elif (folder / MODULES).is_file():
            index = files.open(folder / MODULES)
            found = [path_inside(index, each["path"]) if each["path"] else folder for each in read_json(index, list)]
            routers = [part for part in found if (part / _ROUTER).is_file()]
            found += [path for part in routers for path in entries(part) if not path.name.startswith(".")]
    return [path for path in found if path.is_dir()]


def has_weights(folder: Location) -> bool:
    return any(naming.PRETRAINED_WEIGHTS.fullmatch(path.name) for path in entries(folder))


def prefix_of(part: Location, folder: Location) -> str:
    """What the names of a component's tensors start with, as a `ModuleDict` would have it."""
    return relative(part, folder).replace("/", ".") if part != folder else ""


def read(folder: Location, files: Files) -> Contents | None:
    """All the components' weights, as one state_dict."""
    found = [part for part in component_folders(folder) if has_weights(part)]
    if found in ([], [folder]):
        return None
    parts = {prefix_of(part, folder): locate.read_folder(part, files) for part in found}
    for part in found:
        parts[prefix_of(part, folder)].path = part
    kind = "diffusers pipeline" if (folder / PIPELINE).is_file() else "sentence-transformers folder"
    contents = bundles.side_by_side(kind, parts)
    contents.tree = {
        dotted(prefix, key_text(name)): tensor
        for prefix, part in parts.items()
        for name, tensor in bundles.table_of(str(folder), part).items()
    }
    contents.components, contents.bare = parts, True
    return contents
