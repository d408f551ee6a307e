import warnings

import pytest
import torch

import torchrelay as tr


@pytest.fixture(autouse=True)
def strict():
    """Our warnings are errors, and one thread gives the same sums in every process."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", tr.TorchrelayWarning)
        yield
    torch.set_num_threads(threads)
