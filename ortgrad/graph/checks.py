"""Making a run fail, in standard operators."""

from __future__ import annotations

from onnx_ir import DataType, Value

from ortgrad.graph.builder import Builder


def require(op: Builder, x: Value, holds: Value, needs: str = "") -> Value:
    """`x`, but the run fails unless the condition holds. The runtime's error quotes `needs`."""
    faults = op.ReduceSum(op.cast(op.Not(holds), DataType.INT64), keepdims=0)
    # Reshape checks its sizes on every provider. Gather checks its indices only on the CPU.
    checked = op.Reshape(op.const([0]), op.Add(faults, [1]))
    if needs:
        checked.producer().name = f"needs {needs} ({checked.producer().name})"  # Names are unique.
    return op.Add(x, op.cast_like(op.ReduceSum(checked, keepdims=0), x))
