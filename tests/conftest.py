from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import simcuda
from tests.stores.servers import bucket, s3  # noqa: F401 (fixtures)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            reason = simcuda.obstacle()
            remedy = f"none can be simulated, because {reason}" if reason else "`make test-gpu` simulates some"
            pytest.skip(f"needs a GPU; {remedy}")
        if simcuda.IS_ACTIVE and (mark := item.get_closest_marker("real_gpu")):
            pytest.skip(f"simulated GPUs have no {mark.args[0]}")
    if item.get_closest_marker("torchscript"):
        import torch

        if not hasattr(torch.jit, "script"):
            pytest.skip("this torch cannot make TorchScript")


@pytest.fixture
def root():
    return Path(__file__).parent.parent
