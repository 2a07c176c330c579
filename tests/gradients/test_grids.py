import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.onnx_check import check_node, gradients, ints, node_model, normal

PADDINGS = ["zeros", "border", "reflection"]


def uniform(*shape):
    return np.random.default_rng(0).uniform(-2.5, 2.5, shape)


def compare_with_torch(x, grid, mode, padding, corners, form):
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, grid)]
    y = F.grid_sample(*leaves, mode if mode == "nearest" else f"bi{mode}", padding, bool(corners))
    dy = normal(*y.shape, dtype=x.dtype)
    y.backward(torch.tensor(dy))
    settings = {"mode": mode, "padding_mode": padding, "align_corners": corners}
    actual = gradients(*node_model("GridSample", x, grid, form=form, **settings), {"y0": dy})
    for name, expected in {
        "y0": y.detach(),
        "x0.grad": leaves[0].grad,
        "x1.grad": leaves[1].grad,
    }.items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-9, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.sampled(6)
def test_grid_sample(mode, padding, corners):
    x, form = normal(2, 2, 4, 5, dtype=np.float64), "symbolic" if corners else "static"
    compare_with_torch(x, uniform(2, 5, 6, 2), mode, padding, corners, form)


@pytest.mark.parametrize(("mode", "padding"), [("nearest", "border"), ("linear", "reflection")])
def test_volumes(mode, padding):
    x = normal(2, 2, 3, 4, 2, dtype=np.float64)
    compare_with_torch(x, uniform(2, 2, 3, 2, 3), mode, padding, 0, "static")


@pytest.mark.parametrize("padding", PADDINGS)
def test_points_on_pixels_and_borders(padding):
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 5)] * 2), -1)[None]
    compare_with_torch(normal(1, 2, 5, 5, dtype=np.float64), grid, "linear", padding, 1, "static")


@pytest.mark.parametrize(("mode", "padding"), [("linear", "reflection"), ("cubic", "zeros")])
def test_second_derivatives(mode, padding):
    x, settings = normal(1, 2, 3, 4, dtype=np.float64), {"mode": mode, "padding_mode": padding}
    check_node("GridSample", x, uniform(1, 3, 3, 2) / 2, forms=["symbolic"], **settings)


def test_opset_16():
    x, grid = normal(1, 2, 3, 4), normal(1, 2, 2, 2)
    check_node("GridSample", x, grid, mode="bicubic", opset=16, order=1, forms=["static"])


@pytest.mark.parametrize("image", [(3, 4), (2, 3, 4)])
@pytest.mark.parametrize("corners", [0, 1])
def test_affine_grid(image, corners):
    theta = normal(2, len(image), len(image) + 1)
    check_node("AffineGrid", theta, ints(2, 3, *image), align_corners=corners, step=0.1)
