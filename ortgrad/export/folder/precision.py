"""Holding a graph's half-precision inputs and outputs in float32."""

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
    """Widen these inputs and outputs, and each `<name>.next`. Tells whether any was half precision.

    The nodes still compute in their own types.
    """
    chosen, op = set(names), Builder(graph)
    chosen |= {f"{name}{NEXT}" for name in chosen}
    given, results = (
        [x for x in ends if x.name in chosen and is_half(x)]
        for ends in (graph.inputs, graph.outputs)
    )
    for x in given:
        readers, narrow = list(x.uses()), dtype(x)
        x.type = TensorType(DataType.FLOAT)
        if readers:
            cast = op.Cast(x, to=narrow).producer()
            graph.insert_before(graph[0], cast)
            for node, position in readers:
                node.replace_input_with(position, cast.outputs[0])
    for y in filter(is_half, results):
        graph.outputs[graph.outputs.index(y)] = wide = op.Cast(y, to=DataType.FLOAT)
        wide.name, y.name, wide.shape = y.name, walk.fresh_name("narrow"), y.shape
    return bool(given or results)


def without_bfloat16(graph: Graph) -> bool:
    """NumPy and JavaScript have no such type, so no host of theirs could feed it or take it."""
    ends = (x for x in (*graph.inputs, *graph.outputs) if not x.is_initializer())
    return hold_in_float32(graph, [x.name for x in ends if x.dtype == DataType.BFLOAT16])


def widened(data: np.ndarray) -> np.ndarray:
    return data.astype(np.float32) if DataType.from_numpy(data.dtype) in HALF else data


def narrow_again(x: Value) -> None:
    """Give an input that `hold_in_float32` widened its own type back."""
    kinds = {node.outputs[0].dtype if node.op_type == "Cast" else None for node, _ in x.uses()}
    if len(kinds) == 1 and (kind := kinds.pop()) in HALF and not x.is_graph_output():
        x.type = TensorType(kind)
