"""Attention and its gradient."""

import math

import pytest
import torch

from ortgrad.ops.attention import attend, attend_grad
from tests.kernels.graphs import F32, F64, Case, Input, compare, crossed, flags, normal, sized

# Batch, queries and keys. A band has 48 queries.
SIZES = sized("bqk", (2, 101, 119), (2, 53, 7), (1, 1, 1), (3, 16, 40), (2, 64, 64), (1, 1, 33))


def holes(shape, sizes):
    """Some keys are hidden, and some queries see none."""
    return (torch.rand(shape) < 0.7) & (torch.rand([*shape[:-1], 1]) < 0.8)


def additive(shape, sizes):
    return normal(shape, sizes).masked_fill(~holes(shape, sizes), -math.inf)


def windows(shape, sizes):
    """Each item sees one run of keys, which may be empty."""
    ends = torch.randint(shape[-1] + 1, [2, *shape[:-2], 1, 1]).sort(0).values
    return ((ends[0] <= torch.arange(shape[-1])) & (torch.arange(shape[-1]) < ends[1])).expand(
        shape
    )


def far_below(shape, sizes):
    return normal(shape, sizes).masked_fill(~windows(shape, sizes), -1e30)


def padded(shape, sizes):
    return normal(shape, sizes) * windows([shape[0], 1, shape[1]], sizes).mT[..., None]


def attention(
    causal=0, mask=None, drops=False, heads=(2, 2), widths=(8, 8), sizes=SIZES, dy=normal
):
    of_scores = int(mask is not None and mask.dtype is None)

    def build(op, dy, q, k, v, *rest):
        masks = (rest[0] if mask else None, rest[-1] if drops else None)
        settings = {"scale": 0.3, "causal": causal, "boost": 1.25}
        y = attend(op, q, k, v, *masks, **settings)
        return y, *attend_grad(op, dy, q, k, v, *masks, **settings, of_scores=of_scores)

    def of_nothing(dy, *given):
        return list(map(torch.zeros_like, (dy, *given)))

    inputs = [Input("b", "q", heads[0], widths[1], draw=dy), Input("b", "q", heads[0], widths[0])]
    inputs += [Input("b", "k", heads[1], width) for width in widths]
    inputs += [mask] * bool(mask) + [flags("b", heads[0], "q", "k")] * drops
    return Case(build, inputs, sizes, ("Attention", "AttentionGrad"), 3, of_nothing)


EMPTY = sized("bqk", (0, 3, 3), (2, 0, 3), (2, 3, 0))
CASES = {
    "plain": attention(sizes=SIZES + EMPTY),
    "causal": attention(causal=1, widths=(19, 5), sizes=SIZES + EMPTY),
    "causal with few queries": attention(
        causal=1, sizes=sized("bqk", *((2, q, 70) for q in (64, 16, 4, 8, 32, 50, 52)))
    ),
    "boolean": attention(mask=Input("b", 1, "q", "k", dtype=torch.bool, draw=holes)),
    "padding": attention(causal=1, mask=flags("b", 1, 1, "k"), widths=(1, 1), heads=(1, 1)),
    "additive": attention(mask=Input("q", "k", draw=additive), widths=(64, 70)),
    "causal and additive": attention(causal=1, mask=Input("b", 2, "q", "k", draw=additive)),
    "windows": attention(mask=Input("b", 1, 1, "k", dtype=torch.bool, draw=windows), dy=padded),
    "additive windows": attention(causal=1, mask=Input("b", 2, "q", "k", draw=far_below)),
    "zero cotangents": attention(causal=1, dy=padded),
    "grouped": attention(heads=(6, 2), causal=1),
    "dropout": attention(drops=True, heads=(3, 1), mask=flags("q", 1)),
}
VARYING = attention(heads="hg", widths="wv", sizes=sized(
    "bqkhgwv", (2, 50, 9, 4, 2, 17, 3), (1, 3, 5, 1, 1, 1, 1), (1, 3, 5, 0, 0, 4, 4),
    (1, 3, 5, 2, 2, 4, 0),
))  # fmt: skip


@crossed(CASES, (F32, F64))
@pytest.mark.sampled(10)
def test_attention(name, setting):
    compare(CASES[name], setting)


@crossed(["causal"], (torch.bfloat16, torch.float16))
def test_attention_in_half_precision(name, setting):
    compare(CASES[name]._replace(kinds=()), setting)


@crossed(["varying"], (F32, F64), [True])
def test_heads_and_widths_may_vary(name, setting):
    compare(VARYING, setting)
