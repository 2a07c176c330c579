import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import ortgrad
from tests.onnx_check import check_node, gradients, node_model, normal

X = normal(3, 4)
INSIDE, POSITIVE = X / 2, np.abs(X)
UNARY = {
    **dict.fromkeys(["Neg", "Abs", "Exp", "Erf", "Sin", "Cos", "Atan", "Sinh", "Cosh"], X),
    **dict.fromkeys(["Asinh", "Tanh", "Sigmoid", "Relu", "LeakyRelu", "Elu", "Selu", "Celu"], X),
    **dict.fromkeys(["Softplus", "Softsign", "Mish", "Gelu", "Identity", "Reciprocal"], X),
    **dict.fromkeys(["HardSigmoid", "HardSwish", "ThresholdedRelu", "Shrink"], X * 2.7),
    **dict.fromkeys(["Floor", "Ceil", "Round", "Sign", "Hardmax"], X),
    **dict.fromkeys(["Tan", "Asin", "Acos", "Atanh"], INSIDE),
    **dict.fromkeys(["Sqrt", "Log"], POSITIVE),
    "Acosh": POSITIVE + 1,
}


@pytest.mark.parametrize("op_type", UNARY)
def test_unary(op_type):
    check_node(op_type, UNARY[op_type], forms=["static", "symbolic"])


@pytest.mark.skipif(not onnx.defs.has("Expm1"), reason="this onnx has no opset 29")
@pytest.mark.parametrize(
    ("op_type", "slope"), [("Expm1", np.exp), ("Log1p", lambda x: 1 / (1 + x))]
)
def test_unary_of_opset_29(op_type, slope):
    """ONNX Runtime does not load that opset yet."""
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 29]>
        g (double[4] x) => (double[4] y) {{ y = {op_type}(x) }}"""
    )
    x, dy = np.array([-0.9, 1e-20, 0.5, 30]), np.array([1.0, -2, 3, 4])
    evaluator = ReferenceEvaluator(ortgrad.differentiate(model))
    (dx,) = evaluator.run(["x.grad"], {"x": x, "y.grad": dy})
    np.testing.assert_allclose(dx, dy * slope(x), rtol=1e-14)


@pytest.mark.parametrize(
    ("op_type", "settings"),
    [
        ("Gelu", {"approximate": "tanh"}),
        ("LeakyRelu", {"alpha": 0.3}),
        ("Elu", {"alpha": 2.0}),
        ("Selu", {"alpha": 2.0, "gamma": 3.0}),
        ("Celu", {"alpha": 2.0}),
        ("HardSigmoid", {"alpha": 0.5, "beta": 0.6}),
        ("Swish", {"alpha": 1.5, "opset": 24}),
        ("Cast", {"to": 11}),
    ],
)
def test_attributes(op_type, settings):
    check_node(op_type, X, forms=["static"], **settings)


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean"])
@pytest.mark.parametrize(
    "shapes", [((2, 3), (2, 3)), ((2, 1, 3), (4, 1)), ((), (3,)), ((1, 3), (2, 3)), ((0, 3), (3,))]
)
@pytest.mark.sampled(10)
def test_broadcasting(op_type, shapes):
    check_node(op_type, normal(*shapes[0]), normal(*shapes[1], seed=1) * 1.37)


def test_three_operands():
    for op_type in ("Max", "Min", "Sum"):
        check_node(op_type, normal(2, 3), normal(3) * 1.1, normal(2, 1) * 0.7)


def test_others():
    check_node("Pow", POSITIVE, normal(4))
    check_node("PRelu", X, normal(4))
    check_node("Mod", np.float32([[3.3], [-4.6]]), np.float32([1, -2, 1.4]), fmod=1)
    check_node("Where", X > 0, normal(4), normal(3, 1))
    check_node("CastLike", X, normal(1, dtype=np.float64))


@pytest.mark.parametrize("bounds", [(-0.5, 0.9), (None, 0.9), (-0.5, None), (0.9, -0.5)])
def test_clip(bounds):
    check_node("Clip", X, *(b if b is None else np.float32(b) for b in bounds))


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axis", [{}, {"axis": 0}, {"axis": -2}])
@pytest.mark.sampled(4)
def test_softmax(op_type, opset, axis):
    check_node(op_type, normal(2, 3, 4), opset=opset, **axis)


def test_sigmoid_reads_its_output_and_recomputes_nothing():
    model, _ = node_model("Sigmoid", X)
    nodes = ortgrad.differentiate(model).graph.node
    assert [node.op_type for node in nodes if "x0" in node.input] == ["Sigmoid"]
    assert {node.op_type for node in nodes} <= {"Sigmoid", "Constant", "Sub", "Mul"}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("form", ["static", "runtime"])
def test_dropout_uses_the_forward_mask(training, form):
    x = normal(50, 20)
    model, feeds = node_model("Dropout", x, np.float32(0.25), np.array(training), form=form)
    dy = normal(50, 20, seed=1)
    result = gradients(model, feeds, {"y0": dy}, ["x0"])
    np.testing.assert_allclose(result["x0.grad"], dy * result["y0"] / x, rtol=1e-5)
    assert (result["y0"] == 0).any() == training


@pytest.mark.parametrize("training", [False, True])
def test_dropout_ratio_scales_the_mask_that_was_drawn(training):
    model, feeds = node_model("Dropout", X, np.float32(0.25), np.array(training), form="runtime")
    result = gradients(model, feeds, {"y0": X})
    assert result["x1.grad"] == pytest.approx(training * (X * result["y0"]).sum() / 0.75, rel=1e-5)


@pytest.mark.parametrize(
    ("op_type", "biased", "settings"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 0.6}),
    ],
)
def test_contrib_gelus(op_type, biased, settings):
    inputs = [normal(2, 3), normal(3)][: 1 + biased]
    check_node(op_type, *inputs, domain="com.microsoft", forms=["symbolic"], **settings)
    model, _ = node_model(op_type, *inputs, domain="com.microsoft", **settings)
    assert op_type in {node.op_type for node in ortgrad.differentiate(model).graph.node}
