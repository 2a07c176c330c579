"""Views, broadcasts and gathers, which only change the index that a formula reads."""

import itertools

import pytest
import torch
from onnx_ir import DataType

from ortgrad.graph.values import INT64_MAX
from ortgrad.kernels.codegen import pointwise
from ortgrad.kernels.codegen.processor import host_variants
from ortgrad.kernels.fuser import element_rules
from ortgrad.ops.indexing import expand_along, index_add, spread
from ortgrad.runtime.session import RunError
from tests.kernels.graphs import (
    F32,
    Case,
    Compiled,
    Input,
    Setting,
    compare,
    crossed,
    generated,
    indices,
    sized,
    special,
    whole,
)  # fmt: skip
from tests.kernels.guarded import guarded

SIZES = sized("mn", (5, 37), (2, 3), (1, 1), (1, 16), (33, 1), (0, 4), (4, 0))
FILLED = SIZES[:-1]
X, CUBE = Input("m", "n", draw=special), Input("m", 6, "n")


def negated(build):
    """Put a formula after each view, so that the view has to be fused with it."""
    return lambda op, *given: [op.Neg(y) for y in build(op, *given)]


def reshapes(op, x):
    m, _, n = op.sizes(x)
    turned = op.Transpose(x, perm=[2, 1, 0])
    return [
        op.Transpose(op.reshape(x, [m, 2, 3, n]), perm=[2, 0, 3, 1]),
        op.Transpose(op.reshape(turned, [m, 6, n]), perm=[1, 0, 2]),
        op.Flatten(turned, axis=2),
        op.Squeeze(op.Transpose(op.Unsqueeze(op.Identity(x), [1]), perm=[1, 0, 3, 2]), [0]),
    ]


def slices(op, x):
    ranges = [(1, 4, 1), (0, 6, 2), (-1, -7, -1), (4, 0, -3), (-100, 100, 5), (100, 2, -1)]
    found = [op.Slice(x, [start], [stop], [1], [step]) for start, stop, step in ranges]
    return [*found, op.Transpose(op.Slice(found[0], [1], [3], [-2]), perm=[1, 2, 0])]


def concats(op, x, y):
    joined = op.Concat(x, op.Abs(y), x, axis=1)
    return [
        joined, op.Concat(x, y, axis=0), op.Concat(x, y, axis=-1), op.Concat(joined, y, axis=1),
        op.Slice(op.Concat(y, x, axis=1), [3], [9], [1]),
        op.Concat(op.Transpose(x, perm=[0, 2, 1]), op.Transpose(y, perm=[0, 2, 1]), axis=2),
    ]  # fmt: skip


def pads(op, x):
    return [
        op.Pad(x, [0, 1, 2, 0, 2, 3]), op.Pad(op.Exp(x), [1, 0, 0, 2, 0, 0], 1.5),
        op.Pad(x, [0, -1, 0, 0, 2, 1]),
        op.Pad(op.Transpose(x, perm=[2, 1, 0]), [0, 2, 1, 0, -3, 0]),
    ]  # fmt: skip


def fills(op, x):
    m, n = op.sizes(x)
    ramp = op.cast_like(op.arange(n), x)
    return [op.Add(op.full([m, n], 2, x.dtype), ramp), op.Mul(x, op.cast_like(op.value(m), x))]


def scatters(op, x, i, u):
    return [
        spread(op, u, i, op.shape(x), axis=1),
        op.ScatterElements(x, i, u, axis=1),
        op.ScatterElements(x, i, u, axis=-1, reduction="add"),
    ]


def add_rows(op, table, rows, i):
    places = expand_along(op, i, rows, 0)
    scatters = (op.ScatterElements(table, places, rows, reduction=how) for how in ("none", "add"))
    return index_add(op, rows, i, op.sizes(table), 0), *scatters


CASES = {
    "broadcasts": Case(
        lambda op, x, a, b, c: [op.Add(op.Mul(x, a), b), op.Sub(a, b), op.Mul(op.Exp(c), x)],
        [CUBE, Input("m", 1, "n"), Input(6, 1), Input()], SIZES,
    ),
    "Expand": Case(
        negated(lambda op, x, a: [op.Expand(a, op.shape(x)), op.Expand(x, [2, 1, 1, 1])]),
        [CUBE, Input("m", 1, 1)], SIZES,
    ),
    "Transpose": Case(
        lambda op, x: [op.Transpose(x, perm=p) for p in list(itertools.permutations(range(3)))[1:]],
        [CUBE], SIZES,
    ),
    "Reshape": Case(negated(reshapes), [CUBE], SIZES),
    "Slice": Case(negated(slices), [CUBE], SIZES),
    "Split": Case(
        negated(lambda op, x: op.Split(x, [1, 3, 2], axis=1, _outputs=3)), [CUBE], SIZES
    ),
    "Concat": Case(negated(concats), [CUBE, CUBE], SIZES),
    "Pad": Case(negated(pads), [CUBE], SIZES[:-2]),
    "Trilu": Case(
        lambda op, x: [op.Trilu(x), op.Trilu(x, 2), op.Trilu(x, -1, upper=0)], [CUBE], SIZES
    ),
    "Pow": Case(lambda op, x: [op.Pow(x, n) for n in (2, 3, -1, -2, -3)], [X], SIZES, scale=0),
    "Clip": Case(
        lambda op, x: [op.Clip(x, -1, 2), op.Clip(x, 0.5), op.Clip(x, None, 1), op.Clip(x, 2, 1)],
        [X], SIZES,  # With a bound left out, the stock kernel makes an infinity finite.
        exact=lambda x: [x.clamp(-1, 2), x.clamp(0.5), x.clamp(None, 1), x.clamp(2, 1)],
    ),
    "Mod": Case(
        lambda op, i: [op.Mod(i, 4), op.Mod(op.Cast(i, to=DataType.INT32), 2)],
        [Input("m", "n", dtype=torch.int64, draw=whole)], SIZES,
    ),
    "ConstantOfShape": Case(fills, [X], SIZES),
    "Gather": Case(
        negated(lambda op, x, i, j: [
            op.Gather(x, i, axis=2), op.Gather(x, j, axis=1), op.Gather(x, -2, axis=1),
            op.Gather(op.Transpose(x, perm=[2, 0, 1]), i),
        ]),
        [CUBE, indices(19, below="n"), indices(2, "m", below=6, dtype=torch.int32)], FILLED,
    ),
    "GatherElements": Case(
        negated(lambda op, x, i, j: [
            op.GatherElements(x, i, axis=2), op.GatherElements(x, j, axis=1)
        ]),
        [CUBE, indices("m", 6, 3, below="n"), indices("m", 7, "n", below=6)], FILLED,
    ),
    "ScatterElements": Case(
        scatters, [Input("m", "n"), indices("m", 1, below="n"), Input("m", 1)], FILLED[:-1]
    ),
    "AddRows": Case(
        add_rows, [Input("v", "n"), Input("m", "n", draw=whole), indices("m", below="v")],
        sized("vmn", (11, 40, 37), (700, 900, 67), (1, 3, 1), (5, 0, 4), (5, 3, 0), (0, 0, 3)),
    ),
}  # fmt: skip


@crossed((name for name in CASES if name != "AddRows"), triton=True)
def test_definition(name, setting):
    compiled = compare(CASES[name], setting)
    assert name not in element_rules.RULES or name in (*compiled.took, *element_rules.ALIASES)


@crossed(["AddRows"])
def test_scatters_of_rows(name, setting):
    assert name in compare(CASES[name], setting).kinds


def test_every_definition_has_a_case():
    graphs = (case.graph() for case in CASES.values())
    elsewhere = {*pointwise.FORMULAS, "RandomBits"}
    assert {node.op_type for g in graphs for node in g} | elsewhere >= element_rules.RULES.keys()


ROWS, PICKS = Input(5, 19), indices(21, below=5)
BAD = {
    "rows": Case(lambda op, x, i: op.Gather(x, i), [ROWS, PICKS]),
    "columns": Case(lambda op, x, i: op.Gather(x, i, axis=1), [Input(19, 5), PICKS]),
    "summed": Case(lambda op, x, i: op.ReduceSum(op.Gather(x, i), [0]), [ROWS, PICKS]),
    "repeated rows": Case(
        lambda op, x, i: op.Gather(op.Expand(x, [5, 19]), i), [Input(1, 19), PICKS]
    ),
    "a constant": Case(
        lambda op, x, i: op.Add(op.Gather(op.Expand(op.const(2.0), [5, 19]), i), x),
        [Input(19), PICKS],
    ),
    "one row": Case(
        lambda op, x, i: op.Gather(op.Transpose(x), i), [Input(19, 1), indices(21, below=1)]
    ),
    "elements": Case(
        lambda op, x, i: op.GatherElements(x, i, axis=0), [ROWS, indices(3, 19, below=5)]
    ),
    "repeated elements": Case(
        lambda op, x, i: op.GatherElements(op.Expand(x, [5, 19]), i, axis=0),
        [Input(19), indices(3, 19, below=5)],
    ),
    "scatter": Case(
        lambda op, u, i: spread(op, u, i, op.const([21, 5]), axis=1),
        [Input(21, 1), indices(21, 1, below=5)],
    ),
    "added rows": Case(lambda op, u, i: index_add(op, u, i, [5, 19], 0), [Input(21, 19), PICKS]),
    "product": Case(
        lambda op, x, i: op.Add(op.MatMul(op.full([21, 5], 1, x.dtype), x), op.Gather(x, i)),
        [ROWS, PICKS],
    ),
}


@pytest.mark.parametrize("name", BAD)
@pytest.mark.parametrize("processor", host_variants(), ids=lambda p: str(p.vector_bits))
def test_a_bad_index_is_an_error(name, processor):
    session = generated(BAD[name], Setting(processor)).open()
    x, good = BAD[name].samples(F32, {})
    wrong = 5, -6, 2**31, 2**32, 2**62, INT64_MAX, -INT64_MAX - 1
    for number, place, side in itertools.product(wrong, (0, -1), ("start", "end")):
        bad = good.clone()
        bad.view(-1)[place] = number
        with pytest.raises(RunError, match="an index is out of range"):
            session.run([guarded(x, side), guarded(bad, side)])
    expected = Compiled(BAD[name].graph()).open().run([x, good])
    torch.testing.assert_close(session.run([x, good]), expected)


def test_an_index_into_nothing_is_an_error():
    case = Case(lambda op, x, i: op.Gather(x, i), [Input("n", 19), PICKS])
    session = generated(case, Setting(host_variants()[0])).open()
    with pytest.raises(RunError, match="an index is out of range"):
        session.run([torch.empty(0, 19), torch.zeros(21, dtype=torch.int64)])


def test_inputs_that_disagree_on_a_size_are_an_error():
    case = Case(lambda op, x, y: op.Add(x, y), [Input("n"), Input("n")])
    session = generated(case, Setting(host_variants()[0])).open()
    with pytest.raises(RunError, match="an input has the wrong size"):
        session.run([torch.ones(100), guarded(torch.ones(99), "end")])
