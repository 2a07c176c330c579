from tests.onnx_check import check_node, ints, normal


def test_two_axes():
    settings = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    check_node("Col2Im", normal(2, 12, 6), ints(4, 6), ints(2, 3), step=0.1, **settings)


def test_three_axes():
    check_node("Col2Im", normal(1, 8, 8), ints(3, 2, 3), ints(2, 1, 2), step=0.1, order=1)
