"""Views, edits through them, and scatters with repeated indices, ties and symbolic sizes."""

import pytest
import torch

import ortgrad
from tests.capture.cases import INF, NAN, check_cases
from tests.eager_check import Lambda, check, rand


def edited(view):
    def edit(x):
        y = x.sin()
        before = y.t()
        view(y).mul_(view(x))
        return y, before + 1

    return edit


VIEWS = {
    "diagonal": lambda x: x.diagonal(1),
    "lower diagonal": lambda x: x.diagonal(-2, 1, 0),
    "missing diagonal": lambda x: x.diagonal(40),
    "windows": lambda x: x.unfold(1, 2, 1),
    "strided": lambda x: x.as_strided((2, 2), (1, 1)),
    "strided rows": lambda x: x[1:].t().as_strided((2, 2), (2, 1)),
    "strided from an offset": lambda x: x.cos()[1].as_strided((2,), (1,), x.shape[1] + 1),
    "roll": lambda x: x.roll((1, -7), (0, 1)),
    "flat roll": lambda x: x.roll(x.shape[0]),
    "rot90": torch.rot90,
    "diag_embed": lambda x: torch.diag_embed(x, -1, 0, 2),
    "block_diag": lambda x: torch.block_diag(x, x[0], x[0, 0]),
    "trace": torch.trace,
    "slice_scatter": lambda x: x.slice_scatter(x[:, 1::2] ** 2, 1, 1, None, 2),
    "edit a diagonal": edited(lambda x: x.diagonal()),
    "edit windows": edited(lambda x: x.unfold(0, 2, 2)),
    "edit strided": edited(lambda x: x.as_strided((2,), (3,))),
    "edit a copy": lambda x: (x.rot90(0).mul_(3), torch.alias_copy(x).add_(1), x + 0),
    "view a copy": lambda x: torch.t_copy(x).view(-1),
}
SCATTERS = {
    f"{how} {own}": lambda x, i, s, how=how, own=own: x.scatter_reduce(
        1, i, s, how, include_self=own
    )
    for how in ("sum", "mean", "prod", "amax", "amin")
    for own in (True, False)
} | {
    "index_reduce": lambda x, i, s: x.index_reduce(1, i[0], s, "amax", include_self=False),
    "index_add": lambda x, i, s: x.index_add(1, i[0], s, alpha=0.3),
    "index_fill": lambda x, i, s: x.index_fill(1, i[0], s[0, 0]),
    "fill from the end": lambda x, i, s: x.index_fill(1, i[0] - 2, 7),
    "index_copy": lambda x, i, s: x.index_copy(1, i[0, :1], s[:, :1]),
    "put": lambda x, i, s: x.put(i - 2, s, accumulate=True),
    "take": lambda x, i, s: x.take(i - 2),
    "masked_scatter": lambda x, i, s: x.masked_scatter(x > 0, s),
    "nothing masked": lambda x, i, s: x.masked_scatter(x != x, s[:0]),
    "repeat": lambda x, i, s: x[:2].repeat_interleave(torch.tensor([0, 3]), 0, output_size=3),
}


def test_views():
    check_cases(VIEWS, [rand(4, 5)], [rand(4, 5, dtype=torch.float64)])


def test_views_with_symbolic_sizes():
    check_cases(VIEWS, [rand(4, 5)], [rand(7, 6)], symbolic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_scatters_with_ties_and_zeros(dtype):
    settings = {"dtype": dtype, "requires_grad": dtype.is_floating_point}
    x = torch.tensor([[2, 0, -1, 5], [0, 3, 0, 1]], **settings)
    index = torch.tensor([[0, 0, 1, 2, 2], [1, 1, 1, 0, 2]])
    source = torch.tensor([[2, 2, 0, 0, -3], [0, 0, 3, -1, 0]], **settings)
    cases = {name: case for name, case in SCATTERS.items() if name != "index_add"}
    check_cases(SCATTERS if dtype.is_floating_point else cases, [x, index, source])


def test_scattered_extremes_keep_nan():
    x = torch.tensor([[NAN, 0, -INF, 5, NAN]], requires_grad=True)
    source = torch.tensor([[1, NAN, 2, -INF, 7, NAN]], requires_grad=True)
    cases = {name: case for name, case in SCATTERS.items() if name.startswith("am")}
    check_cases(cases, [x, torch.tensor([[0, 1, 1, 2, 3, 3]]), source])


def test_scatters_with_symbolic_sizes():
    calls = (
        [rand(a, b), torch.randint(b, (a, c)), rand(a, c)] for a, b, c in ((3, 4, 6), (5, 7, 9))
    )
    check_cases(SCATTERS, *calls, symbolic=True)


@pytest.mark.parametrize(
    "case",
    [
        lambda x, i: x.take(i),
        lambda x, i: x.index_fill(0, i, 1),
        lambda x, i: x.scatter_reduce(0, -i // 3, x, "amax"),
        lambda x, i: x.masked_scatter(x == x, x[1:]),
    ],
)
def test_an_index_out_of_range_raises(case):
    with pytest.raises((IndexError, RuntimeError), match=r"out of|elements of source"):
        ortgrad.ORTModule(Lambda(case))(rand(3), torch.tensor([3]))


def test_an_offset_into_an_input_is_left_to_pytorch():
    with pytest.warns(ortgrad.FallbackWarning, match="starts in its storage"):
        check(lambda x: x.as_strided((2,), (1,), 1) * 2, rand(4), fallback="warn")
