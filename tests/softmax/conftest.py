import pytest
import torch

from torchrelay.softmax import spatial


def pytest_itemcollected(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if "kernels_always" in item.fixturenames or parameters.get("device") == "kernels":  # numba compiles them
        item.add_marker(pytest.mark.slow)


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
    monkeypatch.setattr(spatial, "_LEAST_SIZE", 1)
