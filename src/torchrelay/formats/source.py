"""Opens any source: a file, an index of shards, or a folder."""

import contextlib
from collections.abc import Iterable, Iterator

from torchrelay._advice import option
from torchrelay._errors import UsageError
from torchrelay._fs import Location, StrPath, as_location, entries, files_under, relative, remembering, unreadable
from torchrelay.formats.core.storage import Files
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.folders import components, locate
from torchrelay.formats.native.folder import open_good, steps


@contextlib.contextmanager
def open_source(
    source: StrPath, *, describe_only: bool = False, shapes_only: bool = False, best: bool = False, whole: bool = False
) -> Iterator[Contents]:
    """Read the description of a file or a folder. Its tensors can be read until the block ends.

    Of a `Checkpoints` folder, this opens the newest undamaged file, or the `best`; with `describe_only`, it does not
    read the tensors to find out. With `whole`, a folder that lists components gives the weights of them all.
    `shapes_only` promises that no weight will be read, which spares fetching a Torch7 file from a store.
    """
    path = as_location(source)
    with remembering(path), Files(shapes_only=shapes_only) as files:
        try:
            is_folder = path.is_dir()
            if is_folder and steps(path):
                contents: Contents = open_good(path, files, best=best, verify=not describe_only)
            elif best and path.exists():
                raise UsageError(
                    f"{option('best', True)} needs the folder of a Checkpoints, and {path} is none. Leave it out."
                )
            elif is_folder:
                contents = (components.read(path, files) if whole else None) or locate.read_folder(path, files)
                unread = unread_files(path, files.opened)
                contents.path, contents.size = path, sum(unread.values())
                contents.unread_files |= unread
            else:
                contents = locate.read_member(path, files)
        except OSError as error:
            raise unreadable(error.filename or path, error) from None
        contents.files = list(files.opened.values())
        contents.size += sum(file.size for file in contents.files)
        yield contents


def unread_files(folder: Location, opened: Iterable[Location]) -> dict[str, int]:
    """The sizes of a folder's other files. An inner folder from which nothing was read is one entry."""
    used = {parent for path in opened for parent in (path, *path.parents)}
    sizes, pending = {}, entries(folder)
    for path in pending:
        name = relative(path, folder)
        if path in used:
            pending += entries(path) if path.is_dir() else []
        elif path.is_dir():
            sizes[f"{name}/"] = sum(each.stat().st_size for each in files_under(path).values())
        else:
            sizes[name] = path.stat().st_size if path.is_file() else 0
    return sizes
