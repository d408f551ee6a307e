import pytest

from tests.support.threads import one_thread  # noqa: F401
from torchrelay.softmax import spatial


def pytest_itemcollected(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if "kernels_always" in item.fixturenames or parameters.get("device") == "kernels":  # numba compiles them
        item.add_marker(pytest.mark.slow)


@pytest.fixture
def kernels_always(monkeypatch):
    """Send even small inputs to our kernels."""
    monkeypatch.setattr(spatial, "_LEAST_SIZE", 1)
