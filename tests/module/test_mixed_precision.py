"""Autocast, half-precision weights and GradScaler, against eager on the CPU."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.capture.cases import check_cases
from tests.eager_check import HALF, Lambda, assert_same, assert_same_step, pair, rand
from tests.mixed_cases import LAYERS, OPERATORS, Autocast, operands

pytestmark = pytest.mark.parametrize("dtype", HALF, ids=str)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def compare(wrapped, eager, dtype, *args):
    assert_same_step(wrapped, eager, args, precision=dtype)


@pytest.mark.parametrize("given", ["single", "half"])
@pytest.mark.sampled(2)
def test_operators_under_autocast(dtype, given):
    cases = {name: Autocast(Lambda(function), dtype) for name, function in OPERATORS.items()}
    args = operands(dtype if given == "half" else torch.float32)
    check_cases(cases, args, precision=dtype)


@pytest.fixture
def _onednn_where_it_works(dtype):
    """Eager passes an LSTM to oneDNN even in a type that oneDNN refuses on this processor."""
    works = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    with torch.backends.mkldnn.flags(enabled=works, allow_tf32=None):
        yield


@pytest.mark.usefixtures("_onednn_where_it_works")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(6)
def test_layers_under_autocast(dtype, name):
    layer, shape = LAYERS[name]()
    wrapped, eager = (Autocast(model, dtype) for model in pair(layer))
    compare(wrapped, eager, dtype, rand(*shape))
    for overflow in (math.inf, math.nan):
        found = [finite_gradients(model, rand(*shape), overflow) for model in (wrapped, eager)]
        assert found[0] == found[1]
        assert not all(found[0])


def finite_gradients(model, x, cotangent):
    model.zero_grad()
    y = model(x)
    y.backward(torch.full_like(y, cotangent))
    return [bool(p.grad.isfinite().all()) for p in model.parameters()]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(6)
def test_half_precision_weights(dtype, name):
    layer, shape = LAYERS[name]()
    compare(*pair(layer.to(dtype)), dtype, rand(*shape, dtype=dtype))


def test_one_wrapper_follows_autocast_on_and_off(dtype):
    wrapped, eager = pair(nn.Linear(8, 4))
    for enabled in (True, False, True):
        both = (Autocast(model, dtype, enabled) for model in (wrapped, eager))
        compare(*both, dtype if enabled else None, rand(3, 8))


def test_regions_inside_forward(dtype):
    def forward(x, w):
        with torch.autocast("cpu", dtype):
            low = x @ w
            with torch.autocast("cpu", enabled=False):
                high = low.float() @ w
            again = checkpoint(lambda x: (x @ w).tanh(), high, use_reentrant=False)
        return low, high, again, x @ w

    compare(*pair(forward), dtype, rand(4, 4), rand(4, 4))


def test_weights_are_cast_afresh_after_a_step(dtype):
    wrapped, eager = (Autocast(model, dtype) for model in pair(nn.Linear(8, 4)))
    for _ in range(2):
        compare(wrapped, eager, dtype, rand(3, 8))
        for parameter in (*wrapped.parameters(), *eager.parameters()):
            parameter.data.mul_(-2)


def test_sums_and_norms_accumulate_in_float32(dtype):
    """In half precision, a running total would stop growing at 256 or 2048, or overflow."""

    def totals(x, bias, table):
        rows = F.embedding(torch.zeros(len(x), dtype=torch.int64), table)
        norms = F.layer_norm(x.T * 300, [len(x)]), F.rms_norm(x.T * 300, [len(x)]), x.norm()
        return (
            x.sum(0),
            x.mean(),
            x.cumsum(0),
            x.var(),
            x.softmax(0),
            x + bias,
            rows,
            x.T @ x,
            *norms,
        )

    args = [torch.rand(shape).to(dtype) for shape in ([6000, 2], [2], [1, 2])]

    def results(function, args):
        args = [x.clone().requires_grad_() for x in args]
        outputs = function(*args)
        seeds = [torch.ones_like(y) for y in outputs[5:7]]
        return [*outputs, *torch.autograd.grad(outputs[5:7], args[1:], seeds)]

    exact = results(totals, [x.double() for x in args])
    for found, wanted in zip(results(pair(totals)[0], args), exact, strict=True):
        assert_same(found, wanted.to(dtype))


def test_each_result_is_rounded_as_in_eager(dtype):
    wrapped, eager = pair(lambda x: ((x * 3 + x) / 7 - x).float() * 1.1)
    x = rand(500, dtype=dtype)
    assert torch.equal(wrapped(x), eager(x))


def test_a_large_input_leaves_a_gradient_finite(dtype):
    def activations(x):
        return F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), F.softplus(x), x.tanh()

    x = torch.tensor([-6e4, -300, -9, 0, 9, 300, 6e4], dtype=dtype, requires_grad=True)
    compare(*pair(activations), dtype, x)


def train(model, dtype, scale, steps):
    """The scale before each step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=3), []
    batches = torch.Generator().manual_seed(0)
    for _ in range(steps):
        scales.append(scaler.get_scale())
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = model(torch.randn(16, 8, generator=batches), torch.arange(16) % 4)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return scales


class Classifier(nn.Sequential):
    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x), labels)


@pytest.mark.parametrize("width", [16, 2048], ids=["one run a step", "fast kernels"])
def test_grad_scaler_skips_the_same_steps(dtype, width):
    model = Classifier(nn.Linear(8, width), nn.ReLU(), nn.LayerNorm(width), nn.Linear(width, 4))
    wrapped, eager = pair(model)
    scale = 2.0**22
    scales = train(wrapped, dtype, scale, 14)
    assert scales == train(eager, dtype, scale, 14)
    assert dtype != torch.float16 or min(scales) < scale, "nothing overflowed"
    assert all(p.isfinite().all() for p in wrapped.parameters())
