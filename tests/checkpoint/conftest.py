import pytest
import torch

pytest.register_assert_rewrite("tests.checkpoint.helpers")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.fixture(autouse=True)
def one_thread():
    """The models are tiny, and OpenMP's threads wait long for each other on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
