"""One case for each way of dividing work among threads, large enough for sixteen threads."""

from tests.kernels import (
    test_attention,
    test_conv,
    test_element_rules,
    test_grid_sample,
    test_products,
    test_recurrent,
    test_reductions,
    test_skipping,
    test_updates,
)
from tests.kernels.graphs import Case, Input, indices


def _sum(shape, axes):
    return Case(lambda op, x: op.ReduceSum(x, axes), [Input(*shape)]), {"n": 300_007 // 67}


def _product(name, m, k, n):
    return test_products.CASES[name], {"m": m, "k": k, "n": n, "b": 3}


_ROWS = [Input("v", "n"), Input("m", "n"), indices("m", below="v")]
LARGE = {
    "pointwise": (Case(lambda op, x: op.Tanh(x), [Input("n")]), {"n": 300_007}),
    "gather": (test_element_rules.CASES["Gather"], {"m": 301, "n": 131}),
    "sum of all": _sum(["n", 67], [0, 1]),
    "sum of rows": _sum(["n", 67], [1]),
    "sum of columns": _sum(["n", 67], [0]),
    "first extremes": (
        Case(test_reductions.extremes([0]), [Input("n", draw=test_reductions.ties)]),
        {"n": 300_007},
    ),
    "layer norm": (test_reductions.LAYERS["layer norm"], {"a": 5, "b": 211, "c": 301}),
    "product": _product("dropout and residual", 211, 150, 301),
    "deep product": _product("bias's gradient", 101, 1300, 131),
    "batched product": _product("batch", 101, 130, 171),
    "max over rows": (test_products.CASES["first max over rows"], {"b": 9, "m": 701}),
    "attention": (test_attention.CASES["causal and additive"], {"b": 9, "q": 101, "k": 77}),
    "grouped attention": (test_attention.CASES["grouped"], {"b": 3, "q": 101, "k": 101}),
    **{name: (test_conv.CASES[name], test_conv.LARGE[name]) for name in test_conv.LARGE},
    "recurrence in rows": (test_recurrent.gru(40, reverse=1), {"t": 3, "b": 211}),
    "recurrence in columns": (test_recurrent.lstm(260, projected=257), {"t": 3, "b": 19}),
    "samples": (test_grid_sample.CASES["bilinear"], {"n": 5, "c": 50, "h": 20, "w": 31, "p": 701}),
    "zero rows": (test_skipping.PRODUCTS["zero rows"], {"m": 1301, "percent": 40}),
    "zero steps": (test_skipping.PRODUCTS["zero steps"], {"m": 1301, "percent": 40}),
    "head": (test_skipping.HEADS["all gradients"], {"m": 401, "percent": 80}),
    "added rows": (Case(test_element_rules.add_rows, _ROWS), {"v": 101, "m": 3001, "n": 99}),
    "update": (test_updates.case_for(test_updates.RULES["adam"][3], True, [(3,), (600_011,)]), {}),
}
