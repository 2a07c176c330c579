import numpy as np
import pytest
import torch

from tests.onnx_check import check_node, gradients, ints, node_model, normal

X = normal(2, 3, 4)
OTHERS = ["Sum", "Mean", "Prod", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"]


def reduction(op_type, opset, axes):
    """The inputs after the first, and the attributes, that give `axes` in this opset."""
    if axes is None:
        return (), {}
    as_input = opset >= (13 if op_type == "ReduceSum" else 18)
    return ((ints(*axes),), {}) if as_input else ((), {"axes": axes})


@pytest.mark.parametrize("kind", ["Max", "Min"])
@pytest.mark.parametrize("opset", [11, 12, 13, 18, 20])
@pytest.mark.parametrize("axes", [None, [1], [-1, 0]])
@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.sampled(15)
def test_extremes_share_ties_as_pytorch_does(kind, opset, axes, keepdims):
    x = np.round(X)
    x[0, :2, 0] = np.inf if kind == "Max" else -np.inf
    rest, settings = reduction(f"Reduce{kind}", opset, axes)
    leaf = torch.tensor(x, requires_grad=True)
    y = (torch.amax if kind == "Max" else torch.amin)(leaf, axes or [], bool(keepdims))
    dy = normal(*y.shape)
    y.backward(torch.tensor(dy))
    for form in ("static", "symbolic", "runtime"):
        model, feeds = node_model(
            f"Reduce{kind}", x, *rest, opset=opset, keepdims=keepdims, form=form, **settings
        )
        np.testing.assert_allclose(gradients(model, feeds, {"y0": dy})["x0.grad"], leaf.grad)


@pytest.mark.parametrize("kind", ["Max", "Min", "Sum", "Mean", "Prod"])
@pytest.mark.parametrize("noop", [0, 1])
@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize("axes", [(), (ints(),), (ints(1),)])
@pytest.mark.sampled(10)
def test_noop_with_empty_axes(kind, noop, keepdims, axes):
    check_node(f"Reduce{kind}", normal(2, 3), *axes, noop_with_empty_axes=noop, keepdims=keepdims)


@pytest.mark.parametrize("kind", OTHERS)
@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(("axes", "keepdims"), [(None, 0), ([1], 1), ([-1, 0], 0)])
@pytest.mark.sampled(15)
def test_reductions(kind, opset, axes, keepdims):
    rest, settings = reduction(f"Reduce{kind}", opset, axes)
    x = np.abs(X) if kind == "LogSum" else X
    check_node(f"Reduce{kind}", x, *rest, opset=opset, keepdims=keepdims, **settings)


def test_product_with_zeros():
    x = normal(4, 3)
    x[1, 0] = x[2, :2] = x[3] = 0
    check_node("ReduceProd", x, ints(1))


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_cumsum(exclusive, reverse):
    check_node("CumSum", X, np.int64(-2), exclusive=exclusive, reverse=reverse)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k(largest):
    check_node("TopK", X, ints(2), outputs=2, axis=1, largest=largest)


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_cumprod(exclusive, reverse):
    x = normal(4, 5, dtype=np.float64)
    x[1, 2] = x[2, [0, 3]] = x[3, [1, 2, 4]] = 0
    settings = {"exclusive": exclusive, "reverse": reverse, "forms": ["static", "runtime"]}
    check_node("CumProd", x, np.int64(-1), opset=26, **settings)
