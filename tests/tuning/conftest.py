import pytest

from tests.softmax.conftest import kernels_always  # noqa: F401
from tests.support.threads import one_thread  # noqa: F401
from tests.tuning.models import switched_on
from torchrelay.tuning import runner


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
