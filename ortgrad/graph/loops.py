"""Writing Loop and Scan nodes from Python functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType, Graph, Value

from ortgrad.graph.arithmetic import building
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import as_tuple
from ortgrad.graph.inference import set_partial_shape
from ortgrad.graph.partial_shapes import PartialShape, is_sequence, partial_shape, unstacked
from ortgrad.graph.values import tensor
from ortgrad.graph.walk import fresh_name


def body_input(like: Value, shape: PartialShape) -> Value:
    """Make an input for a subgraph, with the type of `like`."""
    kind = ir.TensorType(like.type.dtype) if type(like.type) is ir.TensorType else like.type
    value = Value(name=fresh_name("input"), type=kind)
    set_partial_shape(value, shape)
    return value


def counters() -> list[Value]:
    """Make the first two inputs of a Loop's body: the iteration number and the condition."""
    return [tensor(fresh_name("input"), kind, []) for kind in (DataType.INT64, DataType.BOOL)]


def initializers(op: Builder, body: Graph) -> dict[Value, Value]:
    """Map each of the body's initializers to a new constant, for a copy of its nodes to read."""
    pairs = ((value, value.const_value) for value in body.initializers.values())
    return {value: op.const(data.numpy()) for value, data in pairs if data is not None}


def repeat(
    op: Builder, trips: Value, states: Sequence[Value], step: Callable[..., Any]
) -> tuple[Value, ...]:
    """Emit a Loop of `step(op, trip, *states)`, which returns the next states, then scan outputs.

    A state that is a tensor must keep its shape.
    """
    trip, condition = counters()
    carried = [body_input(x, None if is_sequence(x) else partial_shape(x)) for x in states]
    inner = op.subgraph([trip, condition, *carried])
    with building(inner):
        results = as_tuple(step(inner, trip, *carried))
    body = inner.finish(condition, *results)
    return as_tuple(op.Loop(trips, True, *states, body=body, _outputs=len(results)))


def scan(
    op: Builder,
    states: Sequence[Value],
    series: Sequence[Value],
    step: Callable[..., Any],
    *,
    reverse: bool = False,
) -> tuple[Value, ...]:
    """Emit a Scan of `step(op, *states, *items)`, which returns the next states, then outputs.

    The outputs are stacked. With `reverse`, the series are read and the stacks written backwards.
    """
    carried = [body_input(x, partial_shape(x)) for x in states]
    items = [body_input(x, unstacked(partial_shape(x), 0)) for x in series]
    inner = op.subgraph([*carried, *items])
    with building(inner):
        results = step(inner, *carried, *items)
    outputs = op.Scan(
        *states,
        *series,
        body=inner.finish(*results),
        num_scan_inputs=len(series),
        scan_input_directions=[1] * len(series) if reverse else None,
        scan_output_directions=[1] * (len(results) - len(states)) if reverse else None,
        _outputs=len(results),
    )
    return as_tuple(outputs)
