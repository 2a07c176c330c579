"""Convolutions and max pools on channels-last images, over a seeded sweep of their settings."""

import math
import random
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from ortgrad.ops.channels_last import (
    channels_last_conv,
    channels_last_max_pool,
    channels_last_max_pool_grad,
    channels_last_weight_grad,
)
from tests.kernels.graphs import (
    F32,
    F64,
    Case,
    Input,
    compare,
    crossed,
    generated,
    normal,
    special,
    whole,
)


class Layer(NamedTuple):
    channels: int
    filters: int
    kernel: tuple
    strides: tuple = (1, 1)
    dilations: tuple = (1, 1)
    pads: tuple = (1, 1)
    groups: int = 1

    @property
    def settings(self):
        window = {"strides": self.strides, "dilations": self.dilations, "pads": 2 * self.pads}
        return {name: list(setting) for name, setting in window.items()}

    def image(self, name, channels, **options):
        return Input("n", *(f"{name}{i}" for i in range(len(self.kernel))), channels, **options)

    def sizes(self, batch, *extra):
        """The smallest image that the window fits in, and `extra` pixels more on each axis."""
        sizes = {"n": batch}
        for i, more in enumerate(extra[: len(self.kernel)]):
            least = (self.kernel[i] - 1) * self.dilations[i] + 1 - 2 * self.pads[i]
            sizes[f"x{i}"] = length = max(least, 1) + more
            sizes[f"y{i}"] = (length - least) // self.strides[i] + 1
        return sizes

    @property
    def sweep(self):
        rows = [(2, 6, 10, 2), (1, 0, 0, 0), (3, 1, 17, 0), (0, 3, 2, 1), (5, 12, 3, 4)]
        return tuple(self.sizes(*row) for row in rows)

    def eager(self, x, w, bias=None):
        conv = getattr(F, f"conv{len(self.kernel)}d")
        window = self.strides, self.pads, self.dilations, self.groups
        return conv(x.movedim(-1, 1), w, bias, *window).movedim(1, -1).contiguous()


def drawn(seed):
    draw = random.Random(seed)
    axes = range(draw.choice([1, 2, 2, 2, 3]))
    groups = draw.choice([1, 1, 1, 2, 3, 7, 19])
    widths = [1, 2, 3, 4, 8] + [16, 21, 48, 70] * (groups < 7 and len(axes) < 3)
    kernel = tuple(draw.randint(1, 5 if len(axes) < 3 else 3) for _ in axes)
    strides, dilations = (tuple(draw.choice([1, 1, 2, 3]) for _ in axes) for _ in range(2))
    pads = tuple(draw.randint(0, size) for size in kernel)
    channels, filters = (groups * draw.choice(widths) for _ in range(2))
    return Layer(channels, filters, kernel, strides, dilations, pads, groups)


def cases(layer, draw=normal):
    settings = layer.settings | {"group": layer.groups}
    x, y = (layer.image(*part, draw=draw) for part in zip("xy", layer[:2], strict=True))
    w = Input(layer.filters, layer.channels // layer.groups, *layer.kernel)

    def forward(op, x, w, bias, like):
        y = channels_last_conv(op, x, w, op.shape(like), bias, transposed=0, **settings)
        return op.Add(op.like(y, like), like)

    def backward(op, dy, w, x):
        return op.like(channels_last_conv(op, dy, w, op.shape(x), transposed=1, **settings), x)

    def weight(op, x, dy, w):
        return op.like(channels_last_weight_grad(op, x, dy, op.shape(w), **settings), w)

    def gradients(x, w, dy):
        return torch.func.vjp(layer.eager, x, w)[1](dy)

    parts = {
        "forward": (
            forward, [x, w, Input(layer.filters), y],
            lambda x, w, bias, like: layer.eager(x, w, bias) + like,
        ),
        "backward": (backward, [y, w, x], lambda dy, w, x: gradients(x, w, dy)[0]),
        "weight": (weight, [x, y, w], lambda x, dy, w: gradients(x, w, dy)[1]),
    }  # fmt: skip
    return {
        part: Case(build, given, layer.sweep, eager=eager, stock_types=(F32,))
        for part, (build, given, eager) in parts.items()
    }


def pool(layer, draw):
    settings = layer.settings | {"kernel": list(layer.kernel)}

    def build(op, x, dy):
        y, winners = channels_last_max_pool(op, x, op.shape(dy), **settings)
        winners.shape = y.shape = dy.shape
        return y, op.like(channels_last_max_pool_grad(op, dy, winners, op.shape(x), **settings), x)

    def eager(x, dy):
        function, x = getattr(F, f"max_pool{len(layer.kernel)}d"), x.clone().requires_grad_()
        y = function(x.movedim(-1, 1), layer.kernel, layer.strides, layer.pads, layer.dilations)
        y = y.movedim(1, -1).contiguous()
        return y.detach(), torch.autograd.grad(y, x, dy)[0].contiguous()

    images = [layer.image("x", layer.channels, draw=draw), layer.image("y", layer.channels)]
    return Case(build, images, layer.sweep, ("MaxPool", "MaxPoolGrad"), exact=eager)


LAYERS = {
    "winograd": Layer(48, 70, (3, 3)),
    "winograd, no padding": Layer(37, 64, (3, 3), pads=(0, 2)),
    "winograd, large filters": Layer(150, 201, (3, 3)),
    "stem": Layer(3, 24, (7, 7), (2, 2), pads=(3, 3)),
    "strided": Layer(24, 400, (3, 3), (2, 2)),
    "pointwise": Layer(24, 32, (1, 1), pads=(0, 0)),
    "strided pointwise": Layer(20, 33, (1, 1), (2, 2), pads=(0, 0)),
    "depthwise": Layer(37, 37, (3, 3), groups=37),
    "wide depthwise": Layer(20, 20, (2, 17), (2, 1), pads=(0, 8), groups=20),
    "multiplier": Layer(11, 22, (3, 3), (2, 2), groups=11),
    "narrow groups": Layer(36, 36, (3, 3), groups=9),
}
SWEEP = {f"seed {seed}": drawn(seed) for seed in range(40)}
POOLS = {
    "pool": Layer(21, 21, (3, 3), (2, 2)),
    "pool with gaps": Layer(3, 3, (2,), (3,), (1,), (0,)),
    "dilated pool": Layer(32, 32, (2, 3, 2), (1, 2, 2), (2, 2, 1), (0, 1, 0)),
}
CASES = {
    **{f"{name} {part}": case for name, layer in (LAYERS | SWEEP).items()
       for part, case in cases(layer).items()},
    **{f"{name} {draw.__name__}": pool(layer, draw) for name, layer in POOLS.items()
       for draw in (whole, special)},
}  # fmt: skip
LARGE = {
    **{f"{name} {part}": LAYERS[name].sizes(3, 40, 37) for name in ("winograd", "stem", "depthwise")
       for part in ("forward", "weight")},
    "winograd, large filters backward": LAYERS["winograd, large filters"].sizes(2, 9, 8),
    "pool whole": POOLS["pool"].sizes(3, 80, 77),
}  # fmt: skip
_DRAWN = [name for name in CASES if name.startswith("seed")]


@crossed([name for name in CASES if name not in _DRAWN] + _DRAWN[::7], (F32, F64))
@pytest.mark.sampled(30)
def test_against_standard_operators(name, setting):
    compare(CASES[name], setting)


@crossed(_DRAWN, (F32, F64), count=0)
def test_the_whole_sweep(name, setting):
    compare(CASES[name], setting)


def _three_ways(layer, setting, sizes, x, w, dy):
    """The kernels' results, and eager's in float64."""
    given = {
        "forward": (x, w, torch.zeros(layer.filters), torch.zeros_like(dy)),
        "backward": (dy, w, x),
        "weight": (x, dy, w),
    }
    found = []
    for part, case in cases(layer).items():
        compiled = generated(case, setting, None if setting.symbolic else sizes)
        found.append((compiled.kinds, compiled.open().run(list(given[part]))[0]))
    x, w = (t.double().requires_grad_() for t in (x, w))
    y = layer.eager(x, w)
    return zip(found, (y.detach(), *torch.autograd.grad(y, (x, w), dy.double())), strict=True)


@crossed(["winograd", "winograd, large filters"], (F32,), count=1)
def test_winograd_is_within_its_bound(name, setting):
    layer, sizes = LAYERS[name], LAYERS[name].sizes(4, 15, 15)
    x, dy, w = cases(layer)["weight"].samples(F32, sizes)
    for (kinds, actual), exact in _three_ways(layer, setting, sizes, x.relu() + 1, w, dy):
        assert "Winograd" in kinds[0]
        assert (actual - exact).norm() <= 1e-5 * exact.norm()


@pytest.mark.parametrize("odd", [math.inf, math.nan])
@crossed(["winograd", "strided", "narrow groups"], (F32,), count=1)
def test_what_is_not_finite_reaches_the_result_and_no_other_image(name, setting, odd):
    layer, sizes = LAYERS[name], LAYERS[name].sizes(4, 15, 15)
    x, dy, w = cases(layer)["weight"].samples(F32, sizes)
    x[1, 4, 7, 5], dy[2, 0, 3, 2] = odd, -odd
    for (_, actual), exact in _three_ways(layer, setting, sizes, x, w, dy):
        assert not actual[~exact.isfinite()].isfinite().any()
        assert actual.shape == w.shape or actual[[0, 3]].isfinite().all()
        assert "winograd" in name or torch.equal(actual.isfinite(), exact.isfinite())
