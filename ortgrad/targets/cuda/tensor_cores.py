"""Letting ONNX Runtime's convolutions use tensor cores.

ONNX Runtime 1.25 has one TF32 switch for a whole graph. With it off, no convolution of any type
gets tensor cores. By default, PyTorch allows TF32 for convolutions and forbids it for other
products.
"""

from __future__ import annotations

import math
from typing import Any

from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import INT64_MAX, attribute, attributes, dims, inputs, is_float, rank
from ortgrad.graph.windows import declared_window, with_shape
from ortgrad.passes.split import estimated_size
from ortgrad.passes.widening import widen_values
from ortgrad.runtime.lowered import is_convolution, product_kind

# How much slower float64 is than float32, on the GPUs where it is slowest.
_SLOWDOWN = 64
# This many multiplications take only tens of microseconds, even on those GPUs.
_FEW = 2**22


def keep_tensor_cores(graph: Graph) -> None:
    """Compute small float32 products, such as a classifier's, in float64, so TF32 can stay on."""
    nodes = [node for node in graph.all_nodes() if product_kind(node)]
    convolutions = list(filter(is_convolution, nodes))
    products = [node for node in nodes if product_kind(node) == "matmul"]
    plain = all(node.op_type in ("FusedMatMul", "Gemm", "MatMul") for node in products)
    if not (convolutions and plain):
        return
    shapes: list[Any] = [x.shape for node in products for x in (*inputs(node, 2), *node.outputs)]
    if None in shapes:
        return
    work, static = sum(map(_work, products)), all(shape.is_static() for shape in shapes)
    if work * _SLOWDOWN <= sum(map(_work, convolutions)) or (static and work <= _FEW):
        for node in products:
            rewrite(Builder(node.graph), node, _in_float64)  # type: ignore[arg-type]


def _work(node: Node) -> int:
    """The number of multiplications, with a guess for each size that varies."""

    def sizes(x: Value) -> list[int]:
        return list(map(estimated_size, x.shape or (0,)))

    (a, b), y = map(sizes, inputs(node, 2)), sizes(node.outputs[0])
    if is_convolution(node):
        return math.prod(y if node.op_type == "Conv" else a) * math.prod(b[1:])
    return math.prod(y) * a[-2 if attribute(node, "transA") else -1]


def _in_float64(op: Builder, node: Node) -> list[Value]:
    return widen_values(op, node, is_float, DataType.DOUBLE)


def conv(op: Builder, node: Node) -> Any:
    """In bfloat16, add the bias separately as eager does, so that cuDNN does only the product."""
    x, w, bias = inputs(node, 3)
    if bias is None or x.dtype != DataType.BFLOAT16 or x.shape is None:
        return None
    y = op.like(op.Conv(x, w, **attributes(node)), node.outputs[0])
    return y + op.reshape(bias, [op.size(bias, 0), *[1] * (rank(x) - 2)])


def conv_transpose(op: Builder, node: Node) -> Any:
    """In bfloat16, which has no kernel, a stride of 1 allows a Conv with flipped weights."""
    x, w, bias = inputs(node, 3)
    explicit = attribute(node, "auto_pad", "NOTSET") == "NOTSET"
    if x.dtype != DataType.BFLOAT16 or w.shape is None or not (explicit and w.shape.is_static()):
        return None
    (channels, per_group, *kernel), group = w.shape.numpy(), attribute(node, "group", 1)
    window = declared_window(node, kernel)
    reach = [extent - 1 for extent in window.covered([1] * len(kernel))]
    pads: list[Any] = [most - pad for most, pad in zip(reach * 2, window.pads, strict=True)]
    grows = attribute(node, "output_shape") or any(attribute(node, "output_padding", ()))
    if grows or set(window.strides) != {1} or min(pads) < 0:
        return None
    axes = list(range(2, len(dims(w))))
    back = [-1] * len(axes)
    w = with_shape(
        op.Slice(w, back, [-INT64_MAX] * len(axes), axes, back), [channels, per_group, *kernel]
    )
    w = op.reshape(w, [group, channels // group, per_group, math.prod(kernel)])
    w = op.reshape(
        op.Transpose(w, perm=[0, 2, 1, 3]), [group * per_group, channels // group, *kernel]
    )
    return op.Conv(x, w, bias, pads=pads, dilations=window.dilations, group=group)
