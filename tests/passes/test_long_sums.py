"""Long sums in ONNX Runtime's own kernels, compared with float64."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from torch import nn

import ortgrad
from tests import onnx_check
from tests.capture.cases import INF, NAN, check_cases
from tests.eager_check import Lambda, rand
from tests.export.hosts import Training, host

# A single running total of the same values is off by 1e-4 or more.
CLOSE = 3e-6
LONG = 300_007  # A prime, so that the last block is never full.


def nearly_constant(*shape):
    """Mostly equal values, whose rounding errors all point the same way."""
    x = torch.full(shape, 0.9)
    x.view(-1)[::1000] = torch.rand_like(x.view(-1)[::1000])
    return x


def assert_accurate(actual, exact, name=""):
    actual, exact = torch.as_tensor(actual), torch.as_tensor(exact)
    assert actual.shape == exact.shape, name
    assert (actual - exact).abs().max() <= CLOSE * exact.abs().max(), name


def has_float64(model):
    values = (y for node in ir.from_proto(model).graph.all_nodes() for y in node.outputs)
    return any(y.dtype == ir.DataType.DOUBLE for y in values)


CASES = {
    "sum": lambda x: x.sum(),
    "columns": lambda x: x.mT.contiguous().sum(0),
    "apart": lambda x: torch.stack([x, x], 1).mean((0, 2)),
    "norm": lambda x: x.norm(dim=1),
    "variance": lambda x: (x + 100).var(),
    "cumsum": lambda x: x.cumsum(1),
    "logsumexp": lambda x: x.mT.contiguous().logsumexp(0),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.mT.contiguous().log_softmax(0),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "batch_norm": lambda x: F.batch_norm(x[None], None, None, training=True),
    "dot": lambda x: x[0] @ x[1],
    "vector by matrix": lambda x: x[0] @ x.mT.contiguous(),
    "one row": lambda x: F.linear(x[:1], x, x[:, 0]),
}


def all_cases(x):
    return [case(x) for case in CASES.values()]


def assert_all_accurate(results, x):
    for name, actual, exact in zip(CASES, results, all_cases(x.double()), strict=True):
        # The variance is that of the shifted values as float32 holds them.
        assert_accurate(actual, (x + 100).double().var() if name == "variance" else exact, name)


@pytest.mark.parametrize(
    ("kernels", "symbolic"), [("standard", False), ("standard", True), ("generated", True)]
)
def test_the_wrapper(kernels, symbolic):
    wrapped = ortgrad.ORTModule(Lambda(all_cases), fallback="never", kernels=kernels)
    for length in (LONG, 5) if symbolic else (LONG,):
        x = nearly_constant(2, length) if length == LONG else torch.randn(2, length)
        if symbolic:
            torch._dynamo.maybe_mark_dynamic(x, 1)
        assert_all_accurate(wrapped(x), x)


@pytest.mark.parametrize("axes", [None, {"x": {1: "length"}}])
def test_a_module_s_file(axes, tmp_path):
    x, path = nearly_constant(2, LONG), tmp_path / "model.onnx"
    module = Lambda(None)
    module.forward = lambda x: all_cases(x)
    ortgrad.export_gradients(module, (x,), path, dynamic_axes=axes)
    model = onnx.load(path)
    assert axes or not has_float64(model)  # A file checks its dynamic sizes in float64.
    seeds = {
        v.name: np.ones(y.shape, "f")
        for v, y in zip(model.graph.input[1:], all_cases(x), strict=True)
    }
    assert_all_accurate(list(host(path)({"x": x} | seeds).values())[: len(CASES)], x)


def test_twenty_million_values(standard_kernels):
    x = torch.rand(20_000_000) + 1000
    torch._dynamo.maybe_mark_dynamic(x, 0)
    mean = ortgrad.ORTModule(Lambda(torch.mean), fallback="never")(x)
    assert_accurate(mean, x.mean(dtype=torch.float64))


def test_pools_and_biases(either_kernels):
    def function(x, w, b):
        y = F.conv2d(x, w, b)
        return y, F.avg_pool2d(y, 300), F.adaptive_avg_pool2d(y, (1, 2))

    def results(model, *args):
        args = [x.requires_grad_() for x in args]
        y, *pools = model(*args)
        return *pools, *torch.autograd.grad(y, args[2], torch.full_like(y, 0.75) + 2**-20)

    args = nearly_constant(2, 1, 610, 600), torch.ones(2, 1, 1, 1), torch.zeros(2)
    exact = results(function, *(x.double() for x in args))
    actual = results(ortgrad.ORTModule(Lambda(function), fallback="never"), *args)
    for pair in zip(actual, exact, strict=True):
        assert_accurate(*pair)


def test_blocks_keep_infinities_and_empty_tensors(standard_kernels):
    x = torch.randn(4, 1031)
    x[0, 7], x[1, 5], x[2] = INF, NAN, -INF
    cases = {
        "sums": lambda x: (x.sum(1), x.logsumexp(1), x.cumsum(1), x.norm(dim=1)),
        "empty": lambda x: (x[:0].sum(1), x[:0].cumsum(1)),
        "float64": lambda x: x.double().mean(1),
    }
    check_cases(cases, [x], symbolic=True)


@pytest.mark.parametrize("form", ["static", "symbolic", "runtime"])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_the_gradient_of_a_model_s_scan(form, exclusive, reverse):
    dy, settings = nearly_constant(LONG, 2).numpy(), {"exclusive": exclusive, "reverse": reverse}
    model, feeds = onnx_check.node_model("CumSum", dy, np.int64(-2), form=form, **settings)
    found = onnx_check.gradients(model, feeds, {"y0": dy})
    order = slice(None, None, 1 if reverse else -1)
    exact = dy[order].cumsum(0, dtype=float)[order] - exclusive * dy
    assert_accurate(found["x0.grad"], exact)
    assert not has_float64(ortgrad.differentiate(model))
    np.testing.assert_array_equal(found["y0"], onnx_check.run(model, feeds)["y0"])


@pytest.mark.parametrize("form", ["static", "symbolic"])
@pytest.mark.parametrize("opset", [11, 20])
def test_a_model_keeps_its_own_sums_and_gets_accurate_ones(form, opset):
    feeds = {"x": nearly_constant(LONG, 2, 3).numpy(), "b": np.zeros((2, 1), "f")}
    nodes = [helper.make_node("Add", ["x", "b"], ["y"]), helper.make_node("ReduceL1", ["y"], ["z"])]
    if opset == 11:
        nodes[1].attribute.append(helper.make_attribute("axes", [0]))
    settings = {"opset": opset, "symbolic": form == "symbolic"}
    model = onnx_check.make_model(nodes, feeds, ["y", "z"], **settings)
    found = onnx_check.gradients(model, feeds, {"y": feeds["x"]})
    assert_accurate(found["b.grad"], feeds["x"].sum((0, 2), dtype=float)[:, None])
    np.testing.assert_array_equal(found["z"], onnx_check.run(model, feeds)["z"])


def test_a_training_file_s_loss(tmp_path):
    class Offset(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return (x + self.bias).square().mean()

    module, x = Offset(), nearly_constant(LONG)
    ortgrad.export_training(
        module, (x,), tmp_path, optimizer=torch.optim.SGD(module.parameters(), 1)
    )
    files = Training(tmp_path)
    assert_accurate(files.step(x=x), x.double().square().mean())
    assert_accurate(files.state["bias"], -2 * x.double().mean())


def test_short_sums_cost_no_extra_nodes(tmp_path):
    class Total(nn.Module):
        def forward(self, x):
            return x.sum(0)

    def node_count(rows):
        path = tmp_path / f"{rows}.onnx"
        ortgrad.export_gradients(Total(), (rand(rows, 8),), path)
        return sum(node.op_type != "Constant" for node in onnx.load(path).graph.node)

    assert node_count(3) == node_count(512) < node_count(5003)
