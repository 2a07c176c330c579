"""`torch.cond` and `associative_scan`."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import associative_scan

import ortgrad
from tests.eager_check import assert_same, check, compare, pair, rand


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        def large(x):
            return torch.cond(x.sum() > 30, lambda: self.large(x).sin(), lambda: self.large(-x))

        hidden = x.exp()
        return torch.cond(x.mean() > 0, large, lambda x: self.small(x) / len(x), [hidden]) * 2


def test_nested_branches_with_weights():
    wrapped, eager = pair(Branches())
    for rows, shift in [(3, -2), (3, 0.6), (5, 2), (6, -2)]:
        compare(wrapped, eager, (torch.rand(rows, 4) / 9 + shift).requires_grad_())


def test_a_branch_on_a_size_with_several_results():
    def function(x):
        return torch.cond(len(x) > 4, lambda: (x.sin(), x.argmax()), lambda: (x * x, x.argmin()))

    wrapped, eager = pair(function)
    for length in (3, 4, 6):
        compare(wrapped, eager, rand(length))


def test_a_draw_in_a_branch_stays_in_pytorch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda: torch.rand(3), lambda: x.sin()) + torch.rand(3)

    with pytest.warns(ortgrad.FallbackWarning, match="draws"):
        check(function, -torch.ones(3), fallback="warn")


def recurrence(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


def swapped(left, right):
    return torch.addcmul(right[0], left[0], right[1]), right[1] * left[1]


def maximum_and_sum(left, right):
    return torch.maximum(left[0], right[0]), left[1] + right[1]


def in_turn(combine, xs, dim, reverse):
    steps = list(zip(*(x.unbind(dim) for x in xs), strict=True))[:: -1 if reverse else 1]
    states = steps[:1]
    for step in steps[1:]:
        states.append(combine(states[-1], step))
    return [
        torch.stack(series[:: -1 if reverse else 1], dim) for series in zip(*states, strict=True)
    ]


@pytest.mark.parametrize(
    ("combine", "dim", "reverse", "kernels"),
    [
        (recurrence, 1, False, "generated"),
        (recurrence, 0, True, "standard"),
        (swapped, -1, True, "generated"),
        (maximum_and_sum, 1, True, "standard"),
    ],
)
def test_a_scan_is_compiled_once_for_all_lengths(combine, dim, reverse, kernels):
    def scanned(a, b):
        return associative_scan(combine, (a.tanh(), b), dim, reverse, "generic")

    wrapped = ortgrad.ORTModule(pair(scanned)[1], fallback="never", kernels=kernels)
    eager = pair(lambda a, b: in_turn(combine, (a.tanh(), b), dim, reverse))[1]
    for length in (5, 7, 12, 16):
        shape = [3, 2, 35, 19]
        shape[dim] = length
        compare(wrapped, eager, rand(*shape), rand(*shape))
    assert len(wrapped.report().graphs) == 2


def test_the_second_derivative_of_a_recurrence():
    def penalty(scan):
        torch.manual_seed(0)
        a, b = rand(6, 3, dtype=torch.float64), rand(6, 3, dtype=torch.float64)
        slopes = torch.autograd.grad(scan(a, b).sin().sum(), [a, b], create_graph=True)
        return torch.autograd.grad(sum(s.square().sum() for s in slopes), [a, b])

    wrapped = pair(lambda *xs: associative_scan(recurrence, xs, 0, combine_mode="generic")[1])[0]
    expected = penalty(lambda *xs: in_turn(recurrence, xs, 0, False)[1])
    assert_same(penalty(wrapped), expected)
    assert_same(penalty(lambda a, b: torch.ops.ortgrad.linear_scan(a, b, 0)), expected)
