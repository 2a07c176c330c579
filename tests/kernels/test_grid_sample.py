"""GridSample and its gradients."""

import math

import torch
from onnx_ir import DataType

from ortgrad.ops.grid_sample import grid_taps
from ortgrad.ops.interpolation import read_taps, slide_taps, spread_taps
from tests.kernels.graphs import F32, F64, Case, Input, compare, crossed, normal, sized
from tests.kernels.test_recurrent import flawed

# Images, channels, rows, columns and points. A block has 64 points.
SIZES = sized(
    "nchwp",
    *((2, 19, 5, 7, 131), (1, 1, 1, 1, 1), (3, 3, 4, 2, 64), (1, 16, 9, 16, 17)),
    *((0, 2, 3, 3, 5), (2, 0, 3, 3, 5), (2, 2, 0, 3, 5), (2, 2, 3, 3, 0)),
)


def around(shape, sizes):
    """Points inside the image and outside it, some of them on pixels and borders."""
    x = 0.8 * normal(shape, sizes)
    return torch.where(torch.rand(shape) < 0.2, (2 * x).round() / 2, x)


def sampling(mode, padding="zeros", corners=0, image=("h", "w"), c="c", draw=normal, points=around):
    def build(op, x, grid, dy):
        grid = op.Unsqueeze(grid, list(range(1, len(image))))
        y = op.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=corners)
        axes = grid_taps(op, y.producer())
        plain, shape = [v for taps in axes for v in taps[:2]], op.value(op.sizes(x), DataType.INT64)
        results = [read_taps(op, x, *plain), op.like(spread_taps(op, dy, shape, *plain), x)]
        if mode != "nearest":
            results.append(slide_taps(op, dy, x, *(v for taps in axes for v in taps)))
        return results

    def of_nothing(x, grid, dy):
        return list(map(torch.zeros_like, (dy, x, grid)))[: 3 - (mode == "nearest")]

    inputs = [Input("n", c, *image, draw=draw), Input("n", "p", len(image), draw=points)]
    sizes = SIZES if c == "c" else [each for each in SIZES if all(each.values())]
    return Case(build, [*inputs, Input("n", c, "p", draw=draw)], sizes, eager=of_nothing)


def far(shape, sizes):
    odd = torch.tensor([1e10, -1e10, 3e30, math.inf, -math.inf, math.nan], dtype=F64)
    return torch.where(torch.rand(shape) < 0.1, odd[torch.randint(6, shape)], around(shape, sizes))


CASES = {
    "bilinear": sampling("linear"),
    "flawed images": sampling("linear", "border", 1, c=3, draw=flawed(normal)),
    "far points": sampling("linear", c=1, points=far),
    "nearest": sampling("nearest", "reflection", 1),
}
RARE = {
    "cubic": sampling("cubic"),
    "reflected cubic": sampling("cubic", "reflection", 1, c=5),
    "reflected far points": sampling("linear", "reflection", points=far),
    "volume": sampling("linear", image=(3, "h", "w")),
    "nearest in a volume": sampling("nearest", "border", image=(2, "h", "w"), c=2),
}


@crossed(CASES, (F32, F64), count=1)
def test_samples(name, setting):
    assert {"ReadTaps", "SpreadTaps"} <= set(compare(CASES[name], setting).kinds)


@crossed(RARE, (F32, F64), count=0)
def test_rarer_samples(name, setting):
    assert {"ReadTaps", "SpreadTaps"} <= set(compare(RARE[name], setting).kinds)
