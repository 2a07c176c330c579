import numpy as np
import pytest

from tests.onnx_check import check_node, normal


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3), (3, 4)),
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((2, 4, 3), (3, 5)),
        ((4, 3), (2, 3, 5)),
        ((2, 1, 4, 3), (5, 3, 2)),
    ],
)
def test_matmul(shapes):
    check_node("MatMul", normal(*shapes[0]), normal(*shapes[1], seed=1))


@pytest.mark.parametrize("flip_a", [0, 1])
@pytest.mark.parametrize("flip_b", [0, 1])
@pytest.mark.parametrize("bias", [None, (), (4,), (2, 1)])
@pytest.mark.sampled(4)
def test_gemm(flip_a, flip_b, bias):
    a, b = normal(*(2, 3)[:: -1 if flip_a else 1]), normal(*(3, 4)[:: -1 if flip_b else 1])
    rest = () if bias is None else (normal(*bias),)
    check_node("Gemm", a, b, *rest, transA=flip_a, transB=flip_b, alpha=0.5, beta=2.0)


@pytest.mark.parametrize(
    "x",
    [
        normal(1, 1),
        normal(2, 3, 3),
        np.float32([[1, 2, 3], [2, 4, 6], [0, 1, 5]]),
        np.float32([[1, 2, 3], [2, 4, 6], [3, 6, 9]]),
        np.zeros((2, 2), np.float32),
    ],
    ids=["one", "batch", "rank 2", "rank 1", "rank 0"],
)
def test_det(x):
    # These determinants are at most cubic, so a large step adds little error and reduces noise.
    check_node("Det", x, forms=["static", "symbolic"], step=2**-7)
