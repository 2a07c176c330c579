"""Seeded random programs against eager. A failure prints the program."""

import dataclasses

import pytest
import torch

from tests.programs.drafting import draw
from tests.programs.program import Input, Program

QUICK, ALL = 30, 1000


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in range(ALL)]
)
@pytest.mark.sampled(10)
def test_program(seed):
    draw(seed).check()


def test_a_seed_gives_one_program():
    assert draw(3) == draw(3) != dataclasses.replace(draw(4), seed=3)


def test_a_small_fault_is_found_and_shown():
    x = Input("x", ((5, 17),) * 3, torch.float32, requires_grad=True)
    line = "y = x.tanh() + (x - x.detach()) * (1e-3 if torch.compiler.is_compiling() else 0)"
    with pytest.raises(AssertionError, match=r"(?s)derivative 1.*seed 7.*x\.tanh"):
        Program(7, 1, (x,), (line,), ("y",)).check()


@pytest.mark.parametrize(
    "expression",
    [
        "last * 2",
        "last.transpose(0, 2).contiguous().tanh()",
        "last.softmax(1) + last.sum(-1, keepdim=True)",
        "last.flatten(1) @ last.flatten(1).T",
        "torch.cat([last.exp(), x.sin()[..., :1]], -1)",
        "torch.cat([x[..., 1:].exp(), x.sum(-1, keepdim=True)], -1)",
        "x[:, :, 1:].flatten(1).unflatten(1, (-1, 4))[:, 1:, 1:].exp()",
    ],
)
def test_a_size_that_is_a_difference(expression):
    x = Input("x", ((6, 4, 17), (7, 4, 16), (3, 4, 5)), torch.float32, requires_grad=True)
    lines = "last = x.chunk(2, -1)[-1]", f"y = {expression}"
    Program(0, 1, (x,), lines, ("y",)).check()


def test_a_view_is_edited_after_a_result_is_read_again():
    x = Input("x", ((6, 4), (7, 4), (3, 4)), torch.float32, requires_grad=True)
    lines = "a = x.mean()", "b = x.exp() + 1", "b.select(1, 0).add_(a * 2)", "c = b * b"
    Program(0, 1, (x,), lines, ("a", "c")).check()


def test_the_gradient_of_a_copy_is_summed_in_its_source_s_type():
    x = Input("x", ((600, 4),) * 3, torch.float32, requires_grad=True)
    row = Input("row", ((4,),) * 3, torch.float64, requires_grad=True)
    Program(0, 1, (x, row), ("y = x.clone().copy_(row)",), ("y",)).check()


def test_the_second_derivative_of_gelu_far_from_zero():
    x = Input("x", ((40,),) * 3, torch.float32, requires_grad=True)
    Program(0, 2, (x,), ("y = F.gelu(x * 20)",), ("y",)).check()
