import numpy as np

from tests.onnx_check import check_node, normal


def doubles(*shapes):
    return [normal(*shape, dtype=np.float64) * 1.01 for shape in shapes]


def test_plain():
    check_node("DeformConv", *doubles((1, 2, 4, 3), (3, 2, 2, 2), (1, 8, 3, 2)), forms=["static"])


def test_every_input_and_attribute():
    arrays = doubles((2, 6, 5, 4), (4, 3, 2, 3), (2, 36, 3, 2), (4,), (2, 18, 3, 2))
    settings = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 1, 0, 1]}
    forms = ["static", "symbolic"]
    check_node("DeformConv", *arrays, group=2, offset_group=3, order=1, forms=forms, **settings)
