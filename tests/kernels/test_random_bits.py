"""Dropout's generator."""

import pytest
import torch

from ortgrad.kernels.codegen.processor import host_variants
from ortgrad.ops.dropout import random_bits
from tests.kernels.graphs import TYPES, Case, Input, Setting, compare, crossed, generated, sized

COUNT = 2**20
LIMIT = 5 / COUNT**0.5  # Five standard deviations of a correlation.


def words(shape, sizes):
    return torch.randint(-(2**31), 2**31, shape)


def draw(op, key, like):
    return op.like(random_bits(op, key, op.shape(like), to=like.dtype), like)


def views(op, key, other, like):
    return draw(op, key, like), op.Transpose(draw(op, other, like))


@crossed(["seed"], (torch.int16, torch.int32), triton=True)
def test_the_kernel_equals_the_standard_body(name, setting):
    sizes = sized("mn", (7, 67), (300, 301), (1, 1), (0, 3), (3, 0))
    key = Input(2, dtype=torch.int32, draw=words)
    case = Case(views, [key, key, Input("m", "n")], sizes)
    assert "RandomBits" in compare(case, setting).took


@crossed(["spelt"], (torch.int16, torch.int32), triton=True)
def test_a_long_key_lists_the_results(name, setting):
    key = Input("k", dtype=torch.int32, draw=lambda shape, _: torch.randint(-999, 999, shape))
    sizes = sized("kmn", (7 * 67 + 2, 7, 67), (3, 1, 1), (2, 3, 5))
    case = Case(views, [key, key, Input("m", "n")], sizes)
    assert "RandomBits" in compare(case, setting).took


@pytest.fixture(scope="module", params=[torch.int16, torch.int32], ids=str)
def uniform(request):
    kind = TYPES[request.param]
    case = Case(lambda op, key: random_bits(op, key, op.const([COUNT]), to=kind), [Input(2)])
    session = generated(case, Setting(host_variants()[0], torch.int32)).open()

    def sample(*key):
        (bits,) = session.run([torch.tensor(key, dtype=torch.int32)])
        return (bits.double() + 0.5) / 2**kind.bitwidth + 0.5

    return sample


def correlation(a, b):
    return torch.corrcoef(torch.stack([a, b]).double())[0, 1].abs()


@pytest.mark.parametrize("key", [(0, 0), (1, 0), (-123456789, 987654321)], ids=str)
def test_the_keep_rate_is_right_and_neighbours_are_independent(uniform, key):
    x = uniform(*key)
    for share in (0.01, 0.1, 0.5, 0.9):
        assert abs((x < share).double().mean() - share) < LIMIT * (share * (1 - share)) ** 0.5
    for lag in (1, 2, 3, 16, 64, 768, 1024, 2**16):
        assert correlation(x, x.roll(lag)) < LIMIT
        assert correlation(x < 0.1, x.roll(lag) < 0.1) < LIMIT


def test_seeds_are_independent(uniform):
    first = uniform(5, 9)
    for key in ((4, 9), (5, 8), (9, 5), (5 + 2**30, 9), (5, 9 - 2**31)):
        assert correlation(first, uniform(*key)) < LIMIT
