"""Reductions along each kind of axis, and the softmaxes, losses and norms that are made of them."""

import math

import pytest
import torch

from ortgrad.kernels.codegen.processor import host_variants
from ortgrad.ops import activations, norms
from ortgrad.ops.extrema import arg_extremum, extremum
from tests.kernels.graphs import (
    F32,
    F64,
    TRITON,
    Case,
    Input,
    Setting,
    compare,
    crossed,
    generated,
    indices,
    normal,
    sized,
    whole,
)  # fmt: skip

AXES = {"inner": [2], "outer": [0], "middle": [1], "ends": [0, 2], "all": [0, 1, 2]}
SIZES = sized("abc", (5, 7, 37), (3, 2, 300), (1, 1, 1), (2, 1, 16), (40, 33, 3))
EMPTY = sized("abc", (0, 3, 4), (3, 0, 4), (3, 4, 0))


def ties(shape, sizes):
    """Ties everywhere, and a few NaN and infinities."""
    x, chance = whole(shape, sizes).double(), torch.rand(shape) * max(*shape, 8)
    x[chance < 0.9], x[chance < 0.6], x[chance < 0.3] = -math.inf, math.inf, math.nan
    return x


def sums(axes):
    kinds = "ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1", "ReduceL2"

    def eager(x):
        found = [x.sum(axes, True), x.mean(axes, True), *[x.sum(axes, True)] * 3]
        return [*found, x.sum(axes)]

    def build(op, x):
        return [*(op.emit(k, x, axes) for k in kinds), op.ReduceSum(op.Neg(x), axes, keepdims=0)]

    return {"build": build, "eager": eager}


def extremes(axes):
    def build(op, x):
        found = [extremum(op, x, kind=kind, axes=axes) for kind in ("Max", "Min")]
        for kind in ("Max", "Min") if len(axes) == 1 else ():
            first = arg_extremum(op, x, kind=kind, axis=axes[0])
            found += [first, op.GatherElements(x, first, axis=axes[0])]
        return found

    return build


@crossed(AXES, triton=True)
def test_sums(name, setting):
    case = Case(inputs=[Input(*"abc", draw=whole)], sizes=SIZES + EMPTY, **sums(AXES[name]))
    assert "Reduction" in compare(case, setting).kinds


@crossed(AXES, triton=True)
def test_extremes_take_the_first_tie_and_any_nan(name, setting):
    case = Case(extremes(AXES[name]), [Input(*"abc", draw=ties)], SIZES)
    assert "Reduction" in compare(case, setting).kinds


@crossed(["inner", "outer"], triton=True)
def test_stock_extremes_and_sums_of_infinities(name, setting):
    def draw(shape, sizes):
        return ties(shape, sizes).nan_to_num(0, math.inf, -math.inf)

    def build(op, x):
        return [op.emit(f"Reduce{kind}", x, AXES[name]) for kind in ("Max", "Min", "Sum")]

    compare(Case(build, [Input(*"abc", draw=draw)], SIZES[:2] + SIZES[-1:]), setting)


LONG = {
    "all": (["n"], [0]), "inner": ([3, "n"], [1]), "outer": (["n", 5], [0]),
    "middle": ([2, "n", 19], [1]), "ends": ([3, 2, "n"], [0, 2]), "wide": (["n", 300], [0]),
}  # fmt: skip


@crossed(LONG, (F32, F64), triton=True)
@pytest.mark.sampled(6)
def test_long_reductions_go_in_chunks(name, setting):
    shape, axes = LONG[name]
    longest = 400_003 // math.prod(size for size in shape if size != "n")

    def build(op, x, y):
        mean = op.ReduceMean(x, axes)
        return [op.Neg(mean), op.Sub(x, mean), op.ReduceSum(x, axes), *extremes(axes)(op, y)]

    inputs = [Input(*shape, draw=whole), Input(*shape, draw=ties)]
    compiled = compare(Case(build, inputs, sized("n", [longest], [17], [1], [5000])), setting)
    assert not setting.symbolic or setting.processor is TRITON or not compiled.lowered.small


@pytest.mark.parametrize("shape", [[20_000_000], [2_500_000, 8], [10, 2_000_000]], ids=str)
def test_long_sums_are_as_accurate_as_eager(shape):
    axis = shape.index(max(shape))
    case = Case(lambda op, x: op.ReduceSum(x, [axis], keepdims=0), [Input(*shape)])
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0)).add_(1000)
    (ours,) = generated(case, Setting(host_variants()[0])).open(2).run([x])
    exact = x.sum(axis, dtype=F64)
    assert ((ours - exact).abs() <= (x.sum(axis) - exact).abs()).all()


def test_a_sum_in_float64_is_rounded_once():
    x = torch.rand(1_000_003, dtype=F64, generator=torch.Generator().manual_seed(0)) + 1000
    case = Case(lambda op, x: op.ReduceSum(x), [Input(len(x))])
    (ours,) = generated(case, Setting(host_variants()[0], F64)).open().run([x])
    assert ours.item() == math.fsum(x.tolist())


def masked(shape, sizes):
    return (5 * normal(shape, sizes)).masked_fill(torch.rand(shape) < 0.1, -math.inf)


def softmaxes(axis):
    def build(op, x, dy):
        y, log = op.Softmax(x, axis=axis), op.LogSoftmax(x, axis=axis)
        dx = activations.softmax_grad(op, dy, y, axis=axis)
        return y, log, dx, activations.log_softmax_grad(op, dy, log, axis=axis)

    return Case(build, [Input(*"abc"), Input(*"abc")], SIZES + EMPTY, scale=4)


def cross_entropy(op, x, target):
    picked = op.GatherElements(op.LogSoftmax(x, axis=1), target, axis=1)
    return op.Neg(picked), op.ReduceLogSumExp(x, [1])


def layer_norm(op, x, dy, scale, bias):
    y, mean, inverse = norms.layer_norm(op, x, scale, bias, axis=2, epsilon=1e-2)
    return y, *norms.layer_norm_grad(op, dy, x, scale, mean, inverse, axis=2)


def rms_norm(op, x, dy, scale):
    y, inverse = norms.rms_norm(op, x, scale, axis=2, epsilon=1e-2)
    return y, *norms.rms_norm_grad(op, dy, x, scale, inverse, axis=2)


def group_norm(op, x, dy, scale, bias):
    y, mean, inverse = norms.group_norm(op, x, scale, bias, groups=2, epsilon=1e-2)
    return y, *norms.group_norm_grad(op, dy, x, scale, mean, inverse, groups=2)


CUBE, IMAGES, ROWS = Input(*"abc"), Input("a", 6, "c"), SIZES[:2] + SIZES[3:]
LAYERS = {
    "softmax": softmaxes(2),
    "outer softmax": softmaxes(0),
    "middle softmax": softmaxes(1),
    "masked softmax": Case(
        lambda op, x: op.Softmax(x), [Input(*"abc", draw=masked)], SIZES, ("Reduction",)
    ),
    "cross-entropy": Case(cross_entropy, [Input("a", "c"), indices("a", 1, below="c")], ROWS),
    "layer norm": Case(layer_norm, [CUBE, CUBE, Input("c"), Input("c")], ROWS),
    "stock layer norm": Case(
        lambda op, *given: op.LayerNormalization(*given, epsilon=1e-2),
        [CUBE, Input("c"), Input("c")],
        ROWS,
    ),
    "rms norm": Case(rms_norm, [CUBE, CUBE, Input("c")], ROWS),
    "group norm": Case(group_norm, [IMAGES, IMAGES, Input(6), Input(6)], ROWS),
    "batch norm": Case(
        lambda op, *given: norms.batch_norm(op, *given, epsilon=1e-2),
        [IMAGES, Input(6), Input(6)],
        ROWS,
    ),
}


@crossed((name for name in LAYERS if name != "stock layer norm"), triton=True)
def test_layer(name, setting):
    assert "Reduction" in compare(LAYERS[name], setting).kinds


@crossed(["stock layer norm"], (F32,), triton=True)
def test_a_stock_layer_is_one_kernel(name, setting):
    assert compare(LAYERS[name], setting).kinds == ["Reduction"]
