"""Faster float32 convolutions of one or two axes, for ONNX Runtime's CPU provider.

ONNX Runtime uses its NCHWc kernels only for constant weights. These rules reorder the weights in
the graph instead, and express both gradients as NCHWc convolutions. A tap is one position in a
filter.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from onnx_ir import DataType, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.sizes import Size, maximum, minimum, product
from ortgrad.graph.values import attribute, inputs
from ortgrad.graph.windows import Window, as_sizes, declared_window, pad_or_crop, with_shape
from ortgrad.passes.simplify import Rule
from ortgrad.targets.cpu.blocked import Blocked

# A strided Conv's input gradient takes one convolution for each offset within the strides.
MOST_PHASES = 16


def conv_rules(block: int) -> dict[str, Rule]:
    """Lowering rules by operator. `block` is the NCHWc block size: 0 without those kernels."""
    rules: dict[str, Callable[..., Any]] = {
        "Conv": _conv,
        "ConvTranspose": _conv_transpose,
        "ConvInputGrad": _conv_input_grad,
        "ConvWeightGrad": _conv_weight_grad,
    }
    return {op_type: functools.partial(rule, block) for op_type, rule in rules.items()}


class Problem(NamedTuple):
    """A Conv's sizes, with two spatial axes. All but `batch`, `image` and `result` are static."""

    batch: Size
    channels: int
    filters: int
    group: int
    image: list[Size]
    result: list[Size]
    window: Window

    @property
    def x(self) -> list[Size]:
        return [self.batch, self.channels, *self.image]

    @property
    def w(self) -> list[Size]:
        return [self.filters, self.channels // self.group, *self.window.kernel]

    @property
    def y(self) -> list[Size]:
        return [self.batch, self.filters, *self.result]

    @property
    def is_depthwise(self) -> bool:
        return self.group == self.channels == self.filters > 1

    @property
    def is_pointwise(self) -> bool:
        return self.group == 1 and self.window.kernel == [1, 1] and self.window.pads == [0] * 4

    def fits(self, block: int) -> bool:
        """Whether NCHWc kernels exist, and no block would mix channels of different groups."""
        if not block or self.group == 1 or self.is_depthwise:
            return bool(block)
        return math.gcd(self.channels, self.filters) % (block * self.group) == 0


def _is_eligible(node: Node) -> bool:
    return attribute(node, "auto_pad", "NOTSET") == "NOTSET" and all(
        x.dtype == DataType.FLOAT and x.shape is not None and len(x.shape) in (3, 4)
        for x in inputs(node, 2)
    )


def _problem(node: Node, x: list[Size], w: list[Size], result: list[Size]) -> Problem | None:
    static = [size for size in w if isinstance(size, int)]
    if len(static) < len(w) or 0 in (*x, *w, *result):
        return None
    window, group = declared_window(node, w[2:]), attribute(node, "group", 1)
    image = x[2:]
    if len(image) == 1:
        image, result, (before, after) = [1, *image], [1, *result], window.pads
        strides, dilations = [1, *window.strides], [1, *window.dilations]
        window = Window([1, *w[2:]], strides, dilations, [0, before, 0, after])
    return Problem(x[0], static[1] * group, static[0], group, image, result, window)


def _conv(block: int, op: Builder, node: Node) -> Value | None:
    if not _is_eligible(node):
        return None
    x, w, bias = inputs(node, 3)
    sizes, window = op.sizes(x), declared_window(node, op.sizes(w)[2:])
    axes = zip(sizes[2:], window.before, window.after, strict=True)
    spans = zip(axes, window.covered([1] * len(window.kernel)), window.strides, strict=True)
    result = [(sum(padded) - extent) // step + 1 for padded, extent, step in spans]
    p = _problem(node, sizes, op.sizes(w), result)
    if p is None or not p.fits(block):
        return None
    b = Blocked(op, block)
    x, w = op.reshape(x, p.x), op.reshape(w, p.w)
    w = b.filters(w, blocked_input=p.channels // p.group >= block)
    x = b.pack(x) if p.is_depthwise or p.channels >= block else x
    bias = bias and pad_or_crop(op, bias, [0], [b.padded(p.filters)])
    group = b.padded(p.group) if p.is_depthwise else p.group
    y = b.conv(x, w, p.result, bias, group=group, **p.window.settings())
    return op.reshape(b.unpack(y, p.filters), [p.batch, p.filters, *result])


def _conv_transpose(block: int, op: Builder, node: Node) -> Value | None:
    if not _is_eligible(node) or "output_shape" in node.attributes:
        return None
    x, w, bias = inputs(node, 3)
    window = declared_window(node, op.sizes(w)[2:])
    extra = attribute(node, "output_padding") or [0] * len(window.kernel)
    if any(e >= step for e, step in zip(extra, window.strides, strict=True)):
        return None
    axes = zip(window.covered(op.sizes(x)[2:]), extra, window.before, window.after, strict=True)
    channels = op.size(w, 1) * attribute(node, "group", 1)
    sizes = [op.size(x, 0), channels, *(n + e - before - after for n, e, before, after in axes)]
    y = _transposed(block, op, node, sizes)
    if y is None or bias is None:
        return y
    return y + op.reshape(bias, [channels, *[1] * len(extra)])


def _conv_input_grad(block: int, op: Builder, node: Node) -> Value | None:
    if not _is_eligible(node):
        return None
    dy, _, shape = inputs(node)
    return _transposed(block, op, node, as_sizes(op, shape, len(dy.shape)))


def _transposed(block: int, op: Builder, node: Node, sizes: list[Size]) -> Value | None:
    """The input gradient, of shape `sizes`, of a Conv with the node's attributes."""
    dy, w = inputs(node, 2)
    p = _problem(node, sizes, op.sizes(w), op.sizes(dy)[2:])
    if p is None or not p.fits(block) or math.prod(p.window.strides) > MOST_PHASES:
        return None
    if p.group == 1 and p.channels <= block // 4:  # Most of each block would be wasted.
        return None
    dy, w, sizes = op.reshape(dy, p.y), op.reshape(w, p.w), [p.batch, p.channels, *sizes[2:]]
    b, uncropped, starts = Blocked(op, block), p, p.window.before
    if any(phase and min(phase.pads) < 0 for axis in range(2) for phase in _phases(p, axis)[1]):
        # The kernel takes no negative pads, so compute the padding's gradient too, and crop it.
        uncropped = p._replace(image=p.window.covered(p.result), window=p.window.unpadded())
    dx = b.unpack(_by_phases(b, uncropped, dy, w), p.channels)
    return op.reshape(dx if uncropped is p else pad_or_crop(op, dx, starts, p.image), sizes)


class Phase(NamedTuple):
    """Along one axis, the convolution of `dy` that gives every stride-th element of `dx`."""

    taps: list[int]
    dilation: int
    pads: tuple[int, int]


def _phases(p: Problem, axis: int) -> tuple[Size, list[Phase | None]]:
    """The length of each phase along an axis, and the phases. One that no tap reaches is None."""
    window: Any = p.window
    step, gap, before = window.strides[axis], window.dilations[axis], window.before[axis]
    size, count, kernel = p.image[axis], p.result[axis], window.kernel[axis]
    if isinstance(size, int) and isinstance(count, int):
        more = -(-size // step) - count
    else:  # Enough for the longest input that gives `count` windows.
        more = -((before + window.after[axis] - (kernel - 1) * gap) // step)
    phases: list[Phase | None] = []
    for phase in range(step):
        taps = [t for t in reversed(range(kernel)) if (phase + before - t * gap) % step == 0]
        shifts = [(phase + before - t * gap) // step for t in taps]
        dilation = gap // math.gcd(step, gap)
        phases.append(Phase(taps, dilation, (-shifts[0], more + shifts[-1])) if taps else None)
    return count + more, phases


def _by_phases(b: Blocked, p: Problem, dy: Value, w: Value) -> Value:
    """The blocked input gradient: one convolution of `dy` for each phase, interleaved."""
    op, block, (kernel_height, kernel_width) = b.op, b.block, p.window.kernel
    (height, rows), (width, columns) = _phases(p, 0), _phases(p, 1)
    channels, dy = b.padded(p.channels), b.pack(dy)
    if p.is_depthwise:
        w, group, tile = b.filters(w, blocked_input=False), channels, block
    else:
        w, group, tile = b.transposed_filters(w, p.group), p.group, block**2
    depth = op.size(w, 1)
    tiles = op.reshape(w, [channels * depth // tile, kernel_height * kernel_width, tile])
    lines = p.batch * (channels // block) * height
    pixels = [lines, width, block]

    def convolve(row: Phase | None, column: Phase | None) -> Value:
        if row is None or column is None:
            return with_shape(op.full(pixels, 0, DataType.FLOAT), pixels)
        taps = [i * kernel_width + j for i, j in itertools.product(row.taps, column.taps)]
        chosen = op.Gather(tiles, taps, axis=1)
        part = b.conv(
            dy,
            op.reshape(chosen, [channels, depth, len(row.taps), len(column.taps)]),
            [height, width],
            group=group,
            dilations=[row.dilation, column.dilation],
            pads=[row.pads[0], column.pads[0], row.pads[1], column.pads[1]],
        )
        return op.reshape(part, pixels)

    def interleave(parts: list[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=axis)

    dx = interleave([interleave([convolve(r, c) for c in columns], 2) for r in rows], 1)
    blocks = [p.batch, channels // block]
    dx = op.reshape(dx, [*blocks, height * len(rows), width * len(columns) * block])
    if p.window.strides != [1, 1]:
        dx = pad_or_crop(op, dx, [0, 0], [p.image[0], p.image[1] * block])
    return op.reshape(dx, [p.batch, channels, *p.image])


def _conv_weight_grad(block: int, op: Builder, node: Node) -> Value | None:
    if not _is_eligible(node):
        return None
    x, dy, shape = inputs(node)
    sizes = as_sizes(op, shape, len(x.shape))
    p = _problem(node, op.sizes(x), sizes, op.sizes(dy)[2:])
    if p is None:
        return None
    b, x, dy = Blocked(op, block), op.reshape(x, p.x), op.reshape(dy, p.y)
    if p.is_pointwise:
        return op.reshape(_pointwise_weights(b, p, x, dy), sizes)
    if block and p.is_depthwise:
        return op.reshape(_depthwise_weights(b, p, x, dy), sizes)
    return op.reshape(_dense_weights(b, p, x, dy), sizes) if block and p.group == 1 else None


def _pointwise_weights(b: Blocked, p: Problem, x: Value, dy: Value) -> Value:
    op, pixels = b.op, product(p.result)
    if p.window.strides != [1, 1]:
        x = op.Slice(x, [0, 0], p.image, [2, 3], p.window.strides)
    views = [p.batch, p.filters, pixels], [p.batch, p.channels, pixels]
    # Transpose the operands, or sum one product for each image, whichever moves less data.
    if isinstance(pixels, int) and pixels * (p.channels + p.filters) < 2 * p.channels * p.filters:
        rows = [
            op.reshape(b.permute(value, view, 1, 0, 2), [view[1], p.batch * pixels])
            for value, view in zip((dy, x), views, strict=True)
        ]
        return op.Gemm(*rows, transB=1)
    operands = op.reshape(dy, views[0]), op.reshape(x, views[1])
    products = op.FusedMatMul(*operands, transB=1, _domain=MICROSOFT)
    products.dtype = DataType.FLOAT
    return op.ReduceSum(with_shape(products, [p.batch, p.filters, p.channels]), [0])


def _dense_weights(b: Blocked, p: Problem, x: Value, dy: Value) -> Value:
    """The weight gradient as a convolution in which `dy` is the filter and the batch is summed.

    The channels of `x` are laid along each row, where they give the kernel long runs of outputs.
    """
    op, block, window = b.op, b.block, p.window
    (height, width), (kernel_height, kernel_width) = p.image, window.kernel
    if p.channels < block:
        runs, run = 1, p.channels
        x = b.permute(x, [p.batch, run, height * width], 0, 2, 1)
    else:
        runs, run = b.padded(p.channels) // block, block
        x = b.permute(b.pack(x), [p.batch, runs, height * width * run], 1, 0, 2)
    # The kernel takes less than a block of channels unblocked, and more only in whole blocks.
    lanes = 1 + (block - 1) * minimum(p.batch // block, 1)
    batch = maximum((p.batch + lanes - 1) // lanes * lanes, 1)
    rows, columns = window.covered(p.result)
    x = op.reshape(x, [runs, p.batch, height, width * run])
    x = pad_or_crop(
        op, x, [0, -window.before[0], -window.before[1] * run], [batch, rows, columns * run]
    )
    step: Size = window.strides[1]
    if window.dilations[1] != 1:  # Bring each window's taps together.
        taps = window.unpadded().positions(op, 1, p.result[1])
        x = op.Gather(op.reshape(x, [runs, batch, rows, columns, run]), taps, axis=3)
        x, step = op.reshape(x, [runs, batch, rows, p.result[1] * kernel_width * run]), kernel_width

    filters, pixels = b.padded(p.filters), product(p.result)
    dy = pad_or_crop(
        op, op.reshape(dy, [1, p.batch, p.filters, pixels]), [0] * 3, [batch, p.filters, pixels]
    )
    dy = op.reshape(b.batch_in_lanes(dy, lanes), [batch // lanes, p.filters, pixels, lanes])
    dy = b.permute(b.pack(dy), [batch // lanes, filters // block, pixels * lanes * block], 1, 0, 2)
    dw = b.conv(
        b.batch_in_lanes(x, lanes),
        op.reshape(dy, [filters, batch, *p.result]),
        [kernel_height, kernel_width * run],
        strides=[window.dilations[0], 1],
        dilations=[window.strides[0], step * run],
    )
    area = kernel_height * kernel_width
    dw = b.permute(dw, [runs, filters // block, area, run, block], 1, 0, 3, 2, 4)
    dw = b.unpack(op.reshape(dw, [1, filters, runs * run, area]), p.filters)
    return pad_or_crop(op, dw, [0, 0], [p.channels, area])


def _depthwise_weights(b: Blocked, p: Problem, x: Value, dy: Value) -> Value:
    """The weight gradient, with each channel of `dy` as the filter for that channel of `x`."""
    op, block, window = b.op, b.block, p.window
    channels, (rows, columns) = b.padded(p.channels), window.covered(p.result)
    blocks, batch, dy = channels // block, maximum(p.batch, 1), b.pack(dy)
    x = op.reshape(b.pack(x), [p.batch, blocks, p.image[0], p.image[1] * block])
    starts = [0, 0, -window.before[0], -window.before[1] * block]
    x = pad_or_crop(op, x, starts, [batch, blocks, rows, columns * block])
    if isinstance(batch, int):
        x = op.reshape(x, [1, batch * channels, rows, columns])
        dy = op.reshape(dy, [batch * channels, 1, *p.result])
        swapped: Any = {"strides": window.dilations, "dilations": window.strides}
        dw = b.conv(x, dy, window.kernel, group=batch * channels, **swapped)
        dw = op.ReduceSum(op.reshape(dw, [batch, channels, *window.kernel]), [0])
        return b.unpack(dw, p.channels)
    # The number of groups is an attribute, so here the batch lengthens the filter instead.
    (kernel_height, kernel_width), (height, width) = window.kernel, p.result
    planes = b.permute(op.arange(batch * blocks), [batch, blocks, 1], 1, 0, 2)
    taps = op.Transpose(window.unpadded().positions(op, 0, height), perm=[1, 0])
    lines = op.Unsqueeze(taps, [1, 2]) + planes * rows
    x = op.Gather(op.reshape(x, [batch * blocks * rows, columns * block]), lines)
    view = [blocks, height * width * block]
    dy = pad_or_crop(op, op.reshape(dy, [p.batch, *view]), [0] * 3, [batch, *view])
    dw = b.conv(
        op.reshape(x, [kernel_height, channels, batch * height, columns]),
        op.reshape(b.permute(dy, [batch, *view], 1, 0, 2), [channels, 1, batch * height, width]),
        [1, kernel_width],
        group=channels,
        strides=[1, window.dilations[1]],
        dilations=[1, window.strides[1]],
    )
    return b.permute(b.unpack(dw, p.channels), [kernel_height, p.channels, kernel_width], 1, 0, 2)
