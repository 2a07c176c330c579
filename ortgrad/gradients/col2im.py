"""The gradient of Col2Im, which is im2col: it cuts an image into blocks."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import dims, inputs
from ortgrad.graph.windows import as_sizes, declared_window, with_shape


@register_gradient("Col2Im")
def col2im(op: Builder, node: Node, dy: Value) -> Gradients:
    x, image_shape, block_shape = inputs(node)
    count = dims(image_shape)[0]
    if not isinstance(count, int):
        raise UnsupportedError("the number of image axes is not known until run time")
    window = declared_window(node, as_sizes(op, block_shape, count))
    axes = zip(as_sizes(op, image_shape, count), window.before, window.after, strict=True)
    padded = [size + before + after for size, before, after in axes]
    blocks = op.Pad(dy, [0, 0, *window.before, 0, 0, *window.after])
    blocks = with_shape(blocks, [op.size(x, 0), op.size(dy, 1), *padded])
    for axis, extent in reversed(list(enumerate(window.covered([1] * count)))):
        windows = (padded[axis] - extent) // window.strides[axis] + 1
        blocks = op.Gather(blocks, window.unpadded().positions(op, axis, windows), axis=axis + 2)
    end = 2 + 2 * count
    kernel_first = op.Transpose(blocks, perm=[0, 1, *range(3, end, 2), *range(2, end, 2)])
    return op.reshape_like(kernel_first, x)
