"""Tensors whose memory does not simply hold their values."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

import ortgrad
from ortgrad.runtime import bridge
from tests.eager_check import assert_same, pair, rand

ODD = {
    "negated lazily": lambda x: torch.complex(x, -x).conj().imag,
    "negated lazily and dense": lambda x: torch._neg_view(-x),
    "zeros with no storage": lambda x: torch._efficientzerotensor(x.shape),
    "expanded": lambda x: x[:1].expand_as(x),
    "transposed": lambda x: x.T.contiguous().T,
    "unaligned": lambda x: (
        torch.frombuffer(bytearray(1 + x.nbytes), dtype=x.dtype, offset=1).view(x.shape).copy_(x)
    ),
}


@pytest.fixture(params=["C", "Python"], autouse=True)
def _either_session(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr(bridge, "obstacle", lambda: "it is turned off")


@pytest.mark.parametrize("name", [*ODD, "sparse"])
def test_a_cotangent(name):
    x, dy = rand(3, 4), ODD.get(name, torch.Tensor.to_sparse)(torch.randn(3, 4))
    found = [torch.autograd.grad(m(x), x, dy)[0].to_dense().clone() for m in pair(lambda x: x * x)]
    assert_same(*found)


@pytest.mark.parametrize("name", sorted(ODD.keys() - {"zeros with no storage"}))
def test_an_input(name):
    x, w = torch.randn(3, 4), rand(4, 2)
    wrapped, eager = pair(lambda x, w: (x.exp() + x) @ w)
    for given in (x, ODD[name](x)):
        found = [(y := m(given, w), torch.autograd.grad(y.sum(), w)) for m in (wrapped, eager)]
        assert_same(*found)


def test_a_second_derivative_through_an_absolute_value():
    results = []
    for model in pair(nn.Linear(4, 2)):
        torch.manual_seed(0)
        x = rand(3, 4)
        loss = nn.functional.l1_loss(model(x), torch.randn(3, 2))
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()
        results.append(model.weight.grad)
    assert_same(*results)


@pytest.mark.parametrize("second", [slice(1, 4), slice(0, 3), slice(2, 5), slice(3, 6)])
def test_inputs_from_one_array_may_overlap(second):
    def call(model):
        array = np.arange(6, dtype="float32")
        return model(torch.from_numpy(array[:3]), torch.from_numpy(array[second])), array.tolist()

    wrapped, eager = pair(lambda a, b: a.add_(3) * b, fallback="warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ortgrad.FallbackWarning)
        assert_same(call(wrapped), call(eager))
    assert len(caught) == (second.start < 3)
