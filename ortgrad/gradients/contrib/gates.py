"""Bodies for gated activations. The Gelu family's templates are in `gradients/activations.py`."""

from __future__ import annotations

from onnx_ir import Value

from ortgrad.gradients.contrib.bodies import fused, refuse
from ortgrad.graph.builder import Builder
from ortgrad.ops.activations import silu


def halves(op: Builder, x: Value) -> tuple[Value, Value]:
    half = op.size(x, -1) // 2
    return op.Split(x, [half, half], axis=-1, _outputs=2)


def swiglu(
    op: Builder, gate: Value, up: Value, alpha: float, beta: float, limit: float | None
) -> Value:
    if limit is not None:
        gate, up = op.Clip(gate, None, limit), op.Clip(up, -limit, limit)
    return gate * op.Sigmoid(gate * alpha) * (up + beta)


@fused("BiasSplitGelu", wide=True)
def bias_split_gelu(op: Builder, x: Value, bias: Value) -> Value:
    left, right = halves(op, op.like(x + bias, x))
    return left * op.Gelu(right)


@fused("GatedAdd")
def gated_add(
    op: Builder, x: Value, y: Value, gate: Value, gate_weight: Value | None = None
) -> Value:
    refuse(gate_weight=gate_weight)
    return op.like(x + y * gate, x)


@fused("ScaledSiLU", wide=True)
def scaled_silu(op: Builder, x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    return silu(op, op.like(x * op.cast_like(scale or alpha, x), x))
