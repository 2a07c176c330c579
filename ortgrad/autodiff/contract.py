"""Calling a template: checking what it returns, and undoing the node's broadcasting."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import DataType, Node, Value

from ortgrad.autodiff.registry import Template
from ortgrad.errors import OrtgradError, UnsupportedError
from ortgrad.graph.arithmetic import building
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple
from ortgrad.graph.inference import BROADCASTING
from ortgrad.graph.partial_shapes import is_sequence, is_tensor
from ortgrad.graph.values import describe, operator_name, source
from ortgrad.graph.walk import captures

# Any other standard operator's gradient has its input's shape, even where inference cannot tell.
_MAY_BROADCAST = BROADCASTING | {
    "Attention", "Einsum", "Expand", "Gemm", "LayerNormalization", "MatMul", "PRelu",
    "RMSNormalization",
}  # fmt: skip


def checked_gradients(
    op: Builder, node: Node, template: Template, cotangents: Sequence[Value | None]
) -> list[tuple[Value, Value]]:
    """Call the template, and pair each wanted operand with a gradient of its type and shape.

    The outer values that a node's subgraphs capture count as further operands.
    """
    name = getattr(template, "__name__", repr(template))
    subject = f"The gradient template {name} for {operator_name(node)}"
    operands = [*node.inputs, *captures(node)]
    try:
        with building(op):
            gradients = as_tuple(template(op, node, *cotangents))
    except UnsupportedError as error:
        error.source = error.source or source(node)
        raise
    except Exception as error:
        raise OrtgradError(f"{subject} failed on {source(node)}: {error}") from error
    if any(gradient is not None for gradient in gradients[len(operands) :]):
        raise OrtgradError(
            f"{subject} must return one gradient for each input: "
            f"expected {len(operands)}, got {len(gradients)}."
        )
    result = []
    for position, (x, gradient) in enumerate(zip(operands, gradients, strict=False)):
        if gradient is None or x is None or not op.wants(x):
            continue
        if not isinstance(gradient, Value) or not _fits(gradient, x):
            raise OrtgradError(
                f"{subject} must give input {position} None, or a value of the input's type and "
                f"of a shape that it broadcasts to: expected {describe(x)}, got "
                f"{describe(gradient) if isinstance(gradient, Value) else repr(gradient)}."
            )
        may_broadcast = len(operands) > 1 and (bool(node.domain) or node.op_type in _MAY_BROADCAST)
        result.append((x, sum_to(op, gradient, x, trusted=not (may_broadcast and is_tensor(x)))))
    return result


def _fits(gradient: Value, x: Value) -> bool:
    if x.type is not None and gradient.type is not None and is_sequence(gradient) != is_sequence(x):
        return False
    if gradient.dtype is not None and x.dtype is not None and gradient.dtype != x.dtype:
        return False
    if gradient.shape is None or x.shape is None:
        return True
    return len(gradient.shape) >= len(x.shape) and not any(
        isinstance(have, int) and isinstance(want, int) and want not in (1, have)
        for have, want in zip(gradient.shape[::-1], x.shape[::-1], strict=False)
    )


def sum_to(op: Builder, gradient: Value, x: Value, *, trusted: bool = False) -> Value:
    """Sum over the axes along which `x` was broadcast.

    With `trusted`, dimensions that cannot be compared are taken as equal.
    """
    if gradient.shape is None or x.shape is None:
        return op.like(gradient, x) if trusted else _sum_at_run_time(op, gradient, x)
    extra = len(gradient.shape) - len(x.shape)
    axes = list(range(extra))
    for axis, (have, want) in enumerate(zip(gradient.shape[extra:], x.shape, strict=True), extra):
        if have != want and want == 1:
            axes.append(axis)
        elif have != want and not isinstance(want, int) and not trusted:
            return _sum_at_run_time(op, gradient, x)
    if axes:
        gradient = op.ReduceSum(gradient, axes, keepdims=not extra)
    return op.reshape_like(gradient, x) if axes else op.like(gradient, x)


def _sum_at_run_time(op: Builder, gradient: Value, x: Value) -> Value:
    """Sum over the broadcast axes, which are found at run time.

    A leading axis is added so that the list of axes is never empty. Given no axes and an empty
    tensor, ReduceSum in ONNX Runtime 1.22 to 1.24 ignores `noop_with_empty_axes`.
    """
    shape, gradient = op.shape(x), op.Unsqueeze(gradient, [0])
    extra = op.Sub(op.Shape(op.shape(gradient)), op.Shape(shape))
    aligned = op.Concat(op.full(extra, 1, DataType.INT64), shape, axis=0)
    axes = op.Reshape(op.NonZero(op.Equal(aligned, 1)), [-1])
    return op.reshape_like(op.ReduceSum(gradient, axes), x)
