"""Inverses, determinants and linear systems."""

import pytest
import torch
from torch import linalg

import ortgrad
from tests.capture.cases import check_cases
from tests.eager_check import Lambda, check, rand

CASES = {
    "inverse": lambda a, b: linalg.inv(a),
    "det": lambda a, b: linalg.det(a),
    "slogdet": lambda a, b: linalg.slogdet(a),
    "solve": linalg.solve,
    "vector": lambda a, b: linalg.solve(a, b[:, 0]),
    "from the right": lambda a, b: linalg.solve(a, b.mT, left=False),
    "triangular": lambda a, b: linalg.solve_triangular(a.flip(-1), b, upper=False),
}


def system(batch, size, dtype=torch.float64):
    """Well conditioned, but only once its rows are exchanged."""
    a = torch.randn(batch, size, size, dtype=dtype) / size + 3 * torch.eye(size).flip(0)
    return [a.requires_grad_(), rand(size, 6, dtype=dtype)]


def test_first_and_second_derivatives():
    check_cases(CASES, system(2, 3), order=2)


def test_symbolic_sizes():
    check_cases(CASES, system(2, 3, torch.float32), system(5, 8, torch.float32), symbolic=True)


def test_a_singular_matrix_is_left_to_pytorch():
    singular = torch.tensor([[1.0, 2], [2, 4]], requires_grad=True)
    with pytest.warns(ortgrad.FallbackWarning):
        check(linalg.det, singular, fallback="warn")
    with pytest.raises(linalg.LinAlgError, match="singular"):
        ortgrad.ORTModule(Lambda(linalg.inv))(singular)


def test_a_large_matrix_is_left_to_pytorch():
    with pytest.warns(ortgrad.FallbackWarning, match="quicker"):
        check(linalg.solve, *system(1, 40), fallback="warn")
