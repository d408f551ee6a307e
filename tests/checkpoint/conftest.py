import pytest

pytest.register_assert_rewrite("tests.checkpoint.helpers")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"
