"""Complex values as pairs of reals, along a last axis of length 2.

Arithmetic works on the two parts separately, and the simplifier removes a Pair that only feeds
Unpair. So a pair is written to memory only where it enters or leaves a graph.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_ir import Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import operator
from ortgrad.graph.values import rank


@operator
def pair(op: Builder, real: Value, imaginary: Value) -> Value:
    axis = rank(real)
    return op.Concat(op.Unsqueeze(real, [axis]), op.Unsqueeze(imaginary, [axis]), axis=axis)


@operator
def unpair(op: Builder, z: Value) -> list[Value]:
    return [op.Gather(z, part, axis=rank(z) - 1) for part in range(2)]


def each_part(op: Builder, function: Callable[..., Value], *operands: Value) -> Value:
    """Apply `function` to the real parts and to the imaginary parts, and pair the results."""
    return pair(op, *map(function, *(unpair(op, z) for z in operands)))


def conjugate(op: Builder, z: Value) -> Value:
    real, imaginary = unpair(op, z)
    return pair(op, real, op.Neg(imaginary))
