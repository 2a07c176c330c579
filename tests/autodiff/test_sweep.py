import inspect
import sys

import numpy as np
import pytest
from onnx import helper

import ortgrad
from ortgrad.autodiff.registry import zero
from tests.onnx_check import check_model, gradients, make_model, normal, run
from tests.text_models import check_text, operators, parse, text_model

X = normal(2, 3, dtype=np.float64)


def test_fan_out_is_summed():
    check_text("a = Mul(x, x)  y = Sin(a)  b = Add(a, x)  z = Mul(b, y)", {"x": X}, "y z")


def test_an_unreached_input_gets_zeros():
    feeds = {"x": X, "unused": X[0], "flat": X}
    found = gradients(text_model("a = Floor(flat)  y = Mul(x, a)", feeds), feeds, {"y": X})
    np.testing.assert_array_equal(found["unused.grad"], np.zeros(3))
    np.testing.assert_array_equal(found["flat.grad"], np.zeros((2, 3)))


def test_no_template_is_called_for_a_zero_cotangent():
    ortgrad.register_gradient("Sqrt")(lambda op, node, dy: pytest.fail("called"))
    ortgrad.register_gradient("Neg")(zero)
    model = text_model("a = Sqrt(x)  b = Neg(a)  y = Add(b, x)", {"x": abs(X)})
    assert list(operators(ortgrad.differentiate(model).graph)).count("Add") == 1


def test_an_unused_output_has_none_for_its_cotangent():
    seen = []
    ortgrad.register_gradient("Split")(lambda op, node, *dys: seen.extend(dys))
    ortgrad.differentiate(text_model("a, y = Split<num_outputs = 2>(x)", {"x": X}))
    assert [dy is None for dy in seen] == [True, False]


def test_templates_are_told_what_is_wanted():
    seen = []
    ortgrad.register_gradient("Mul")(lambda op, node, dy: seen.extend(map(op.wants, node.inputs)))
    ortgrad.differentiate(text_model("y = Mul(x, w)", {"x": X, "w": X}), wrt="w")
    assert seen == [False, True]


def test_an_inner_value_and_its_source():
    model = text_model("a = Sin(x)  y = Mul(a, a)", {"x": X})
    found = gradients(model, {"x": X}, {"y": X}, ["a", "x"])
    np.testing.assert_allclose(found["a.grad"], 2 * np.sin(X) * X)
    np.testing.assert_allclose(found["x.grad"], 2 * np.sin(X) * X * np.cos(X))


SHAPES = [((2, 3), (2, 3)), ((1, 3), (2, 3)), ((2, 1), (1, 3)), ((1, 1), (0, 3))]


@pytest.mark.parametrize(("a", "b"), SHAPES)
def test_a_symbolic_size_may_be_one(a, b):
    model = parse("g (double[i,j] a, double[k,l] b) => (double[?,?] y) { y = Mul(a, b) }")
    check_model(model, {"a": normal(*a, dtype=float), "b": normal(*b, dtype=float)}, order=2)


@pytest.mark.parametrize(("a", "b"), [*SHAPES, ((), (2, 3)), ((4, 1, 3), (2, 1)), ((), ())])
def test_unknown_rank(a, b):
    model = parse("g (double[] a, double[] b) => (double[] y) { y = Mul(a, b) }")
    a, b = normal(*a, dtype=float), normal(*b, dtype=float, seed=1)
    dy = normal(*(a * b).shape, dtype=float, seed=2)
    found = run(ortgrad.differentiate(model), {"a": a, "b": b, "y.grad": dy})
    for name, x, other in (("a", a, b), ("b", b, a)):
        units = np.eye(x.size).reshape(x.size, *x.shape)
        expected = np.reshape([np.sum(unit * other * dy) for unit in units], x.shape)
        np.testing.assert_allclose(found[f"{name}.grad"], expected, strict=True)


def test_a_template_that_needs_the_rank_says_so():
    model = parse("g (float[] a, float[2,3,3] b) => (float[] y) { y = MatMul(a, b) }")
    with pytest.raises(ortgrad.UnsupportedError, match=r"MatMul.*rank of 'a' is unknown.*Declare"):
        ortgrad.differentiate(model)


def test_a_long_chain_needs_no_recursion():
    count = 2000
    nodes = [helper.make_node("Add", [f"v{i}", "w"], [f"v{i + 1}"]) for i in range(count)]
    feeds = {"v0": X, "w": X}
    model = make_model(nodes, feeds, [f"v{count}"])
    ortgrad.differentiate(text_model("y = Add(x, x)", {"x": X}))  # Imports nest deeply.
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    try:
        result = ortgrad.differentiate(model)
    finally:
        sys.setrecursionlimit(limit)
    found = run(result, feeds | {f"v{count}.grad": X})
    np.testing.assert_allclose(found["w.grad"], count * X)
