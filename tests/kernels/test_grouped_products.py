"""Products on groups of rows, whose sizes are data."""

import torch

from ortgrad.ops.grouped_products import grouped_outer, grouped_product
from tests.kernels.graphs import Case, Input, compare, crossed, sized

SIZES = sized(
    "gmkn", (4, 153, 37, 71), (9, 12, 16, 64), (1, 1, 1, 1), (3, 5, 3, 1), (2, 1, 9, 130),
    (3, 1300, 70, 35), (5, 40, 4500, 19), (3, 40, 13, 1100), (2, 50_000, 3, 7),
)  # fmt: skip


def rising(shape, sizes):
    """Some groups are empty, and the last rows often belong to none."""
    ends = torch.randint(sizes["m"] + 1, shape).sort().values
    ends[1::3] = ends[::3][: len(ends[1::3])]
    return ends


ENDS = Input("g", dtype=torch.int64, draw=rising)
X, Y, W, FLIPPED = Input("m", "k"), Input("m", "n"), Input("g", "k", "n"), Input("g", "n", "k")


def product(op, x, w, ends, flipped=False):
    return grouped_product(op, x, w, ends, flipped=flipped)


def outer(op, a, b, ends):
    return grouped_outer(op, a, b, ends)


def case(build, *inputs):
    return Case(build, [*inputs, ENDS], SIZES, ("GroupedProduct",))


CASES = {
    "rows": case(product, X, W),
    "flipped": case(lambda *given: product(*given, flipped=True), X, FLIPPED),
    "columns": case(lambda op, x, *rest: product(op, op.Transpose(x), *rest), Input("k", "m"), W),
    "ending": case(lambda op, y, *rest: op.Add(product(op, *rest), y), Y, X, W),
    "outer": case(outer, X, Y),
    "outer of transposes": case(
        lambda op, a, b, ends: outer(op, op.Transpose(a), op.Transpose(b), ends),
        Input("k", "m"), Input("n", "m"),
    ),
    "outer with an ending": case(lambda op, w, *rest: op.Add(outer(op, *rest), w), W, X, Y),
}  # fmt: skip


@crossed(CASES, count=1)
def test_against_the_body(name, setting):
    compare(CASES[name], setting)
