import pytest

from tests.support.threads import one_thread  # noqa: F401

pytest.register_assert_rewrite("tests.checkpoint.helpers")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"
