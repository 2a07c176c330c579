"""Random graphs of views, formulas, reductions and products, which fuse in unforeseen ways."""

import math
import random

import pytest

from ortgrad.graph.sizes import product
from ortgrad.graph.values import dims, rank
from ortgrad.kernels.codegen.processor import host_variants
from ortgrad.ops.extrema import arg_extremum, extremum
from tests.kernels.graphs import (
    F64,
    TRITON,
    Case,
    Compiled,
    Input,
    assert_close,
    indices,
    run_guarded,
    sized,
    whole,
)  # fmt: skip

SIZES = sized("mn", (5, 19), (1, 1), (8, 2), (1, 35))
INPUTS = [Input(*shape, draw=whole) for shape in (("m", 6, "n"), ("m", 6, "n"), ("n", 4), (6, 1))]


def step(op, draw, x, values, picks):
    """One more value. Whole numbers stay whole, so rounding decides no tie."""
    axis, sizes = draw.randrange(rank(x)), op.sizes(x)
    axes = sorted(draw.sample(range(rank(x)), draw.randint(1, rank(x))))
    pairs = ((y, zip(dims(x)[::-1], dims(y)[::-1], strict=False)) for y in values)
    fitting = [y for y, pair in pairs if all(a == b or 1 in (a, b) for a, b in pair)]
    factors = [y for y in values if rank(y) == 2 and dims(y)[0] == dims(x)[-1]]
    length = sizes[axis] if isinstance(sizes[axis], int) else 0
    parts = [n for n in range(2, length) if length % n == 0]
    padding = [draw.randint(0, 2) * (i % rank(x) == axis) for i in range(2 * rank(x))]
    moves = [
        *[lambda: op.emit(draw.choice(["Add", "Sub", "Max"]), x, draw.choice(fitting))] * 4,
        lambda: op.emit(draw.choice(["Abs", "Neg", "Relu"]), x),
        lambda: op.Floor(op.Mul(op.Tanh(op.Clip(x, -3, 3)), 5.1)),
        *[lambda: op.Transpose(x, perm=draw.sample(range(rank(x)), rank(x)))] * 2,
        lambda: op.reshape(x, [product(sizes[:axis]), product(sizes[axis:])]),
        lambda: op.reshape(x, draw.sample(sizes, len(sizes))),
        lambda: op.ReduceSum(x, axes),
        lambda: op.Sub(x, extremum(op, x, kind="Max", axes=axes)),
        lambda: op.GatherElements(x, arg_extremum(op, x, kind="Min", axis=axis), axis=axis),
        lambda: op.Concat(x, draw.choice([y for y in values if dims(y) == dims(x)]), axis=axis),
        lambda: op.Pad(x, padding, 1),
        lambda: op.Slice(x, [-1], [-(2**40)], [axis], [-1]),
        lambda: (
            op.Slice(x, [draw.randint(0, 1)], [2**40], [axis], [draw.randint(1, 2)])
            if length > 1
            else None
        ),
        lambda: op.Gather(x, picks, axis=axis) if length > 1 else None,
        lambda: (
            op.reshape(x, [*sizes[:axis], parts[0], length // parts[0], *sizes[axis + 1 :]])
            if parts
            else None
        ),
        *[lambda: op.MatMul(x, draw.choice(factors)) if factors and rank(x) > 1 else None] * 3,
        lambda: op.MatMul(op.Transpose(x), x) if rank(x) == 2 else None,
    ]
    return draw.choice(moves)()


def random_case(seed):
    def build(op, picks, *given):
        draw, values = random.Random(seed), list(given)
        while len(values) < len(given) + 14:
            x = values[-1] if draw.random() < 0.5 else draw.choice(values)
            y = step(op, draw, x, values, picks)
            if y is not None and y not in values and largest(y) < 10**5:
                values.append(y)
        made = values[len(given) :]
        return [y for y in made if not y.uses() or draw.random() < 0.15]

    return Case(build, [indices(3, below=2), *INPUTS])


def largest(y):
    return math.prod(n if isinstance(n, int) else 19 ** (1 + str(n).count("*")) for n in dims(y))


@pytest.mark.parametrize(
    ("seed", "where"),
    [pytest.param(n, "cpu", marks=[pytest.mark.slow] * (n >= 12)) for n in range(400)]
    + [pytest.param(n, TRITON, marks=[pytest.mark.triton, pytest.mark.slow]) for n in range(60)],
)
def test_random_graph(seed, where):
    case, processor = random_case(seed), random.Random(seed).choice(host_variants())
    processor = TRITON if where is TRITON else processor
    fixed = SIZES[seed % 3 * 2 % 4] if seed % 2 else None
    compiled, standard = (
        Compiled(case.graph(F64, fixed), processor),
        Compiled(case.graph(F64, fixed)),
    )
    assert compiled.kinds
    sessions = compiled.open(), standard.open()
    for sizes in [fixed] if fixed else SIZES:
        given = case.samples(F64, sizes)
        expected = sessions[1].run(given)
        for side in ("start", "end"):
            found = run_guarded(sessions[0], given, expected, side)
            for actual, wanted in zip(found, expected, strict=True):
                assert_close(actual, wanted)
