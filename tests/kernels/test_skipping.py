"""Kernels that skip rows: products, and a linear head with its cross-entropy."""

import math

import pytest
import torch

from ortgrad.ops import activations
from ortgrad.ops.skipped_rows import gemm_on_rows, linear_cross_entropy
from ortgrad.runtime.session import RunError
from tests.kernels.graphs import (
    F32,
    F64,
    Case,
    Input,
    compare,
    crossed,
    flags,
    generated,
    indices,
    normal,
    sized,
)


def padded(shape, sizes):
    """Some rows are zero. Others are zero except for their last element."""
    x = normal(shape, sizes)
    x[torch.rand(shape[0]) < 0.2, :-1] = 0
    return x * (torch.rand(shape[0], 1) < sizes["percent"] / 100)


def overflowed(shape, sizes):
    x = normal(shape, sizes)
    x.view(-1)[torch.randint(x.numel(), [5])] = math.inf
    return x


def gradients(op, dy, x):
    return [op.Gemm(dy, x, transA=1), op.ReduceSum(dy, [0], keepdims=0)]


SIZES = sized(("m", "percent"), (211, 60), (1301, 30), (1, 100), (70, 0), (97, 100), (0, 50))
DY, W, ONE = Input("m", 130, draw=padded), Input(130, 141), ("Product",)
PRODUCTS = {
    "zero rows": Case(
        lambda op, a, b, c, y: activations.tanh_grad(op, op.Gemm(a, b, c), y),
        [DY, W, Input(141), Input("m", 141)], SIZES[:-1], ONE,
    ),
    "deep zero rows": Case(
        lambda op, a, b: op.Gemm(a, b, transB=1),
        [Input("m", 4200, draw=padded), Input(67, 4200)], SIZES, ONE, eager=lambda a, b: a @ b.T,
    ),
    "zero rows times infinity": Case(
        lambda op, a, b: op.MatMul(a, b), [DY, Input(130, 141, draw=overflowed)], SIZES[:-1], ONE
    ),
    "zero steps": Case(
        gradients, [DY, Input("m", 141, draw=padded)], SIZES, ONE,
        eager=lambda dy, x: [dy.T @ x, dy.sum(0)],
    ),
    "zero steps on the right": Case(
        lambda op, a, b: op.Gemm(a, b, transA=1), [Input("m", 141), DY], SIZES[:-1], ONE
    ),
    "zero steps times infinity": Case(
        gradients, [DY, Input("m", 141, draw=overflowed)], SIZES[:-1], ONE
    ),
    "unwanted rows": Case(
        lambda op, *given: activations.silu(op, gemm_on_rows(op, *given, flipped=0)),
        [Input("m", 130), W, flags("m", 1, share=0.4), Input(141)], SIZES[:-1], ONE,
    ),
    "no wanted rows": Case(
        lambda op, *given: gemm_on_rows(op, *given, flipped=1),
        [Input("m", 141), W, flags("m", 1, share=0)], SIZES[:-1], ONE,
    ),
}  # fmt: skip


@crossed(PRODUCTS, (F32, F64), count=1)
def test_product(name, setting):
    case = PRODUCTS[name]
    session = compare(case, setting).open()
    sizes = case.sizes[0 if setting.symbolic else 1]
    session.run(case.samples(setting.dtype, sizes))
    due, skipped = session.tally
    assert 0.3 * due < skipped <= due


def head(classes, width, wanted, bias=True, logits=False):
    def build(op, x, w, labels, weights, b):
        given = op.Gemm(x, w, b, transB=1) if logits else None
        operands = x, w, labels, weights, b if bias else None, given
        return linear_cross_entropy(op, *operands, gradients=wanted)

    small = lambda shape, sizes: normal(shape, sizes) / width**0.5  # noqa: E731
    inputs = [Input("m", width), Input(classes, width, draw=small), indices("m", 1, below=classes)]
    inputs += [Input("m", 1, draw=padded), Input(classes)]
    kinds = ("LinearCrossEntropy", *ONE * logits)
    return Case(build, inputs, (SIZES[0], {"m": 701, "percent": 80}, *SIZES[2:-1]), kinds)


HEADS = {
    "all gradients": head(1733, 37, [0, 1, 2]),
    "losses alone": head(203, 64, [], bias=False),
    "frozen and wide": head(97, 600, [0], bias=False),
    "given logits": head(500, 19, [1, 2], logits=True),
}


@crossed(HEADS, (F32, F64), count=1)
def test_head(name, setting):
    compare(HEADS[name], setting)


@crossed(["losses alone"], [F32], [False], count=1)
def test_a_class_out_of_range_fails_the_run(name, setting):
    case = HEADS[name]
    given = case.samples(F32, SIZES[0])
    given[2][5] = 203
    with pytest.raises(RunError, match="index"):
        generated(case, setting, SIZES[0]).open().run(given)
