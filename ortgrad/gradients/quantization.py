"""Gradients of quantising and dequantising operators. See also `straight_through.py`."""

from __future__ import annotations

from onnx_ir import DataType, Node, Value

from ortgrad.autodiff.contract import sum_to
from ortgrad.autodiff.registry import Gradients, register_differentiable_inputs, register_gradient
from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT, optional_output, register_body
from ortgrad.graph.values import attribute, inputs, rank
from ortgrad.ops.indexing import index_add
from ortgrad.ops.norms import widen
from ortgrad.ops.quantization import QDQ_FORMS
from ortgrad.ops.routing import keep_where

register_differentiable_inputs("FakeQuant", (0,), MICROSOFT)
# The positions of each quantised operator's float inputs, other than its scales.
_FLOAT_INPUTS = {
    "DynamicQuantizeLSTM": (0, 3, 5, 6, 7), "DynamicQuantizeMatMul": (0, 4),
    "MatMulIntegerToFloat": (6,), "QAttention": (2, 8), "QuantizeLinear": (0,),
}  # fmt: skip


def straight_through(op: Builder, node: Node, *dys: Value | None) -> Gradients:
    """Refuse a cotangent for a quantised result.

    `pass_straight_through` routes gradients around these nodes, so the sweep gets here only if the
    user names such a result in `of`.
    """
    raise UnsupportedError(
        "its result is quantised, so it takes no cotangent",
        remedy="Differentiate the dequantised value.",
    )


for _domain, _name in (*QDQ_FORMS, ("", "QuantizeLinear"), (MICROSOFT, "QuantizeLinear")):
    register_gradient(_name, _domain)(straight_through)
    register_differentiable_inputs(_name, _FLOAT_INPUTS.get(_name, ()), _domain)


@register_gradient("DynamicQuantizeLinear")
def dynamic_quantize_linear(
    op: Builder, node: Node, dq: None, d_scale: Value, d_zero: None
) -> Gradients:
    """Differentiate the scale, which is `(max(x, 0) - min(x, 0)) / 255` over all of `x`."""
    x = inputs(node)[0]

    def share(end: Value) -> Value:
        at_end = op.cast_like(op.And(op.Equal(x, end), op.Not(op.Equal(end, 0))), x)
        return at_end / op.Max(op.ReduceSum(at_end, keepdims=0), 1)

    high, low = op.Max(op.ReduceMax(x, keepdims=0), 0), op.Min(op.ReduceMin(x, keepdims=0), 0)
    return (share(high) - share(low)) * (d_scale / 255)


@register_gradient("DequantizeLinear", MICROSOFT)
@register_gradient("DequantizeLinear")
def dequantize_linear(op: Builder, node: Node, dy: Value) -> Gradients:
    x, scale, zero_point = inputs(node, 3)
    if op.wants(x) or op.wants(zero_point):
        raise UnsupportedError(
            "only its scale has a gradient", remedy="Leave quantised values out of `wrt`."
        )
    axis, block, dy = attribute(node, "axis", 1), attribute(node, "block_size"), widen(op, dy)
    ones = op.expand_like(op.cast_like(1, dy), scale)
    terms = dy * op.DequantizeLinear(x, ones, zero_point, axis=axis, block_size=block or None)
    if rank(scale) == 0 or not -rank(x) <= axis < rank(x):
        d_scale = op.reshape_like(op.ReduceSum(terms, keepdims=0), scale)
    elif block:
        blocks = op.arange(op.size(x, axis)) / block
        d_scale = index_add(op, terms, blocks, op.sizes(scale), axis % rank(x))
    else:  # The scale is a vector, whose length may be 1.
        others = [other for other in range(rank(x)) if other != axis % rank(x)]
        sums = op.ReduceSum(terms, others, keepdims=0, noop_with_empty_axes=1)
        d_scale = sum_to(op, sums, scale)
    return None, op.cast_like(d_scale, scale)


@register_body("FakeQuant", MICROSOFT)
def _round_to_levels(
    op: Builder,
    x: Value,
    scale: Value,
    zero_point: Value,
    *,
    quant_min: int = 0,
    quant_max: int = 255,
) -> tuple[Value, Value]:
    scale = op.reshape(scale, [])
    zero = op.cast_like(op.cast(op.reshape(zero_point, []), DataType.INT64), x)
    level = op.Round(x / scale) + zero
    clipped = op.Clip(level, quant_min, quant_max)
    return (clipped - zero) * scale, op.Equal(level, clipped)


@register_gradient("FakeQuant", MICROSOFT)
def fake_quant(op: Builder, node: Node, dy: Value, d_mask: None = None) -> Gradients:
    """Pass the gradient through inside the range. As in PyTorch, the scale gets no gradient."""
    return keep_where(op, dy, optional_output(node, 1))
