import numpy as np
import pytest

from tests.onnx_check import check_node, gradients, ints, node_model, normal

X = normal(3, 4, 2)
REDUCTIONS = ["add", "mul", "max", "min"]


@pytest.mark.parametrize(
    "indices", [np.int64(-1), ints(0, 2, 0, -1), ints(1, 1, 0, 1).reshape(2, 2)]
)
@pytest.mark.parametrize("axis", [0, -2])
def test_gather(indices, axis):
    check_node("Gather", X, indices, axis=axis)


def test_gather_elements():
    check_node("GatherElements", X, ints(0, -1, 3, 3, 1, 1, 2, 0).reshape(2, 2, 2), axis=1)


def test_gather_nd():
    check_node("GatherND", X, ints(0, 1, -1, -2, 0, 1).reshape(3, 2))
    check_node("GatherND", X, ints(0, 1, -1, 3, 2, 2).reshape(3, 2, 1), batch_dims=1)


@pytest.mark.parametrize("reduction", ["none", *REDUCTIONS])
def test_scatter_elements(reduction):
    indices = ints(0, -1, 2, 1) if reduction == "none" else ints(0, 0, -1, 3)
    updates = normal(2, 2) * 1.3
    check_node(
        "ScatterElements", normal(3, 4), indices.reshape(2, 2), updates, axis=1, reduction=reduction
    )


@pytest.mark.parametrize("reduction", ["none", *REDUCTIONS])
def test_scatter_nd(reduction):
    indices = ints(0, 1, -1, -2, 0, 2 if reduction == "none" else 1).reshape(3, 2)
    check_node("ScatterND", X, indices, normal(3, 2) * 1.3, reduction=reduction)


def test_scatter_product_with_zeros():
    updates = np.array([0, 2, 0, 0, 3], np.float32)
    check_node("ScatterElements", normal(3), ints(0, 0, 1, 1, 2), updates, reduction="mul")


def test_one_hot():
    check_node("OneHot", ints(0, 2), np.int64(3), normal(2))


@pytest.mark.parametrize(
    ("starts", "settings"),
    [(None, {}), (ints(2, 0, 1), {"axis": 1}), (ints(3, 0, 7), {"mode": "circular"})],
)
def test_tensor_scatter(starts, settings):
    check_node("TensorScatter", X, normal(3, 2, 2), starts, opset=24, **settings)


@pytest.mark.parametrize("settings", [{}, {"sorted": 0}, {"axis": -2, "outputs": 4}])
def test_unique(settings):
    check_node("Unique", X, forms=["symbolic"], **settings)


def test_unique_gives_the_gradient_to_the_first_of_equals():
    model, feeds = node_model("Unique", np.float32([2, 1, 2, 1, 3]))
    found = gradients(model, feeds, {"y0": np.float32([10, 20, 30])})
    assert found["x0.grad"].tolist() == [20, 10, 0, 0, 30]
