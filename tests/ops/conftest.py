import pytest
import torch

from torchrelay.ops import softmax


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads that wait for each other make small operations a hundred times slower."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def kernels_always(monkeypatch):
    """Send even small inputs to our kernels."""
    monkeypatch.setattr(softmax, "_LEAST_SIZE", 1)
    monkeypatch.setattr(softmax, "_LEAST_SIZE_FOR_CONTIGUOUS_BACKWARD", 1)
