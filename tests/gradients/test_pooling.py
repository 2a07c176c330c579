import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ortgrad
from ortgrad.errors import UnsupportedError
from tests.onnx_check import (
    check_node,
    gradients,
    ints,
    needs_sound_kernel,
    node_model,
    normal,
    run,
)

FORMS = ("static", "symbolic")
WINDOWS = [
    ((2, 2, 7), {"kernel_shape": [3], "strides": [2], "pads": [2, 1]}),
    ((2, 2, 4, 5), {"kernel_shape": [2, 2], "strides": [2, 2]}),
    ((1, 2, 5, 4), {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
    ((1, 2, 6, 4), {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}),
    (
        (1, 2, 6, 6),
        {"kernel_shape": [2, 2], "dilations": [2, 3], "strides": [2, 1], "ceil_mode": 1},
    ),
    ((1, 2, 3, 4, 3), {"kernel_shape": [2, 3, 2], "strides": [1, 2, 2], "ceil_mode": 1}),
    ((1, 2, 5, 6), {"kernel_shape": [2, 3], "strides": [2, 2], "auto_pad": "SAME_UPPER"}),
    ((1, 2, 5, 4), {"kernel_shape": [2, 3], "auto_pad": "SAME_LOWER"}),
    ((1, 2, 5, 4), {"kernel_shape": [2, 3], "auto_pad": "VALID"}),
]


@pytest.mark.parametrize(("shape", "settings"), WINDOWS)
def test_max_pool(shape, settings):
    check_node("MaxPool", normal(*shape), forms=FORMS, **settings)


@pytest.mark.parametrize("shape", [(2, 2, 5), (2, 2, 3, 5), (1, 2, 3, 4, 5)])
def test_max_pool_with_column_major_indices(shape):
    kernel = [2] * (len(shape) - 2)
    check_node("MaxPool", normal(*shape), kernel_shape=kernel, storage_order=1, outputs=2, order=1)


@pytest.mark.parametrize("fill", [0, -np.inf])
def test_max_pool_gives_ties_to_the_first(fill):
    if fill:
        needs_sound_kernel("find no maximum in a window of -inf")
    x, dy = torch.full((2, 2, 4, 5), float(fill), requires_grad=True), normal(2, 2, 2, 3)
    F.max_pool2d(x, 3, 2, 1).backward(torch.tensor(dy))
    settings = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    model, feeds = node_model("MaxPool", x.detach().numpy(), **settings)
    np.testing.assert_allclose(gradients(model, feeds, {"y0": dy})["x0.grad"], x.grad)


@pytest.mark.parametrize(("shape", "settings"), WINDOWS)
@pytest.mark.parametrize("count_include_pad", [0, 1])
@pytest.mark.sampled(6)
def test_average_pool(shape, settings, count_include_pad):
    uneven = len(set(settings.get("pads", ()))) > 1 or "SAME" in settings.get("auto_pad", "")
    if count_include_pad and uneven:
        needs_sound_kernel("count one axis's padding by another's")
    settings = settings | {"count_include_pad": count_include_pad}
    check_node("AveragePool", normal(*shape), forms=FORMS, order=1, **settings)


def test_second_derivatives_of_average_pool():
    shape, settings = WINDOWS[3]
    check_node("AveragePool", normal(*shape), forms=FORMS, count_include_pad=1, **settings)


@pytest.mark.parametrize("opset", [11, 22])
def test_average_pool_in_other_opsets(opset):
    needs_sound_kernel("count what overhangs the padding in some opsets")
    shape, settings = WINDOWS[3]
    check_node("AveragePool", normal(*shape), count_include_pad=1, opset=opset, order=1, **settings)


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 2, 3, 2), (1, 2, 2, 3, 2)])
def test_global_pools(op_type, shape):
    check_node(op_type, normal(*shape), forms=FORMS)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize("opset", [20, 22])
def test_ceil_mode_drops_a_window_that_starts_in_the_padding(op_type, opset):
    """Before opset 22 ONNX's own inference counts that window, so its checker is not asked."""
    needs_sound_kernel("infer one window more than they compute")
    x, dy = torch.tensor(normal(1, 2, 5), requires_grad=True), normal(1, 2, 3)
    if op_type == "MaxPool":
        y = F.max_pool1d(x, 2, 2, 1, ceil_mode=True)
    else:
        y = F.avg_pool1d(x, 2, 2, 1, ceil_mode=True, count_include_pad=False)
    y.backward(torch.tensor(dy))
    settings = {"kernel_shape": [2], "strides": [2], "pads": [1, 1], "ceil_mode": 1}
    model, feeds = node_model(op_type, x.detach().numpy(), opset=opset, **settings)
    actual = run(ortgrad.differentiate(model), feeds | {"y0.grad": dy})
    np.testing.assert_allclose(actual["x0.grad"], x.grad)


@pytest.mark.parametrize(("case", "p"), [(0, 1), (1, 2), (3, 3), (4, 2), (6, 2)])
def test_lp_pool(case, p):
    shape, settings = WINDOWS[case]
    check_node("LpPool", normal(*shape), p=p, forms=FORMS, **settings)


def test_lp_pool_of_zeros():
    model, feeds = node_model("LpPool", np.zeros((1, 1, 4), np.float32), kernel_shape=[2])
    assert not gradients(model, feeds, {"y0": normal(1, 1, 3)})["x0.grad"].any()


@pytest.mark.parametrize("output_shape", [[], [ints(1, 2, 5, 5)]])
def test_max_unpool(output_shape):
    indices = ints(1, 6, 8, 15, 16, 19, 29, 26).reshape(1, 2, 2, 2)
    settings = {"kernel_shape": [2, 2], "strides": [2, 2]}
    check_node("MaxUnpool", normal(1, 2, 2, 2), indices, *output_shape, **settings)


def test_automatic_padding_of_a_dilated_pool_is_refused():
    settings = {"kernel_shape": [2], "dilations": [3], "auto_pad": "SAME_UPPER"}
    with pytest.raises(UnsupportedError, match="explicit pads"):
        check_node("AveragePool", normal(1, 1, 8), **settings)
