import pytest
import torch

from tests.ops.models import switched_on
from torchrelay.softmax import spatial as softmax
from torchrelay.tuning import runner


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
    monkeypatch.setattr(softmax, "_torch_backward_is_as_fast", lambda *_, **__: False)


@pytest.fixture
def clock(monkeypatch):
    """Run the steps, but take their time from `cost(the choices that are on)`. By default every choice helps."""

    def set_cost(cost):
        def seconds(self, steps):
            real(self, 1)
            return cost(switched_on(self._module))

        monkeypatch.setattr(runner.Runner, "seconds", seconds)

    real = runner.Runner.seconds
    set_cost(lambda on: 0.5 ** len(on))
    return set_cost
