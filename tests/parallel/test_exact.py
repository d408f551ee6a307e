"""Every program in cases.py gives an unwrapped module's results."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchrelay as tr
from tests.parallel import cases
from tests.parallel.models import Lambda, normed, state

SLOW = ("transformers", "change-", "optimizer_that_steps")


@pytest.mark.parametrize(
    ("devices", "transport"),
    [(2, "shared-memory"), *(pytest.param(3, name, marks=pytest.mark.slow) for name in ("shared-memory", "gloo"))],
    indirect=["transport"],
)
@pytest.mark.parametrize(  # Every third program is among the quick tests.
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * bool(n.startswith(SLOW) or i % 3)) for i, n in enumerate(cases.CASES)],
)
def test_equals_one_device(name, devices, transport):
    cases.check(name, devices)


# Left out: programs whose calls happen inside another transform or replica, and lazy layers, which verify refuses.
UNVERIFIABLE = ("function_transforms", "parallelized_inside_parallelized", "checkpoint_around", "lazy_layers")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in cases.CASES if not name.startswith(UNVERIFIABLE)])
def test_verify_agrees(name):
    """Before each top-level call of each program, on that call's arguments."""
    reports, busy = [], []

    def check(module, args, kwargs):
        if not busy:
            busy.append(True)
            reports.append(tr.verify(module, *args, **kwargs))
            busy.clear()

    def wrap(module, **options):
        tr.parallelize(module, devices=2, **options)
        module.register_forward_pre_hook(check, with_kwargs=True)
        return module

    cases.CASES[name][0](wrap)
    assert reports and all(reports), [report for report in reports if not report]


STRUCTURES = st.recursive(
    st.sampled_from(["tensor", "tensor", "none", "text"]),
    lambda inner: st.one_of(
        st.lists(inner, max_size=2).map(lambda items: ["tensor", *items]),
        st.lists(inner, max_size=2).map(lambda items: (*items, "tensor")),
        st.dictionaries(st.sampled_from("abc"), inner, max_size=3),
    ),
    max_leaves=6,
)


def mapped(function, value):
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return type(value)(mapped(function, item) for item in value) if isinstance(value, list | tuple) else function(value)


@pytest.mark.slow
@given(rows=st.integers(1, 9), devices=st.integers(1, 3), dim=st.integers(0, 1), structure=STRUCTURES)
def test_any_batch_size_replica_count_and_structure(rows, devices, dim, structure):
    def forward(self, first, *, rest):
        def apply(x):
            return self.net(x.flatten(0, 1)).unflatten(0, x.shape[:2]) if isinstance(x, torch.Tensor) else x

        return apply(first), mapped(apply, rest)

    def run(wrap):
        torch.manual_seed(0)
        model, inputs, outputs = wrap(Lambda(forward, net=normed())), [], []

        def make(kind):
            if kind != "tensor":
                return None if kind == "none" else kind
            inputs.append(torch.randn((rows, 3, 4) if dim == 0 else (3, rows, 4), requires_grad=True))
            return inputs[-1]

        layout = mapped(
            lambda x: outputs.append(x) if torch.is_tensor(x) else x,
            model(make("tensor"), rest=mapped(make, structure)),
        )
        sum(output.sum(dim).sin().sum() for output in outputs).backward()
        return layout, (outputs, [x.grad for x in inputs], state(model))

    expected, found = run(lambda m: m), run(lambda m: tr.parallelize(m, devices, split=dim, combine=dim))
    assert found[0] == expected[0]
    torch.testing.assert_close(found[1], expected[1], rtol=1e-10, atol=1e-10)
