import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """It gives the same sums in every process, and on a busy machine threads would wait long for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
