"""The gradient of DeformConv, seen as a matrix product with columns of interpolated samples."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.gradients.conv import bias_gradient
from ortgrad.gradients.matmul import transposed
from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import product
from ortgrad.graph.values import attribute, inputs
from ortgrad.graph.windows import declared_window
from ortgrad.ops.interpolation import Sampling, linear_taps
from ortgrad.ops.norms import widen


@register_gradient("DeformConv")
def deform_conv(op: Builder, node: Node, dy: Value) -> Gradients:
    x, w, offset, bias, mask = inputs(node, 5)
    (batch, channels, *_), (filters, depth, *kernel) = op.sizes(x), op.sizes(w)
    group, places = attribute(node, "group", 1), product(op.sizes(offset)[2:])
    sampling = _sampling(op, node)
    weights = sampling.weights()
    gate = mask and op.reshape(mask, [sampling.batch, 1, sampling.count, 1])

    def gated(value: Value) -> Value:
        return value if gate is None else value * gate

    rows = op.reshape(dy, [batch, group, filters // group, places])
    matrix = op.reshape(w, [group, filters // group, depth * product(kernel)])
    samples = op.ReduceSum(sampling.read() * weights, [3])
    columns = op.reshape(gated(samples), [batch, group, depth * product(kernel), places])
    d_columns = op.reshape_like(op.MatMul(transposed(op, matrix), rows), samples)
    d_samples = gated(d_columns)

    dx = op.reshape(sampling.write(d_samples * weights), [batch, channels, *op.sizes(x)[2:]])
    dw = op.ReduceSum(op.MatMul(rows, transposed(op, columns)), [0])
    by_axis = [
        op.reshape(gradient, [sampling.batch, product(kernel), 1, places])
        for gradient in sampling.coordinate_gradients(d_samples)
    ]
    return (
        dx,
        op.reshape_like(dw, w),
        op.reshape_like(op.Concat(*by_axis, axis=2), offset),
        bias_gradient(op, dy, bias),
        mask and op.reshape_like(op.ReduceSum(d_columns * samples, [1]), mask),
    )


def _sampling(op: Builder, node: Node) -> Sampling:
    """Sample each offset group as a separate image, at every kernel element of every window."""
    x, w, offset = inputs(node, 3)
    batch, channels, *image = op.sizes(x)
    kernel, counts = op.sizes(w)[2:], op.sizes(offset)[2:]
    groups = attribute(node, "offset_group", 1)
    window, axes = declared_window(node, kernel), []
    offset = op.reshape(widen(op, offset), [batch * groups, *kernel, len(image), *counts])
    for axis, count in enumerate(counts):
        sizes = [size if i % len(image) == axis else 1 for i, size in enumerate(kernel + counts)]
        regular = op.reshape(op.Transpose(window.positions(op, axis, count), perm=[1, 0]), sizes)
        shift = op.Gather(offset, axis, axis=len(image) + 1)
        axes.append(linear_taps(op, op.cast_like(regular, shift) + shift))
    x = op.reshape(x, [batch * groups, channels // groups, *image])
    return Sampling(op, x, kernel + counts, axes)
