"""Gradients of convolutions. Conv, ConvInputGrad and ConvWeightGrad differentiate each other."""

from __future__ import annotations

from onnx_ir import DataType, Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import DOMAIN, attribute, inputs, rank
from ortgrad.graph.windows import (
    Window,
    declared_window,
    pad_or_crop,
    split_padding,
    window_of,
    with_shape,
)
from ortgrad.ops.conv import conv_input_grad, conv_weight_grad


def input_gradient(
    op: Builder, dy: Value, w: Value, sizes: list[Size], window: Window, group: int
) -> Value:
    """The gradient of a Conv's input, whose shape is `sizes`."""
    if not window.has_plain_pads:
        covered = [*sizes[:2], *window.covered(op.sizes(dy)[2:])]
        whole = input_gradient(op, dy, w, covered, window.unpadded(), group)
        return pad_or_crop(op, whole, window.before, sizes[2:])
    shape = op.value(sizes, DataType.INT64)
    return with_shape(conv_input_grad(op, dy, w, shape, group=group, **window.settings()), sizes)


def _weight_gradient(
    op: Builder, x: Value, dy: Value, w: Value, window: Window, group: int
) -> Value:
    x, window = _with_plain_pads(op, x, dy, window)
    return op.like(conv_weight_grad(op, x, dy, op.shape(w), group=group, **window.settings()), w)


def _convolve(op: Builder, x: Value, w: Value, like: Value, window: Window, group: int) -> Value:
    x, window = _with_plain_pads(op, x, like, window)
    return op.like(op.Conv(x, w, group=group, **window.settings()), like)


def _with_plain_pads(op: Builder, x: Value, y: Value, window: Window) -> tuple[Value, Window]:
    """Apply negative or symbolic pads to `x`, the input of a Conv with output `y`."""
    if window.has_plain_pads:
        return x, window
    starts = [-pad for pad in window.before]
    return pad_or_crop(op, x, starts, window.covered(op.sizes(y)[2:])), window.unpadded()


def bias_gradient(op: Builder, dy: Value, bias: Value | None) -> Value | None:
    if not op.wants(bias):
        return None
    # Two reductions over adjacent axes are faster than one over both sides of the channel axis.
    per_image = op.ReduceSum(dy, list(range(2, rank(dy))), keepdims=0)
    return op.ReduceSum(per_image, [0], keepdims=0)


def _kernel(op: Builder, node: Node, w: Value) -> list[Size]:
    return attribute(node, "kernel_shape") or op.sizes(w)[2:]


@register_gradient("Conv")
def conv(op: Builder, node: Node, dy: Value) -> Gradients:
    x, w, bias = inputs(node, 3)
    window, group = window_of(op, node, _kernel(op, node, w)), attribute(node, "group", 1)
    return (
        input_gradient(op, dy, w, op.sizes(x), window, group) if op.wants(x) else None,
        _weight_gradient(op, x, dy, w, window, group) if op.wants(w) else None,
        bias_gradient(op, dy, bias),
    )


@register_gradient("ConvTranspose")
def conv_transpose(op: Builder, node: Node, dy: Value) -> Gradients:
    x, w, bias = inputs(node, 3)
    window, group = _transposed_window(op, node, dy), attribute(node, "group", 1)
    return (
        _convolve(op, dy, w, x, window, group) if op.wants(x) else None,
        _weight_gradient(op, dy, x, w, window, group) if op.wants(w) else None,
        bias_gradient(op, dy, bias),
    )


def _transposed_window(op: Builder, node: Node, dy: Value) -> Window:
    """The window of the Conv of which this ConvTranspose is the input gradient."""
    x, w, _ = inputs(node, 3)
    window, mode = declared_window(node, _kernel(op, node, w)), attribute(node, "auto_pad", "")
    extra = attribute(node, "output_padding") or [0] * len(window.kernel)
    derived = mode.startswith("SAME") or "output_shape" in node.attributes
    if not derived and all(e < step for e, step in zip(extra, window.strides, strict=True)):
        return window.unpadded() if mode == "VALID" else window
    covered, sizes = window.covered(op.sizes(x)[2:]), op.sizes(dy)[2:]
    if derived:
        totals = [c + e - n for c, e, n in zip(covered, extra, sizes, strict=True)]
        window = window._replace(pads=split_padding(totals, mode))
    after = [c - n - p for c, n, p in zip(covered, sizes, window.before, strict=True)]
    return window._replace(pads=[*window.before, *after])


@register_gradient("ConvInputGrad", DOMAIN)
def conv_input_grad_(op: Builder, node: Node, ddx: Value) -> Gradients:
    dy, w, _ = inputs(node)
    window, group = declared_window(node, op.sizes(w)[2:]), attribute(node, "group")
    return (
        _convolve(op, ddx, w, dy, window, group) if op.wants(dy) else None,
        _weight_gradient(op, ddx, dy, w, window, group) if op.wants(w) else None,
    )


@register_gradient("ConvWeightGrad", DOMAIN)
def conv_weight_grad_(op: Builder, node: Node, ddw: Value) -> Gradients:
    x, dy, _ = inputs(node)
    window, group = declared_window(node, op.sizes(ddw)[2:]), attribute(node, "group")
    return (
        input_gradient(op, dy, ddw, op.sizes(x), window, group) if op.wants(x) else None,
        _convolve(op, x, ddw, dy, window, group) if op.wants(dy) else None,
    )
