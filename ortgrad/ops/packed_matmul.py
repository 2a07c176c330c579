"""Unpacking the weights of MatMulNBits and MatMulBnb4, as a matrix of N rows and K columns."""

from __future__ import annotations

from onnx_ir import DataType, Node, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import attribute, dims, dtype, inputs, is_float
from ortgrad.ops.norms import widen

# The values of the sixteen codes in bitsandbytes' FP4 and NF4 formats.
_FP4 = [sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
]  # fmt: skip


@formula
def nbits_weights(op: Builder, node: Node, scales: Value) -> Value:
    """The float weights of a MatMulNBits node, with `scales` in place of its own."""
    _, packed, _, zero_points, groups = inputs(node, 5)
    n, k, block = (attribute(node, name) for name in ("N", "K", "block_size"))
    bits, blocks = attribute(node, "bits", 4), -(-k // block)
    if attribute(node, "weight_prepacked") or bits not in (2, 4, 8) or 0 in dims(packed):
        raise UnsupportedError("only weights of 2, 4 or 8 bits in the plain layout can be unpacked")
    if groups is not None and zero_points is not None:
        raise UnsupportedError("ONNX Runtime's kernel ignores the zero points when given g_idx")
    shifts, middle = list(range(0, 8, bits)), 2 ** (bits - 1)
    codes = _codes(op, packed, shifts, n)
    if groups is not None:
        column_scales = op.Gather(
            op.reshape(scales, [n, blocks]), _first_columns(op, groups, k), axis=1
        )
        return (op.cast_like(_first_columns(op, codes, k), scales) - middle) * column_scales
    codes = op.reshape(codes, [n * blocks, block])
    wide = widen(op, op.reshape(scales, [n * blocks]))
    if zero_points is not None and is_float(zero_points):
        levels = op.cast_like(codes, wide) - widen(op, op.reshape(zero_points, [n * blocks, 1]))
        weights = levels * op.Unsqueeze(wide, [1])
    else:  # A single node produces the floats, so memory holds only one copy.
        if zero_points is None:
            zeros = op.full([n * blocks], middle, DataType.UINT8)
        else:
            zeros = op.reshape(
                _first_columns(op, _codes(op, zero_points, shifts, n), blocks), [n * blocks]
            )
        weights = op.DequantizeLinear(codes, wide, zeros, axis=0)
    return op.cast_like(_first_columns(op, op.reshape(weights, [n, blocks * block]), k), scales)


@formula
def bnb4_weights(op: Builder, node: Node, absmax: Value) -> Value:
    """The float weights of a MatMulBnb4 node, with `absmax` in place of its own."""
    n, k, block = (attribute(node, name) for name in ("N", "K", "block_size"))
    if not attribute(node, "transB", 1):
        raise UnsupportedError("ONNX Runtime's CPU kernel computes transB=0 wrongly")
    blocks = -(-n * k // block)
    table = op.const(_NF4 if attribute(node, "quant_type") else _FP4, dtype(absmax))
    codes = _first_columns(op, _codes(op, inputs(node)[1], [4, 0], 1), n * k)
    if padding := blocks * block - n * k:
        codes = op.Pad(codes, [0, 0, 0, padding])
    levels = op.Gather(table, op.cast(op.reshape(codes, [blocks, block]), DataType.INT32))
    weights = op.reshape(levels * op.reshape(absmax, [blocks, 1]), [1, blocks * block])
    return op.reshape(_first_columns(op, weights, n * k), [n, k])


def _codes(op: Builder, packed: Value, shifts: list[int], rows: int) -> Value:
    """Unpack bytes into a matrix of codes. `shifts` holds each code's bit offset in its byte."""
    count = op.numel(packed)
    if len(shifts) > 1:  # Broadcasting a byte over the shifts takes five times as long.
        flat, mask = op.reshape(packed, [1, count]), 2 ** (8 // len(shifts)) - 1
        fields = [op.BitShift(flat, by, direction="RIGHT") if by else flat for by in shifts]
        packed = op.Transpose(op.BitwiseAnd(op.Concat(*fields, axis=0), mask), perm=[1, 0])
    return op.reshape(packed, [rows, count * len(shifts) // rows])


def _first_columns(op: Builder, x: Value, count: int) -> Value:
    return x if dims(x)[-1] == count else op.Slice(x, [0], [count], [-1])
