import pytest
import torch

from benchmarks import namespaces
from torchrelay.parallel.workers import rendezvous


@pytest.fixture(autouse=True)
def float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(params=["shared-memory", pytest.param("gloo", marks=pytest.mark.slow)])
def transport(request, monkeypatch):
    """gloo runs the code that carries tensors between GPUs."""
    if request.param == "gloo":
        monkeypatch.setattr(rendezvous, "choose_backend", lambda devices: "gloo")
    return request.param


@pytest.fixture(params=[pytest.param("workers", marks=pytest.mark.slow), "micro-batches"])
def setup(request):
    """The options for each of the two ways to get two shards out of 8 rows."""
    return {"devices": 2} if request.param == "workers" else {"devices": 1, "micro_batch_size": 4}


@pytest.fixture
def machines():
    try:
        with namespaces.two_machines() as prefixes:
            yield prefixes
    except namespaces.UnavailableError as error:
        pytest.skip(str(error))
