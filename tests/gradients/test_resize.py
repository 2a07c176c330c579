import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper

from tests.onnx_check import check_model, gradients, ints, needs_sound_kernel, node_model, normal

X = normal(2, 2, 5, 7)
MODES = ["nearest", "linear", "cubic"]


def floats(*values):
    return np.array(values, np.float32)


def check(x, roi=None, scales=None, sizes=None, *, order=1, **settings):
    for form in ("static", "runtime"):
        model, feeds = node_model("Resize", x, roi, scales, sizes, form=form, **settings)
        if form == "static":
            model, feeds = with_constants(model, feeds)
        check_model(model, feeds, wrt=["x0"], order=order, step=0.5)


def with_constants(model, feeds):
    for value in list(model.graph.input)[1:]:
        data = numpy_helper.from_array(feeds[value.name])
        model.graph.node.insert(0, helper.make_node("Constant", [], [value.name], value=data))
    del model.graph.input[1:]
    return model, {"x0": feeds["x0"]}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "coordinates",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
@pytest.mark.sampled(5)
def test_coordinate_modes(mode, coordinates):
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates, "axes": [2, 3]}
    check(X, scales=floats(1.7, 0.6), **settings)


@pytest.mark.parametrize("mode", MODES)
def test_sizes_and_second_derivatives(mode):
    check(X, sizes=ints(1, 9), axes=[3, 2], mode=mode, order=2)


def test_negative_axes():
    needs_sound_kernel("crash on a negative axis")
    for mode in MODES:
        check(X, sizes=ints(1, 9), axes=[-1, 2], mode=mode, order=2)


@pytest.mark.parametrize("rounding", ["round_prefer_ceil", "floor", "ceil"])
def test_nearest_modes(rounding):
    settings = {"nearest_mode": rounding, "coordinate_transformation_mode": "asymmetric"}
    check(X, scales=floats(1, 0.5, 2, 3), **settings)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sizes", [(7, 4), (5, 9)])
def test_crop(mode, sizes):
    settings = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 3.0}
    roi = floats(0, 0, 0.3, -0.2, 1, 1, 1.3, 0.8)
    check(X, roi, sizes=ints(2, 2, *sizes), mode=mode, **settings)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("exclude_outside", [0, 1])
def test_antialias(mode, exclude_outside):
    settings = {"mode": mode, "antialias": 1, "exclude_outside": exclude_outside}
    check(normal(1, 2, 4, 23), scales=floats(1, 1, 1.5, 0.3), cubic_coeff_a=-0.5, **settings)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_aspect_ratio(policy, mode):
    check(X, sizes=ints(8, 4), axes=[2, 3], keep_aspect_ratio_policy=policy, mode=mode)


@pytest.mark.parametrize("other", [1, 2])
def test_a_scale_that_keeps_the_length(other):
    check(X, scales=floats(1, 1, other, 1.1), mode="linear")


@pytest.mark.parametrize("scales", [(2, 0.7), (1.5, 2, 0.7), (1, 2, 0.7, 1), (1, 1, 2, 0.7, 1.5)])
def test_other_ranks_and_layouts(scales):
    check(normal(*(2, 3, 3, 4, 2)[: len(scales)]), scales=floats(*scales), mode="linear")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_opset_11(mode):
    given = X, floats(), floats(), ints(2, 2, 3, 9)
    check_model(*with_constants(*node_model("Resize", *given, mode=mode, opset=11)), step=0.5)


def test_an_axis_too_long_for_a_matrix():
    x, dy = torch.tensor(normal(1, 1, 1, 100_000), requires_grad=True), normal(1, 1, 1, 200_000)
    F.interpolate(x, size=(1, 200_000), mode="bilinear").backward(torch.tensor(dy))
    model, feeds = node_model("Resize", x.detach().numpy(), None, None, dy.shape, mode="linear")
    np.testing.assert_allclose(gradients(model, feeds, {"y0": dy})["x0.grad"], x.grad, atol=1e-6)


def test_a_length_that_float32_rounds_up():
    check(normal(1, 1, 2, 10), scales=floats(1, 1, 1, 0.7), mode="linear")
