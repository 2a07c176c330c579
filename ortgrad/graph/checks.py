"""Run-time assertions, written in standard operators."""

from __future__ import annotations

from onnx_ir import DataType, Value

from ortgrad.graph.arithmetic import formula
from ortgrad.graph.builder import Builder


@formula
def require(op: Builder, x: Value, holds: Value, needs: str = "") -> Value:
    """Return `x`, but fail the run unless `holds` is all true. The error message quotes `needs`."""
    failures = op.ReduceSum(op.cast(op.Not(holds), DataType.INT64), keepdims=0)
    # Reshape checks its sizes on every provider. Gather checks its indices only on the CPU.
    checked = op.Reshape(op.const([0]), op.Add(failures, [1]))
    if needs:
        checked.producer().name = f"needs {needs} ({checked.producer().name})"  # Names are unique.
    return x + op.cast_like(op.ReduceSum(checked, keepdims=0), x)
