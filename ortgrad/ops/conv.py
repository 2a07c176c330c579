"""The gradients of Conv's input and weight. They take the Conv's attributes, with explicit pads."""

from __future__ import annotations

from typing import Any

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.values import dtype, rank
from ortgrad.graph.windows import Window, as_sizes, pad_or_crop, with_shape


@operator
def conv_input_grad(
    op: Builder,
    dy: Value,
    w: Value,
    shape: Value,
    *,
    strides: list[int],
    dilations: list[int],
    pads: list[int],
    group: int,
) -> Value:
    """The gradient of a Conv's input, which has `shape`."""
    sizes = as_sizes(op, shape, rank(dy))
    window = Window(op.sizes(w)[2:], strides, dilations, list(pads))
    covered = window.covered(op.sizes(dy)[2:])
    settings: dict[str, Any] = {"strides": strides, "dilations": dilations, "group": group}
    # ONNX Runtime 1.22's CUDA provider leaves a ConvTranspose with asymmetric pads to the CPU.
    extra = [n + 2 * p - c for n, p, c in zip(sizes[2:], window.before, covered, strict=True)]
    if all(isinstance(e, int) and 0 <= e < step for e, step in zip(extra, strides, strict=True)):
        dx = op.ConvTranspose(dy, w, pads=window.before * 2, output_padding=extra, **settings)
        return with_shape(dx, sizes)
    uncropped = with_shape(op.ConvTranspose(dy, w, **settings), [*sizes[:2], *covered])
    return pad_or_crop(op, uncropped, window.before, sizes[2:])


@operator
def conv_weight_grad(
    op: Builder,
    x: Value,
    dy: Value,
    shape: Value,
    *,
    strides: list[int],
    dilations: list[int],
    pads: list[int],
    group: int,
) -> Value:
    """The gradient of a Conv's weight, which has `shape`: a Conv that sums over the batch."""
    filters, depth, *kernel = as_sizes(op, shape, rank(x))
    batch, _, *image = op.sizes(x)
    if batch == 0:
        return op.full(shape, 0, dtype(x))
    swap = [1, 0, *range(2, rank(x))]
    if group == 1:
        x = op.Transpose(x, perm=swap)
    else:
        x = op.reshape(x, [batch, group, depth, *image])
        x = op.Transpose(x, perm=[2, 1, 0, *range(3, rank(x))])
        x = op.reshape(x, [depth, group * batch, *image])
    dw = op.Conv(
        x, op.Transpose(dy, perm=swap), strides=dilations, dilations=strides, pads=pads, group=group
    )
    # If the stride skipped the end of the input, this Conv's result is larger than the kernel.
    dw = op.Slice(dw, [0] * len(kernel), kernel, list(range(2, rank(x))))
    return with_shape(op.Transpose(dw, perm=swap), [filters, depth, *kernel])
