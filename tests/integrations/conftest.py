import gc
import warnings

import pytest

import torchrelay as tr
from tests.support.threads import one_thread  # noqa: F401


@pytest.fixture(autouse=True)
def strict():
    """Our warnings are errors."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", tr.TorchrelayWarning)
        yield


@pytest.fixture(autouse=True)
def quick_collections():
    """A Trainer collects garbage several times a run, which would go through all that has been imported."""
    gc.freeze()
    yield
    gc.unfreeze()
