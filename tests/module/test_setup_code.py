"""What libraries do at a model's first call keeps the graph whole."""

import threading

import pytest
from torch import nn

import ortgrad
from tests.eager_check import assert_same, compare, pair, rand

LOCK = threading.Lock()
pytestmark = pytest.mark.usefixtures("standard_kernels")


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer, self.calls = function, nn.Linear(3, 3), 0
        self.layer.register_forward_hook(lambda layer, args, y: y + 1)

    def forward(self, x):
        return self.function(self, x)


def hooks_once(m, x):
    if not getattr(m, "ready", False):
        with LOCK:
            m.layer.register_forward_hook(lambda layer, args, y: y * 2, prepend=True)
            m.layer.register_forward_pre_hook(lambda _, a, k: ((a[0].sin(),), k), with_kwargs=True)
            m.ready = True
    return m.layer(x)


def hooks_for_one_call(m, x):
    seen = []
    handle = m.layer.register_forward_hook(lambda layer, args, y: seen.append(y))
    y = m.layer(x).sin()
    handle.remove()
    return y, m.layer(y), *seen


@pytest.mark.parametrize("function", [hooks_once, hooks_for_one_call])
def test_hooks_that_forward_registers(function):
    wrapped, eager = pair(Net(function))
    for _ in range(3):
        compare(wrapped, eager, rand(2, 3))
    assert len(wrapped.layer._forward_hooks) == len(eager.layer._forward_hooks)
    compare(wrapped.module, eager, rand(2, 3))
    assert len(wrapped.report().graphs) <= 2


def test_a_lock_that_is_taken_at_every_call_is_really_taken():
    def counts(m, x):
        with LOCK:
            m.calls += 1
        return m.layer(x)

    wrapped, eager = pair(Net(counts), "warn")
    with pytest.warns(ortgrad.FallbackWarning, match="a lock"):
        compare(wrapped, eager, rand(2, 3))
    assert wrapped.calls == eager.calls == 1


def test_an_inner_tensor_that_is_made_to_require_a_gradient():
    def function(m, x):
        m.leaf = x.detach().exp()
        early = m.leaf * 2
        m.leaf.requires_grad_()
        return m.layer(m.leaf) + early, early

    wrapped, eager = pair(Net(function))
    for rows in (2, 3):
        compare(wrapped, eager, rand(rows, 3))
        assert wrapped.leaf.is_leaf
        assert_same(wrapped.leaf.grad, eager.leaf.grad)


def test_the_name_of_a_parameter_s_class():
    def by_name(m, x):
        return m.layer(x) * type(m.layer.weight).__module__.startswith("torch.nn")

    compare(*pair(Net(by_name)), rand(2, 3))
