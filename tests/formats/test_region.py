"""Any box of any lazy tensor, against NumPy's slicing."""

import numpy as np
import pytest

from torchrelay.formats.core.assembled import TiledTensor, joined
from torchrelay.formats.core.dtypes import DTYPES
from torchrelay.formats.core.storage import Memory, Storage
from torchrelay.formats.core.tensor import StridedTensor

FLOAT32 = DTYPES["float32"]


class Counted(Memory):
    read = 0

    def read_into(self, buffer, position):
        Counted.read += len(buffer)
        super().read_into(buffer, position)


def plain(array):
    return StridedTensor(Storage(Counted("test", array.tobytes()), 0, array.nbytes), FLOAT32, array.shape)


def transposed(array):
    stored = plain(array.T)
    return StridedTensor(stored.storage, FLOAT32, array.shape, stored.strides[::-1])


def tiled(array):
    cut, zeros = array.shape[-1] // 3, (0,) * (array.ndim - 1)
    tiles = [((*zeros, 0), plain(array[..., :cut])), ((*zeros, cut), plain(array[..., cut:]))]
    return TiledTensor("test", FLOAT32, array.shape, tiles)


def flat_pieces(array):
    pieces = np.split(array.reshape(-1), [1, array.size // 3 + 1, array.size // 3 + 2])
    return joined("test", FLOAT32, array.shape, [plain(piece) for piece in pieces])


@pytest.mark.parametrize("make", [plain, transposed, tiled, flat_pieces])
@pytest.mark.parametrize("shape", [(11,), (7, 5), (1, 9), (4, 1, 6), (3, 5, 2, 4), (3, 4, 2500)])
def test_every_box_has_the_values_of_the_slice(make, shape):
    rng = np.random.default_rng(0)
    array = rng.random(shape, np.float32)
    tensor = make(array)
    assert b"".join(map(bytes, tensor.chunks())) == array.tobytes()
    for _ in range(25):
        corner = tuple(int(rng.integers(size)) for size in shape)
        box = tuple(int(rng.integers(size - first + 1)) for first, size in zip(corner, shape, strict=True))
        expected = array[tuple(slice(first, first + size) for first, size in zip(corner, box, strict=True))]
        np.testing.assert_array_equal(tensor.region(corner, box), expected, strict=True)


@pytest.mark.parametrize("make", [plain, tiled, flat_pieces])
@pytest.mark.parametrize("box", [(1, 16, 8192), (4, 4, 8192), (4, 16, 2048)])
def test_a_quarter_reads_about_a_quarter(make, box):
    array = np.zeros((4, 16, 8192), np.float32)
    tensor, Counted.read = make(array), 0
    tensor.region((0, 0, 0), box)
    assert Counted.read <= array.nbytes * 0.35


def test_a_box_outside_the_tensor_is_refused():
    with pytest.raises(IndexError, match="outside"):
        plain(np.zeros((2, 3), np.float32)).region((0, 2), (2, 2))
