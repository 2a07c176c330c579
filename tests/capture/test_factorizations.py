"""Factorisations, and what is solved with their factors."""

import math

import pytest
import torch
from torch import linalg

import ortgrad
from tests.capture.cases import check_cases
from tests.eager_check import Lambda, assert_same_step, check, rand


def definite(a):
    return a @ a.mT + torch.eye(a.shape[-2])


def reflected(a):
    return linalg.householder_product(a, 2 / (1 + a.tril(-1).square().sum(-2)))


TRIANGLES = {
    "cholesky": lambda a, b: linalg.cholesky(definite(a)),
    "upper": lambda a, b: linalg.cholesky_ex(definite(a).triu(), upper=True),
    "solve": lambda a, b: torch.cholesky_solve(b, definite(a)),
    "from the right": lambda a, b: linalg.solve_triangular(
        definite(a), b.T, upper=True, left=False
    ),
    "reflections": lambda a, b: reflected(a),
}
OTHERS = {
    "inverse": lambda a, b: torch.cholesky_inverse(definite(a), upper=True),
    "tall lu": lambda a, b: linalg.lu(a),
    "wide lu": lambda a, b: linalg.lu_factor(a.mT),
    "lu_solve": lambda a, b: linalg.lu_solve(
        *linalg.lu_factor(definite(a).flip(-2)), b, adjoint=True
    ),
    "tall qr": lambda a, b: linalg.qr(a),
    "wide qr": lambda a, b: linalg.qr(a.mT),
    "exp": lambda a, b: linalg.matrix_exp(a @ a.mT.flip(-1)),
}


def operands(batch, height, width, dtype=torch.float64):
    return [rand(batch, height, width, dtype=dtype), rand(height, 7, dtype=dtype)]


GROUPS = pytest.mark.parametrize("cases", [TRIANGLES, OTHERS], ids=["triangles", "others"])


def test_first_derivatives():
    check_cases(TRIANGLES | OTHERS, operands(2, 5, 3))


@GROUPS
@pytest.mark.slow
def test_second_derivatives(cases):
    check_cases(cases, operands(2, 4, 3), order=2)


@GROUPS
@pytest.mark.slow
def test_symbolic_sizes(cases):
    check_cases(cases, operands(2, 5, 3), operands(4, 19, 11), symbolic=True)


@pytest.mark.slow
def test_standard_kernels():
    model = Lambda(lambda *given: [case(*given) for case in (TRIANGLES | OTHERS).values()])
    wrapped = ortgrad.ORTModule(model, fallback="never", kernels="standard")
    assert_same_step(wrapped, model, operands(2, 5, 3))


def test_a_matrix_that_is_not_definite():
    wrapped = ortgrad.ORTModule(Lambda(linalg.cholesky))
    for corner in (1, 4, math.nan):
        with pytest.raises(linalg.LinAlgError, match="not positive-definite"):
            wrapped(torch.tensor([[1.0, 2], [2, corner]]))
    with pytest.warns(ortgrad.FallbackWarning):
        check(lambda a: linalg.cholesky_ex(a).info, torch.ones(2, 2), fallback="warn")


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.inv])
@pytest.mark.filterwarnings("ignore::ortgrad.FallbackWarning")
def test_a_result_that_is_computed_only_for_its_error(function):
    def guarded(a):
        try:
            function(a)
        except RuntimeError:
            return a + torch.eye(2)
        return a * 2

    check(guarded, torch.ones(2, 2), fallback="warn")


@pytest.mark.parametrize("function", [linalg.lu_factor, lambda a: linalg.lu_factor(a)[1]])
def test_a_singular_matrix(function):
    with pytest.raises(RuntimeError, match="is zero"):
        ortgrad.ORTModule(Lambda(function))(torch.ones(2, 2))
