"""Giving a graph float32 inputs and outputs in place of half-precision ones."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from onnx_ir import DataType, Graph, TensorType, Value

from ortgrad.export.folder.layout import NEXT
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import HALF, dtype
from ortgrad.passes.half import is_half


def hold_in_float32(graph: Graph, names: Iterable[str | None]) -> bool:
    """Make these inputs and outputs float32, with each `<name>.next`, if they are half precision.

    The nodes still compute in their original types. Returns whether anything changed.
    """
    chosen, op = set(names), Builder(graph)
    chosen |= {f"{name}{NEXT}" for name in chosen}
    half_inputs, half_outputs = (
        [x for x in values if x.name in chosen and is_half(x)]
        for values in (graph.inputs, graph.outputs)
    )
    for x in half_inputs:
        uses, narrow = list(x.uses()), dtype(x)
        x.type = TensorType(DataType.FLOAT)
        if uses:
            cast = op.Cast(x, to=narrow).producer()
            graph.insert_before(graph[0], cast)
            for node, position in uses:
                node.replace_input_with(position, cast.outputs[0])
    for y in filter(is_half, half_outputs):
        graph.outputs[graph.outputs.index(y)] = wide = op.Cast(y, to=DataType.FLOAT)
        wide.name, y.name, wide.shape = y.name, walk.fresh_name("narrow"), y.shape
    return bool(half_inputs or half_outputs)


def without_bfloat16(graph: Graph) -> bool:
    """Make bfloat16 inputs and outputs float32, since NumPy and JavaScript have no bfloat16."""
    interface = (x for x in (*graph.inputs, *graph.outputs) if not x.is_initializer())
    return hold_in_float32(graph, [x.name for x in interface if x.dtype == DataType.BFLOAT16])


def widened(data: np.ndarray) -> np.ndarray:
    return data.astype(np.float32) if DataType.from_numpy(data.dtype) in HALF else data


def narrow_again(x: Value) -> None:
    """Restore the original type of an input that `hold_in_float32` widened."""
    kinds = {node.outputs[0].dtype if node.op_type == "Cast" else None for node, _ in x.uses()}
    if len(kinds) == 1 and (kind := kinds.pop()) in HALF and not x.is_graph_output():
        x.type = TensorType(kind)
