"""Products with weights that are packed into a few bits each. Backward unpacks them again."""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Node, Shape, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.errors import UnsupportedError
from ortgrad.gradients.matmul import as_rows, transposed
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.shape_rules import shape_rule
from ortgrad.graph.values import attribute, dims, dtype, inputs, is_float
from ortgrad.ops.indexing import index_add

# What the sixteen codes of bitsandbytes' FP4 and NF4 formats stand for.
_FP4 = [sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
]  # fmt: skip


@register_gradient("MatMulNBits", MICROSOFT)
def matmul_nbits(op: Builder, node: Node, dy: Value) -> Gradients:
    a, packed, given_scales, zero_points, groups, bias = inputs(node, 6)
    n, k, block = (attribute(node, name) for name in ("N", "K", "block_size"))
    bits, blocks = attribute(node, "bits", 4), -(-k // block)
    if attribute(node, "weight_prepacked") or bits not in (2, 4, 8) or 0 in dims(packed):
        raise UnsupportedError("only weights of 2, 4 or 8 bits in the plain layout can be unpacked")
    if groups is not None and zero_points is not None:
        raise UnsupportedError("ONNX Runtime's kernel ignores the zero points when given g_idx")
    groups = op.Div(op.arange(k), block) if groups is None else op.Slice(groups, [0], [k])

    def unpacked(data: Value, count: int) -> Value:
        codes = _codes(op, op.Reshape(data, [n, -1]), list(range(0, 8, bits)), count)
        return op.cast_like(codes, dy)

    def each_weight(per_block: Value) -> Value:
        return op.Gather(op.reshape(per_block, [n, blocks]), groups, axis=1)

    def each_block(per_weight: Value, like: Value) -> Value:
        return op.reshape_like(index_add(op, per_weight, groups, [n, blocks], 1), like)

    zero: Any = 2 ** (bits - 1)
    if zero_points is not None:
        zero = each_weight(zero_points if is_float(zero_points) else unpacked(zero_points, blocks))
    levels, scales = op.Sub(unpacked(packed, k), zero), each_weight(given_scales)
    d_weights = op.MatMul(transposed(op, as_rows(op, dy)), as_rows(op, a))
    d_zero = None
    if op.wants(zero_points):
        d_zero = op.Neg(each_block(op.Mul(d_weights, scales), zero_points))
    d_scales = each_block(op.Mul(d_weights, levels), given_scales)
    return op.MatMul(dy, op.Mul(levels, scales)), None, d_scales, d_zero, None, bias and dy


@register_gradient("MatMulBnb4", MICROSOFT)
def matmul_bnb4(op: Builder, node: Node, dy: Value) -> Gradients:
    a, packed, absmax = inputs(node)
    n, k = attribute(node, "N"), attribute(node, "K")
    if not attribute(node, "transB", 1):
        raise UnsupportedError("ONNX Runtime's CPU kernel computes transB=0 wrongly")
    table = op.const(_NF4 if attribute(node, "quant_type") else _FP4, dtype(dy))
    codes = op.reshape(_codes(op, op.Reshape(packed, [1, -1]), [4, 0], n * k), [n * k])
    levels = op.Gather(table, op.cast(codes, DataType.INT32))
    blocks = op.Div(op.arange(n * k), attribute(node, "block_size"))
    weights = op.reshape(op.Mul(levels, op.Gather(absmax, blocks)), [n, k])
    d_weights = op.reshape(op.MatMul(transposed(op, as_rows(op, dy)), as_rows(op, a)), [n * k])
    d_absmax = index_add(op, op.Mul(d_weights, levels), blocks, op.sizes(absmax), 0)
    return op.MatMul(dy, weights), None, d_absmax


@shape_rule("MatMulBnb4", MICROSOFT)
def _bnb4_shape(node: Node) -> None:
    a, y = inputs(node)[0], node.outputs[0]
    y.type = a.type
    y.shape = Shape([*dims(a)[:-1], attribute(node, "N" if attribute(node, "transB", 1) else "K")])


def _codes(op: Builder, rows: Value, shifts: list[int], count: int) -> Value:
    """The first `count` codes in each row of bytes. `shifts` says where a byte has them."""
    fields = op.BitShift(op.Unsqueeze(rows, [2]), shifts, direction="RIGHT")
    codes = op.BitwiseAnd(fields, 2 ** (8 // len(shifts)) - 1)
    return op.Slice(op.Flatten(codes, axis=1), [0], [count], [1])
