"""A backward graph that fails falls back to PyTorch, or raises."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ortgrad
from ortgrad.engine.backward import Backward
from ortgrad.engine.derivation import Derivation
from ortgrad.runtime.session import RunError
from tests.eager_check import Lambda, assert_same, check, compare, pair, rand, step


@pytest.fixture
def failing(monkeypatch):
    @contextlib.contextmanager
    def broken(owner=Backward, name="run", error=RunError):
        def fail(*_):
            raise error("it broke")

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fail)
            yield

    return broken


def net():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


MODELS = {
    "layers": net,
    "views": lambda: Lambda(lambda x: ((y := x.T.exp())[1:], y.T, y.detach(), x.argmax())),
    "edit": lambda: Lambda(lambda x: (x + 0).mul_(x).reshape(2, -1).sin()),
    "dropout": lambda: Lambda(lambda x: F.dropout(x.T, 0.3).sin() + F.dropout(x, 0.999).T),
    "attention": lambda: Lambda(
        lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, None, 0.5)
    ),
    "noise": lambda: Lambda(lambda x: (x * torch.randn_like(x) + torch.rand(4)).sin()),
}


@pytest.mark.parametrize("kernels", ["generated", "standard"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(4)
def test_pytorch_gives_the_gradients_that_the_graph_would_have(name, kernels, failing):
    module = MODELS[name]()
    working, wrapped = (
        ortgrad.ORTModule(m, kernels=kernels) for m in (copy.deepcopy(module), module)
    )
    with pytest.warns(ortgrad.FallbackWarning, match=r"backward pass.*it broke") as caught:
        for rows in (6, 8):
            args = [rand(rows, 4)]
            expected = step(working, args, {})
            with failing():
                assert_same(step(wrapped, args, {}), expected)
    assert len(caught) == 1


def test_a_failure_raises_if_fallback_is_off(failing):
    with failing(), pytest.raises(ortgrad.UnsupportedError, match=r"backward pass.*it broke"):
        check(net(), rand(6, 4))


def test_a_failure_raises_if_an_input_has_been_edited(failing):
    x = torch.randn(3)
    y = pair(lambda x, w: (x + w).tanh(), "warn")[0](x, rand(3))
    x.zero_()
    with failing(), pytest.raises(ortgrad.OrtgradError, match="modified") as raised:
        y.sum().backward()
    assert "it broke" in str(raised.value.__cause__)


def meta_gradients(model, rows):
    torch.manual_seed(rows)
    weights = list(model.parameters())
    first = torch.autograd.grad(
        model(torch.randn(rows, 4)).square().mean(), weights, create_graph=True
    )
    return torch.autograd.grad(sum((d * torch.randn_like(d)).sum() for d in first), weights)


@pytest.mark.parametrize(
    "where",
    [(), (Derivation, "differentiable_backward", ortgrad.UnsupportedError)],
    ids=["run", "build"],
)
def test_a_second_derivative_falls_back_too(where, failing):
    wrapped, eager = pair(net(), "warn")
    with failing(*where), pytest.warns(ortgrad.FallbackWarning, match="it broke"):
        assert_same(meta_gradients(wrapped, 6), meta_gradients(eager, 6))


@pytest.mark.parametrize("kernels", ["generated", "standard"])
def test_second_derivatives_of_weights_at_any_batch_size(kernels):
    eager = net()
    wrapped = ortgrad.ORTModule(copy.deepcopy(eager), fallback="never", kernels=kernels)
    for rows in (4, 5, 9):
        assert_same(meta_gradients(wrapped, rows), meta_gradients(eager, rows))


@pytest.mark.parametrize("kernels", ["generated", "standard"])
@pytest.mark.parametrize("between", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_a_pair_of_casts(between, kernels):
    eager = Lambda(lambda x: ((x.relu().to(between) + 1).float(), x.tanh().to(between).float()))
    compare(ortgrad.ORTModule(eager, fallback="never", kernels=kernels), eager, rand(40, 36))
