"""Triangular systems and Cholesky's factor."""

import functools

import torch

from ortgrad.ops.factorizations import cholesky, solve_triangular
from tests.kernels.graphs import F32, F64, Case, Input, compare, crossed, normal, sized

SIZES = sized("bnm", (3, 37, 70), (40, 5, 1), (1, 1, 1), (2, 64, 32), (1, 131, 3))


def dominant(shape, sizes):
    """Each triangle defines a positive definite matrix, and the two matrices differ."""
    return normal(shape, sizes) / shape[-1] / 2 + 2 * torch.eye(shape[-1])


def solve(op, a, b, upper, unit, turned):
    a = op.Transpose(a, perm=[0, 2, 1]) if turned else a
    return solve_triangular(op, a, b, upper=upper, unit=unit)


A, B = Input("b", "n", "n", draw=dominant), Input("b", "n", "m")
CASES = {
    "cholesky": Case(cholesky, [A], SIZES, ("Cholesky",)),
    **{
        name: Case(
            functools.partial(solve, upper=upper, unit=unit, turned=turned),
            [A, B], SIZES, ("SolveTriangular",),
        )
        for name, upper, unit, turned in [("lower", 0, 0, 1), ("unit upper", 1, 1, 0)]
    },
}  # fmt: skip


@crossed(CASES, (F32, F64), count=1)
def test_against_the_body(name, setting):
    compare(CASES[name], setting)
