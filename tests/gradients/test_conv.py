import numpy as np
import pytest

from ortgrad.errors import UnsupportedError
from tests.onnx_check import check_node, gradients, node_model, normal
from tests.text_models import check_text

FORMS = ("static", "symbolic")
# A convolution is bilinear, so a large finite-difference step loses no accuracy.
EXACT = {"forms": FORMS, "step": 0.1}


@pytest.mark.parametrize(
    ("x", "w", "settings"),
    [
        ((2, 3, 7), (4, 3, 3), {"strides": [2], "pads": [2, 0]}),
        ((2, 3, 5, 6), (2, 3, 3, 2), {}),
        ((2, 4, 6, 6), (6, 2, 3, 3), {"group": 2, "strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ((2, 3, 8, 7), (6, 1, 2, 3), {"group": 3, "dilations": [3, 2], "strides": [2, 3]}),
        ((1, 2, 3, 4), (2, 2, 1, 2), {"pads": [3, 0, 1, 4], "strides": [4, 1]}),
        ((1, 2, 1), (2, 2, 1), {"pads": [2, 0], "strides": [4]}),
        ((1, 2, 4, 5, 3), (2, 1, 2, 3, 2), {"group": 2, "pads": [1, 0, 1, 0, 2, 1]}),
        ((2, 2, 5, 6), (3, 2, 2, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((2, 2, 5, 6), (3, 2, 2, 4), {"auto_pad": "SAME_LOWER", "kernel_shape": [2, 4]}),
        ((2, 2, 8, 8), (3, 2, 1, 1), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ((2, 2, 8, 8), (3, 2, 1, 1), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
        ((2, 2, 5, 6), (3, 2, 2, 3), {"auto_pad": "VALID", "strides": [2, 2]}),
    ],
)
@pytest.mark.sampled(5)
def test_conv(x, w, settings):
    order = 1 if "auto_pad" in settings else 2
    check_node("Conv", normal(*x), normal(*w), normal(w[0]), order=order, **EXACT, **settings)


@pytest.mark.parametrize(
    ("x", "w", "settings"),
    [
        ((2, 3, 4), (3, 2, 3), {"strides": [2], "pads": [2, 0]}),
        ((2, 4, 3, 3), (4, 3, 3, 2), {"group": 2, "strides": [2, 3], "output_padding": [1, 2]}),
        ((1, 2, 3, 4), (2, 1, 2, 3), {"group": 2, "dilations": [3, 2], "pads": [1, 2, 0, 1]}),
        ((1, 2, 4), (2, 2, 2), {"dilations": [3], "output_padding": [1], "strides": [2]}),
        ((1, 2, 2, 3, 2), (2, 2, 2, 1, 2), {"strides": [1, 2, 2]}),
        ((1, 2, 3, 3), (2, 2, 3, 3), {"strides": [2, 2], "output_shape": [6, 4]}),
        ((1, 2, 3, 3), (2, 2, 3, 3), {"strides": [3, 2], "output_shape": [10, 8]}),
        ((1, 2, 3, 3), (2, 2, 3, 4), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((1, 2, 3, 3), (2, 2, 3, 2), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 3), (2, 2, 3), {"strides": [2], "auto_pad": "SAME_UPPER", "output_shape": [4]}),
        ((1, 2, 3), (2, 2, 3), {"strides": [2], "output_padding": [1], "output_shape": [5]}),
    ],
)
@pytest.mark.sampled(4)
def test_conv_transpose(x, w, settings):
    bias = normal(w[1] * settings.get("group", 1))
    order = 2 if "group" in settings or settings.get("output_shape") == [6, 4] else 1
    check_node("ConvTranspose", normal(*x), normal(*w), bias, order=order, **EXACT, **settings)


@pytest.mark.parametrize("opset", [11, 22])
def test_other_opsets(opset):
    check_node("Conv", normal(1, 2, 5), normal(3, 2, 2), opset=opset, order=1, **EXACT)


@pytest.mark.parametrize("form", FORMS)
def test_empty_batch(form):
    model, feeds = node_model("Conv", normal(0, 2, 4, 4), normal(3, 2, 3, 3), normal(3), form=form)
    result = gradients(model, feeds, {"y0": normal(0, 3, 2, 2)})
    for name, x in feeds.items():
        np.testing.assert_array_equal(result[f"{name}.grad"], np.zeros_like(x), strict=True)


@pytest.mark.parametrize("form", FORMS)
def test_negative_automatic_padding_is_refused(form):
    x, w = normal(1, 1, 8), normal(1, 1, 1)
    with pytest.raises(UnsupportedError, match="explicit pads"):
        check_node("Conv", x, w, strides=[4], auto_pad="SAME_UPPER", forms=[form])


def test_same_padding_with_a_kernel_shorter_than_the_stride():
    """ONNX Runtime's result is then smaller than ONNX's inference says."""
    text = 't = ConvTranspose<strides=[2, 2], auto_pad="SAME_UPPER">(x, w)  y = Sin(t)'
    check_text(text, {"x": normal(2, 1, 4, 4), "w": normal(1, 2, 1, 1)})
