"""Writes a Torch7 source as a Torch7 file: as it is, or with the mean of several in place of its weights."""

import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torchrelay._advice import option
from torchrelay._errors import FormatError, UsageError
from torchrelay._fs import Location, atomic_file
from torchrelay._text import quoted
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.tensor import LazyTensor, StridedTensor
from torchrelay.formats.core.tree import Contents
from torchrelay.formats.source import open_source
from torchrelay.weights.edits.computed import Computed, in_step
from torchrelay.weights.edits.mean import mean
from torchrelay.weights.options import Options
from torchrelay.weights.output.files import Written
from torchrelay.weights.progress import Advance, progress_bar
from torchrelay.weights.select.choose import choose_weights
from torchrelay.weights.select.weights import Weights

_ALLOWED = ("weight", "dtype", "keep_gradients", "force", "progress")


def write_t7(sources: Sequence[Contents], output: Location, options: Options) -> tuple[Weights, Written]:
    given = [field.name for field in dataclasses.fields(options) if getattr(options, field.name)]
    dtype = options.dtype or DTYPES["float32"]
    if refused := [name for name in given if name not in _ALLOWED or (name == "dtype" and dtype.size < 4)]:
        raise UsageError(
            f"A .t7 release keeps the whole file, in float32 or float64, so it does not take {option(refused[0])}. "
            f"Pass {option('output', 'NAME.safetensors')} to write the weights alone."
        )
    for source in sources:
        if not source.is_torch7:
            raise FormatError(
                f"{source.path} is in the {source.format} format, and only a Torch7 file can be released as one. "
                "Name an output that ends in .safetensors or .pt."
            )

    from torchrelay.weights import lua_nn

    release = functools.partial(
        lua_nn.write_release, sources[-1], force=options.force, dtype=dtype.name, keep_gradients=options.keep_gradients
    )
    with progress_bar("Releasing", None, wanted=options.progress) as advance:
        if len(sources) == 1:
            released, notes = release(output, advance=advance), []
        else:
            means = mean([choose_weights(source) for source in sources], options.weight)
            with atomic_file(output, force=options.force, frugal=True) as out, tempfile.TemporaryDirectory() as folder:
                draft = Path(folder, "mean.t7")
                released, notes = release(draft, advance=advance), means.notes
                _overwrite_weights(draft, means, advance)
                with open(draft, "rb") as file:
                    shutil.copyfileobj(file, out)
    tensors = {
        name: Computed.cast(name, t, dtype) if t.dtype.kind == "float" else t for name, t in released.weights.items()
    }
    weights = Weights(
        "", tensors, sources=list(sources), dropped=dict(released.dropped), notes=[*notes, *released.notes]
    )
    return weights, Written(output.stat().st_size, list(tensors.values()), [])


def _overwrite_weights(path: Path, means: Weights, advance: Advance) -> None:
    """Put each mean where a released file has its weight, so that flat storages and sharing stay as they are."""
    import numpy as np

    with open_source(path) as contents:
        places = choose_weights(contents).tensors
        if places.keys() != means.tensors.keys():
            raise _cannot_place(min(places.keys() ^ means.tensors.keys()))
        for name, place in {tensor.identity: (name, tensor) for name, tensor in places.items()}.values():
            values: LazyTensor = means.tensors[name]
            if (
                not isinstance(place, StridedTensor)
                or place.storage.source is not contents.files[0]
                or place.shape != values.shape
            ):
                raise _cannot_place(name)
            size = place.dtype.size
            start, strides = place.storage.start + place.offset * size, [stride * size for stride in place.strides]
            for corner, [block] in in_step([Computed.cast(name, values, place.dtype)], place.shape):
                offset = start + sum(index * stride for index, stride in zip(corner, strides, strict=True))
                # Mapped anew for each block, because mapped pages count as resident memory.
                np.ndarray(block.shape, block.dtype, np.memmap(path, mode="r+"), offset, strides)[...] = block
                advance(block.nbytes)
    means.check_unchanged()


def _cannot_place(name: str) -> FormatError:
    return FormatError(
        f"{quoted(name)} is stored in another form in a .t7 file, so its mean cannot be put there. Release each source "
        "first, or name an output that ends in .safetensors."
    )
