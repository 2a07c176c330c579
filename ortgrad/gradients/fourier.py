"""Gradients of Fourier transforms. They are linear, so each gradient is the adjoint transform."""

from __future__ import annotations

from onnx_ir import DataType, Node, Shape, Value

from ortgrad.autodiff.registry import Gradients, register_gradient, register_zero
from ortgrad.graph.builder import Builder
from ortgrad.graph.inference import unknown
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import DOMAIN, attribute, attributes, inputs, rank
from ortgrad.ops.axis_lengths import as_size, fit_length, length_of, transform_axis
from ortgrad.ops.fourier import fourier, real_fourier, real_fourier_adjoint, sized_transform
from ortgrad.ops.frames import frames, overlap_add
from ortgrad.ops.indexing import index_add

register_zero("MelWeightMatrix")  # Its edges are rounded down to whole bins.


def _or_zeros(op: Builder, node: Node, dys: tuple[Value | None, ...]) -> list[Value]:
    return [dy or op.zeros_like(y) for y, dy in zip(node.outputs, dys, strict=True)]


@register_gradient("Fourier", DOMAIN)
def fourier_(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    gradients = fourier(op, *_or_zeros(op, node, dys)[::-1], **attributes(node))[::-1]
    return [op.like(dx, x) for dx, x in zip(gradients, inputs(node), strict=True)]


@register_gradient("RealFourier", DOMAIN)
def real_fourier_(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    x, axis = inputs(node)[0], attribute(node, "axis")
    return op.like(
        sized_transform(op, real_fourier_adjoint, _or_zeros(op, node, dys), axis, op.size(x, axis)),
        x,
    )


@register_gradient("RealFourierAdjoint", DOMAIN)
def real_fourier_adjoint_(op: Builder, node: Node, dy: Value) -> Gradients:
    x, axis = inputs(node)[0], attribute(node, "axis")
    return [
        op.like(dx, x) for dx in sized_transform(op, real_fourier, [dy], axis, op.size(x, axis))
    ]


@register_gradient("Frames", DOMAIN)
def frames_(op: Builder, node: Node, dy: Value) -> Gradients:
    x, axis = inputs(node)[0], attribute(node, "axis")
    length = op.value([op.size(x, axis)], DataType.INT64)
    return op.like(overlap_add(op, dy, length, axis=axis, step=attribute(node, "step")), x)


@register_gradient("OverlapAdd", DOMAIN)
def overlap_add_(op: Builder, node: Node, dy: Value) -> Gradients:
    x, axis = inputs(node)[0], attribute(node, "axis")
    count = op.value([op.size(x, axis)], DataType.INT64)
    return op.like(frames(op, dy, count, size=op.size(x, axis + 1), **attributes(node)), x)


@register_gradient("DFT")
def dft(op: Builder, node: Node, dy: Value) -> Gradients:
    x, given_length = inputs(node, 2)
    axis = transform_axis(op, node)
    if not attribute(node, "inverse", 0):
        length = length_of(op, x, axis) if given_length is None else as_size(op, given_length)
        dx = _conjugate_transform(op, dy, axis, length)
    elif not attribute(node, "onesided", 0):
        dx = op.DFT(dy, None, axis) / length_of(op, dy, axis)
    else:  # Each bin also counts for its mirror image, except the zero and Nyquist bins.
        length = length_of(op, dy, axis)
        bins = op.DFT(dy, None, axis, onesided=1) / length
        mirrored = op.Slice(bins, [1], [(length + 1) // 2], [axis])
        dx = bins + op.Pad(mirrored, [1, 1 - length % 2], None, [axis])
    return fit_length(op, fit_length(op, dx, axis, length_of(op, x, axis)), -1, op.size(x, -1))


@register_gradient("STFT")
def stft(op: Builder, node: Node, dy: Value) -> Gradients:
    raw_signal, step, window, given_length = inputs(node, 4)
    # ONNX Runtime also takes a real signal without its last axis.
    signal = (
        raw_signal
        if raw_signal.shape is not None and rank(raw_signal) == 3
        else _with_complex_axis(op, raw_signal)
    )
    if given_length is not None:
        length = as_size(op, given_length)
    else:
        length = op.size(signal, 1) if window is None else op.size(window, 0)
    starts = op.arange(op.size(dy, 1)) * as_size(op, step)
    positions = op.Unsqueeze(starts, [1]) + op.arange(length)
    d_frames = fit_length(op, _conjugate_transform(op, dy, 2, length), -1, op.size(signal, 2))
    d_window = None
    if window is not None:
        overlap = d_frames * op.Gather(signal, positions, axis=1)
        d_window = op.ReduceSum(overlap, [0, 1, 3], keepdims=0)
        d_frames = d_frames * op.Unsqueeze(window, [1])
    d_signal = index_add(op, d_frames, positions, op.sizes(signal), 1)
    return op.reshape_like(d_signal, raw_signal), None, d_window


def _with_complex_axis(op: Builder, signal: Value) -> Value:
    if signal.shape is not None:
        return op.Unsqueeze(signal, [2])
    result = op.Reshape(signal, [0, 0, -1])
    result.shape = Shape([unknown() for _ in range(3)])
    return result


def _conjugate_transform(op: Builder, dy: Value, axis: Size, length: Size) -> Value:
    """The adjoint of a DFT. The bins that a one-sided transform omits have a cotangent of zero."""
    return op.DFT(fit_length(op, dy, axis, length), None, axis, inverse=1) * length
