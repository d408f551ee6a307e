"""The contracts of `_torch/fsdp.py`, on one rank. tests/parallel/test_fsdp.py runs them on several."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from torchrelay._torch import fsdp, private
from torchrelay._torch.tensors import is_dtensor


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.slow
def test_units(mesh):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, policy = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)), MixedPrecisionPolicy(torch.bfloat16)
    expected = model[0].weight.detach().bfloat16()
    fully_shard(model[0], mesh=mesh, mp_policy=policy)
    root, inner = units = fsdp.units_in(fully_shard(model, mesh=mesh))
    root.initialize()
    fsdp.follow_current_stream(units)
    assert (root.modules, inner.modules, inner.policy, inner.device.type) == ((model,), (model[0],), policy, "cpu")
    assert inner.reshards_after_forward and not root.reshards_after_forward
    assert len(fsdp.hook_places(model[0])) == 2 and not fsdp.hook_places(model[1])
    assert model[1].register_forward_hook(print, always_call=True).id in fsdp.always_called(model[1])

    weight = inner.weights[0]
    assert (weight.dim, weight.local_shape, weight.was_dtensor) == (0, (3, 2), False)
    assert weight.as_sharded(torch.ones(3, 2)).placements == weight.sharded.placements
    inner.gather()
    leaf, view, version = weight.gathered, weight.gathered.T, weight.gathered._version
    assert model[0].weight is leaf and leaf.is_leaf
    inner.free()
    assert model[0].weight is weight.sharded and is_dtensor(weight.sharded) and not leaf.untyped_storage().nbytes()
    inner.gather()
    assert weight.gathered is leaf and leaf._version == version and torch.equal(view.T, expected)
    assert fsdp.map_tensors(torch.neg, {"x": [torch.ones(()), 2]}) == {"x": [-1, 2]}


def test_rows_of_chunks():
    rows = torch.empty(2, 3)
    fsdp.rows_of_chunks([torch.tensor([1, 2, 3]).bfloat16(), torch.tensor([4, 5]).bfloat16()], rows)
    assert rows.tolist() == [[1, 2, 4], [3, 0, 5]]


def test_backward_runs_the_newest_node_first_in_a_pass_of_its_own_number():
    x, order = torch.ones(2, requires_grad=True), []
    assert fsdp.base_of(x[1:]) is x and fsdp.base_of(x) is x
    start, nodes = private.node_count(), [x * 2, x * 3, x * 4]
    assert [fsdp.number_of(each.grad_fn) - start for each in nodes] == [0, 1, 2]
    for index, each in enumerate(nodes):
        each.grad_fn.register_prehook(lambda _, index=index: order.append((index, fsdp.backward_id())))
    total = (nodes[1].exp().exp() + nodes[2] + nodes[0]).sum()
    total.backward(retain_graph=True)
    total.backward()
    indices, passes = zip(*order, strict=True)
    assert indices == (2, 1, 0, 2, 1, 0) and passes[0] == passes[2] != passes[3]
