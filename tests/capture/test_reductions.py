"""Reductions, scans and sorting at ties, zeros, infinities and NaN, and with symbolic sizes."""

import pytest
import torch

import ortgrad
from tests.capture.cases import INF, NAN, assert_each_close, check_cases
from tests.eager_check import check, pair, rand


def _for_aminmax(x):
    """`aminmax` has no derivative before PyTorch 2.13."""
    return x if torch.__version__ >= "2.13" else x.detach()


norm = torch.linalg.vector_norm
SELECTIONS = {
    "sort": lambda x: x.sort(stable=True),
    "descending": lambda x: x.sort(dim=0, descending=True, stable=True),
    "median": lambda x: x.median(1),
    "nanmedian": lambda x: x.nanmedian(1),
    "median of all": torch.median,
    "nanmedian of all": torch.nanmedian,
    "cummax": lambda x: x.cummax(1),
    "cummin": lambda x: x.cummin(0),
    "max": lambda x: x.max(1),
    "amin": lambda x: x.amin(1),
    "aminmax": lambda x: _for_aminmax(x).aminmax(dim=1),
    "aminmax of all": lambda x: _for_aminmax(x).aminmax(),
}
SUMS = {
    "nansum": lambda x: x.nansum(1),
    "nanmean": lambda x: x.nanmean(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "var_mean": lambda x: torch.var_mean(x, 1),
    "std": lambda x: x.std(1, correction=0),
    "norm 0": lambda x: norm(x.detach(), 0, 1),
    "count": lambda x: x.count_nonzero(1),
}
PRODUCTS = {
    "cumprod": lambda x: x.cumprod(1),
    "prod": lambda x: x.prod(1),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "renorm": lambda x: x.renorm(2, 0, 1.5),
    **{f"norm {p}": lambda x, p=p: norm(x, p, 1) for p in (0.5, 1, 2, 3, -1, INF, -INF)},
    **{f"cdist {p}": lambda x, p=p: torch.cdist(x, x.flip(0), p) for p in (0, 0.5, 1, 2, 3, INF)},
}
TIES = [[1, 3, 3, 1, -3], [0, 2, 0, 5, 2], [0.1] * 5, [0] * 5, [4, 1, 0, -2, 4]]
NOT_FINITE = [
    [NAN, INF, 1, NAN, INF],
    [NAN] * 5,
    [-INF, 2, -INF, 0, 1],
    [-INF] * 5,
    [1, INF] + [2] * 3,
]


def table(rows, dtype):
    return [torch.tensor(rows, dtype=dtype, requires_grad=dtype.is_floating_point)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ties_and_non_finite_values(dtype):
    check_cases(SELECTIONS | SUMS, table(TIES, dtype), table(NOT_FINITE, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_zeros(dtype):
    check_cases(PRODUCTS, table(TIES, dtype))


def test_integers():
    cases = SELECTIONS | {"cumprod": PRODUCTS["cumprod"], "mode": lambda x: x.mode(1).values}
    large = torch.tensor(TIES).long() * (2**55 + 1) + 2**31 * torch.arange(5)
    sums = {"sum": lambda x: x.sum(1), "cumsum": lambda x: x.cumsum(1), "prod": PRODUCTS["prod"]}
    check_cases(cases | sums, table(TIES, torch.int64), [large], same=assert_each_close)


def test_masked_log_sums():
    rows = [[-INF, -INF, 1, -INF, -INF, 2], [0, -INF, -INF, 300, -300, 300]]
    check_cases({"scan": PRODUCTS["logcumsumexp"]}, table(rows, torch.float64))


def test_symbolic_sizes():
    ranks = {"topk": lambda x: x.topk(2), "kth": lambda x: x.kthvalue(2), "mode": torch.mode}
    others = {name: case for name, case in PRODUCTS.items() if "cdist" not in name}
    calls = [rand(3, 5)], [rand(4, 17)], [rand(9, 2)]
    check_cases(SELECTIONS | SUMS | others | ranks, *calls, symbolic=True)


def test_second_derivatives():
    names = ["cumprod", "logcumsumexp", "norm 3", "renorm", "std", "var_mean", "median of all"]
    cases = {name: (PRODUCTS | SUMS | SELECTIONS)[name] for name in names}
    check_cases(cases, [rand(3, 6, dtype=torch.float64)], order=2)


@pytest.mark.parametrize(
    ("pick", "first_row"),
    [
        (lambda x: x.topk(3), 0),
        (lambda x: x.kthvalue(4, keepdim=True), 0),
        (lambda x: x.mode(1, keepdim=True), 2),
    ],
)
def test_a_tied_pick_is_consistent(pick, first_row):
    """PyTorch does not specify which of several equal elements these operators pick."""
    (x,) = table(TIES + NOT_FINITE[first_row:], torch.float32)
    values, index = pair(pick)[0](x)
    for expected in (pick(x).values, x.gather(1, index)):
        torch.testing.assert_close(values, expected, equal_nan=True)
    (gradient,) = torch.autograd.grad(values.sum(), x)
    assert torch.equal(gradient, torch.zeros_like(x).scatter(1, index, 1))


def test_what_cannot_be_matched_is_left_to_pytorch():
    with pytest.warns(ortgrad.FallbackWarning):
        check(lambda x: x.mode(1), *table(NOT_FINITE, torch.float32), fallback="warn")
