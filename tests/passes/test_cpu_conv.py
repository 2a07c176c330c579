"""The NCHWc convolutions and their gradients, compared with the standard operators."""

import numpy as np
import onnx_ir as ir
import pytest

import ortgrad.gradients  # noqa: F401
from ortgrad.autodiff.sweep import backward
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import IR_VERSION, OPSET, tensor
from ortgrad.passes.lower import lower
from ortgrad.passes.simplify import simplify
from ortgrad.targets.cpu.blocked import NCHWC
from ortgrad.targets.cpu.conv import conv_rules
from ortgrad.targets.cpu.nchwc import block_size
from tests.onnx_check import run

BLOCK = block_size()
SAME, HALVING = {"pads": [1] * 4}, {"pads": [1] * 4, "strides": [2, 2]}
# The input's shape, the weight's, and the attributes.
CASES = {
    "whole blocks": ((32, 32, 5, 6), (48, 32, 3, 3), SAME),
    "ragged blocks": ((19, 21, 5, 6), (18, 21, 3, 2), {}),
    "stem": ((3, 3, 12, 11), (20, 3, 7, 7), {"pads": [3] * 4, "strides": [2, 2]}),
    "strided": ((2, 16, 8, 7), (8, 16, 3, 3), HALVING),
    "dilated": ((2, 20, 9, 11), (4, 20, 2, 3), {"dilations": [3, 2], "strides": [2, 4]}),
    "wide pads": ((2, 6, 3, 3), (4, 6, 2, 2), {"pads": [3, 0, 1, 4]}),
    "one axis": ((2, 17, 9), (5, 17, 3), {"pads": [1, 2], "strides": [2]}),
    "grouped": ((2, 32, 5, 5), (64, 16, 3, 3), {"group": 2, **HALVING}),
    "depthwise": ((3, 32, 5, 6), (32, 1, 3, 3), {"group": 32, **SAME}),
    "ragged depthwise": ((2, 6, 9, 8), (6, 1, 3, 2), {"group": 6, "dilations": [2, 3], **HALVING}),
    "pointwise": ((2, 20, 30, 30), (24, 20, 1, 1), {}),
    "small pointwise": ((2, 32, 3, 3), (40, 32, 1, 1), {}),
    "strided pointwise": ((2, 16, 5, 6), (16, 16, 1, 1), {"strides": [2, 2]}),
}


def build(op_type, arrays, settings, symbolic, rules):
    """A model that gives the node's result and all its gradients."""
    x, w, bias = given = [
        tensor(n, ir.DataType.from_numpy(a.dtype), a.shape) for n, a in arrays.items()
    ]
    x.shape = ir.Shape([f"n{i}" if i in symbolic else size for i, size in enumerate(x.shape)])
    graph = ir.Graph(given, [], nodes=[], opset_imports={"": OPSET}, name="conv")
    op = Builder(graph)
    y = op.emit(op_type, x, w, bias, **settings)
    graph.inputs.append(dy := tensor("dy", y.dtype, y.shape))
    for name, value in zip(("y", "dx", "dw"), (y, *backward(op, [(y, dy)], [x, w])), strict=True):
        graph.outputs.append(op.Identity(value))
        graph.outputs[-1].name = name
    simplify(graph)
    lower(graph, rules)
    return ir.to_proto(ir.Model(graph, ir_version=IR_VERSION))


def compare(x, w, settings, *, op_type="Conv", symbolic=(), block=BLOCK, poison=None):
    """Compare both forms exactly, on small integers, and return the fast form's operators."""
    rng = np.random.default_rng(0)
    channels = w[0] if op_type == "Conv" else w[1] * settings.get("group", 1)
    shapes = {"x": x, "w": w, "bias": [channels]}
    arrays = {name: rng.integers(-3, 4, shape).astype(np.float32) for name, shape in shapes.items()}
    static = build(op_type, arrays, settings, (), {})
    fast = build(op_type, arrays, settings, symbolic, conv_rules(block))
    result = [dim.dim_value for dim in static.graph.input[-1].type.tensor_type.shape.dim]
    arrays["dy"] = rng.integers(-3, 4, result).astype(np.float32)
    if poison:
        target = arrays[poison]
        target[0, 0].flat[target[0, 0].size // 2], target.flat[-1] = np.inf, np.nan
    expected, actual = run(static, arrays), run(fast, arrays)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)
    return [(node.domain, node.op_type) for node in fast.graph.node]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("symbolic", [(), (0, 2, 3)])
@pytest.mark.sampled(8)
def test_results_are_kept(case, symbolic):
    nodes = compare(*CASES[case], symbolic=symbolic)
    if BLOCK:  # The comparison means something only if the slow kernels are gone.
        assert case == "stem" or ("", "ConvTranspose") not in nodes
        assert case == "grouped" or ("", "Conv") not in nodes


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("poison", ["x", "dy"])
@pytest.mark.sampled(8)
def test_non_finite_values_are_kept(case, poison):
    compare(*CASES[case], poison=poison)


@pytest.mark.parametrize("case", ["ragged blocks", "dilated", "pointwise", "strided pointwise"])
def test_non_finite_weights_are_kept(case):
    """These cases have no pads, since kernels differ on whether padding is multiplied."""
    compare(*CASES[case], poison="w")


@pytest.mark.parametrize("symbolic", [(), (0, 2, 3)])
@pytest.mark.parametrize("poison", [None, "x"])
def test_conv_transpose(symbolic, poison):
    settings = {"output_padding": [1, 0], **HALVING}
    given = {"op_type": "ConvTranspose", "symbolic": symbolic, "poison": poison}
    nodes = compare((2, 20, 4, 3), (20, 6, 3, 4), settings, **given)
    assert not BLOCK or ("", "ConvTranspose") not in nodes


@pytest.mark.parametrize("case", ["whole blocks", "depthwise", "pointwise"])
def test_a_batch_that_turns_out_empty(case):
    x, w, settings = CASES[case]
    arrays = {"x": np.ones(x, "f"), "w": np.ones(w, "f"), "bias": np.ones(w[0], "f")}
    model = build("Conv", arrays, settings, (0,), conv_rules(BLOCK))
    empty = {"x": arrays["x"][:0], "dy": np.ones((0, w[0], *x[2:]), "f")}
    np.testing.assert_array_equal(run(model, arrays | empty)["dw"], np.zeros(w, "f"), strict=True)


@pytest.mark.parametrize("case", ["strided", "depthwise", "strided pointwise"])
def test_without_blocked_kernels(case):
    assert all(domain != NCHWC for domain, _ in compare(*CASES[case], block=0))


@pytest.mark.parametrize(
    ("x", "w", "settings"),
    [
        ((2, 6, 4, 4), (4, 3, 3, 3), {"group": 2}),
        ((1, 2, 3, 3, 3), (2, 2, 2, 2, 2), {}),
        ((2, 8, 16, 16), (4, 8, 8, 8), {"strides": [8, 8]}),
        ((2, 3, 5, 5), (4, 3, 2, 2), {"auto_pad": "SAME_LOWER"}),
    ],
)
def test_convolutions_that_the_blocked_kernels_cannot_take(x, w, settings):
    compare(x, w, settings)
