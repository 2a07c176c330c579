"""Matrix products, with each kind of epilogue."""

import pytest
import torch

from ortgrad.ops import activations, routing
from ortgrad.ops.dropout import random_bits
from ortgrad.ops.extrema import arg_extremum, extremum
from tests.kernels.graphs import F32, F64, Case, Input, compare, crossed, sized, special, whole

SIZES = sized(
    "mkn", (53, 37, 71), (7, 1100, 19), (1, 1, 1), (5, 3, 1), (1, 9, 130), (48, 16, 64),
    (0, 3, 4), (3, 0, 4), (3, 4, 0), (601, 270, 35), (13, 40, 1100), (9, 33_000, 7),
)  # fmt: skip
FILLED = tuple(sizes for sizes in SIZES if 0 not in sizes.values())
ONE = ("Product",)
A, B, Y = Input("m", "k"), Input("k", "n"), Input("m", "n")
KEY = Input(2, dtype=torch.int32, draw=lambda shape, _: torch.randint(-(2**31), 2**31, shape))


def gemm(left, right):
    inputs = [Input(*"mk"[:: 1 - 2 * left]), Input(*"kn"[:: 1 - 2 * right])]
    return Case(
        lambda op, a, b: op.Gemm(a, b, transA=left, transB=right), inputs, SIZES, ONE,
        eager=lambda a, b: (a.T if left else a) @ (b.T if right else b),
    )  # fmt: skip


def matmul(left, right):
    inputs = [Input(*left, "m", "k"), Input(*right, "k", "n")]
    sizes = [own | {"b": b} for own, b in zip(SIZES, (3, 2, 1, 0, 5, 2, 2, 2, 2), strict=False)]
    return Case(lambda op, a, b: op.MatMul(a, b), inputs, sizes, ONE, eager=torch.matmul)


def dropped(op, a, b, bias, residual, key):
    y = op.Gemm(a, b, bias)
    bits = op.like(random_bits(op, key, op.shape(residual), to=5), residual)
    return op.Add(routing.scale_where(op, y, op.Greater(bits, -9000), scale=1.5), residual)


def largest(op, a, b, bias):
    y = op.Relu(op.Add(op.MatMul(a, b), bias))
    first = arg_extremum(op, y, kind="Max", axis=1)
    return first, op.GatherElements(y, first, axis=1)


def heads(op, a, b):
    turned = op.Transpose(a, perm=[0, 2, 1, 3]), op.Transpose(b, perm=[0, 2, 3, 1])
    return op.MatMul(*turned)


POINTS = [Input("b", "m", 5, draw=whole), Input(5, 70, draw=whole), Input(70, draw=whole)]
CLOUDS = sized("bm", (5, 61), (4, 600), (1, 1), (0, 7), (9, 2))
CASES = {
    **{f"gemm {left}{right}": gemm(left, right) for left in (0, 1) for right in (0, 1)},
    "batch": matmul(["b"], ["b"]),
    "shared right": matmul(["b"], []),
    "shared left": matmul([], ["b"]),
    "crossed batches": matmul(["b", 1], [3]),
    "heads": Case(heads, [Input(2, "m", 3, "k"), Input(2, "n", 3, "k")], FILLED, ONE),
    "views": Case(
        lambda op, a, b: op.MatMul(
            op.Slice(a, [1], [40], [1], [2]), op.Slice(b, [-1], [-99], [0], [-1])
        ),
        [Input("m", 41), Input(20, "n")], FILLED, ONE,
    ),
    "infinities": Case(
        lambda op, a, b: op.MatMul(a, b),
        [Input("m", 2, draw=special), Input(2, "n", draw=special)], FILLED, ONE,
    ),
    "bias": Case(
        lambda op, *given: op.Gemm(*given), [A, B, Input("n")], SIZES, ONE,
        eager=lambda a, b, bias: a @ b + bias,
    ),
    "scaled column": Case(
        lambda op, *given: op.Gemm(*given, alpha=0.5, beta=-2.0), [A, B, Input("m", 1)], FILLED, ONE
    ),
    "activation": Case(
        lambda op, *given: [y := op.Gemm(*given), activations.silu(op, y)],
        [A, B, Input("n")], FILLED, ONE,
    ),
    "activation's gradient": Case(
        lambda op, a, b, y: activations.tanh_grad(op, op.MatMul(a, b), y), [A, B, Y], FILLED, ONE
    ),
    "dropout and residual": Case(dropped, [A, B, Input("n"), Y, KEY], FILLED, ONE),
    "bias's gradient": Case(
        lambda op, dy, x: [op.Gemm(dy, x, transA=1), op.ReduceSum(dy, [0], keepdims=0)],
        [Input("k", "m"), B], SIZES, ONE, eager=lambda dy, x: [dy.T @ x, dy.sum(0)],
    ),
    "first max over rows": Case(largest, POINTS, CLOUDS[:3] + CLOUDS[4:], ONE),
    "min over rows": Case(
        lambda op, a, b, c: extremum(op, op.Add(op.MatMul(a, b), c), kind="Min", axes=[1]),
        POINTS, CLOUDS, ONE, eager=lambda a, b, c: (a @ b + c).amin(1, True),
    ),
}  # fmt: skip


@crossed(CASES, (F32, F64))
@pytest.mark.sampled(16)
def test_product(name, setting):
    compare(CASES[name], setting)


@crossed(["gemm 01", "gemm 10", "activation"], (torch.float16, torch.bfloat16))
def test_product_in_half_precision(name, setting):
    assert "Product" in compare(CASES[name]._replace(kinds=()), setting).kinds


@crossed(["gemm 00", "gemm 11", "bias's gradient"], (F32, F64), [False])
def test_static_sizes_of_several_blocks(name, setting):
    compare(CASES[name]._replace(sizes=sized("mkn", (601, 1030, 530), (96, 2048, 64))), setting)


@crossed(["gemm 00", "gemm 10", "bias's gradient"], (F32, F64), [False])
def test_static_sizes_of_one(name, setting):
    compare(CASES[name]._replace(sizes=sized("mkn", (1, 9, 1), (5, 2, 1))), setting)
    if name != "bias's gradient":  # A sum of one term is not fused.
        compare(CASES[name]._replace(sizes=sized("mkn", (5, 1, 7), (1, 1, 1))), setting)
