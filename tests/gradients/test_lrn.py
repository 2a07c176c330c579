import pytest

from tests.onnx_check import check_node, normal


@pytest.mark.parametrize("size", [1, 3, 7])
def test_lrn(size):
    settings = {"size": size, "alpha": 0.8, "beta": 0.6, "bias": 1.5}
    check_node("LRN", normal(2, 5, 2, 2), forms=("static", "symbolic"), **settings)


def test_defaults():
    check_node("LRN", normal(1, 4, 2, 2) * 100, size=3, step=0.1, order=1)
