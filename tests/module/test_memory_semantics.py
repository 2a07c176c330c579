"""Views, strides and in-place edits."""

import contextlib

import pytest
import torch
from torch import nn

import ortgrad
from tests.eager_check import assert_same, check, compare, pair, rand


def test_edits_through_views():
    def function(x, returns_view):
        y = x * 2
        row, column = y[0], y[:, 1]
        y[1:, ::2] += x[1:, :2].exp()
        column.mul_(3)
        y.T[2].copy_(x[:, 0])
        y[y > 1] = 0.5
        z = torch.zeros(2, 4)
        z[0] = row
        z.view(-1).add_(1)
        z.unsqueeze_(0)
        return (y, row, z) if returns_view else (y * 1, z * 1)

    # A tensor that is returned and used again starts a new piece, which cannot reshape its input.
    for returns_view, fallback in ((False, "never"), (True, "warn")):
        wrapped, eager = pair(function, fallback)
        with pytest.warns(match="in place") if returns_view else contextlib.nullcontext():
            for rows in (3, 5, 6):
                compare(wrapped, eager, rand(rows, 4), returns_view)


def test_filling_a_new_tensor():
    def function(x):
        made = [torch.zeros_like(x), torch.eye(3), torch.full((3, 3), 2.0), x.new_ones(3, 3)]
        made += [torch.linspace(0, 1, 9).view(3, 3), torch.tensor([[1.0] * 3] * 3)]
        for i, z in enumerate(made):
            z[i % 3] = x[0] * i
        return made

    compare(*pair(function), rand(3, 3))


def test_an_untracked_edit_changes_the_data_but_not_the_gradient():
    def function(x):
        y, z = x + 1, x * 3
        with torch.no_grad():
            y.clamp_(0, 1)
        z.detach()[0].round_()
        return y * z

    check(function, rand(3, 4))


def test_an_edit_of_an_input_reaches_the_caller():
    results = []
    for model in pair(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2))):
        torch.manual_seed(0)
        start = rand(3, 4)
        x = start * 2
        (model(x).sum() + x.square().sum()).backward()
        results.append((x, start.grad))
    assert_same(*results)


def test_results_share_memory_as_in_eager():
    x = torch.zeros(2, 3)
    row, whole, half = pair(lambda x: (x[0], (y := x + 1), y[1]))[0](x)
    row.add_(5), half.add_(1)
    assert (x[0, 0], whole[1, 0]) == (5, 2)


def test_equal_results_do_not_share_memory():
    x = torch.zeros(3)
    a, b, c = pair(lambda x: (x + 1, x + 1, x.clone()))[0](x)
    a.add_(1), c.add_(1)
    assert (b[0], x[0]) == (1, 0)


def test_results_have_eager_s_strides():
    wrapped, eager = pair(lambda x, image: (x.transpose(0, 2) + 1, image.relu()))
    x, image = rand(2, 3, 4), rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert [y.stride() for y in wrapped(x, image)] == [y.stride() for y in eager(x, image)]
    compare(wrapped, eager, x, image)


def test_inputs_that_overlap_only_in_a_later_call():
    def function(a, b):
        a.add_(1)
        return b * 2

    model = pair(function, "warn")[0]
    model(torch.zeros(3), torch.zeros(3))
    x = torch.zeros(3)
    with pytest.warns(ortgrad.FallbackWarning, match="shares memory"):
        assert model(x, x[:]).tolist() == [2, 2, 2]
