"""Making a model ready for a file: standard operators, declared shapes and repeatable names."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortgrad.export.onnx_model.stored_tensors import defined_values
from ortgrad.graph import notes, walk
from ortgrad.graph.values import IR_VERSION
from ortgrad.targets import portable

Shapes = Mapping[str | None, ir.Shape | None]


def standardize(model: ir.Model) -> None:
    """Lower a prepared model and its gradients to operators that run wherever the original did."""
    InlinePass()(model)
    portable.FromModel(notes.NARROW_OPERATORS.of(model)).lower(model.graph)
    used = {"", *(node.domain for node in model.graph.all_nodes())}
    for domain in model.opset_imports.keys() - used:
        del model.opset_imports[domain]


def interface_shapes(graph: ir.Graph) -> dict[str | None, ir.Shape | None]:
    return {value.name: value.shape for value in (*graph.inputs, *graph.outputs)}


def static_shape(shape: ir.Shape | None) -> ir.Shape | None:
    """The shape with every symbolic dimension made unknown."""
    return None if shape is None else ir.Shape([d if isinstance(d, int) else None for d in shape])


def finalize(model: ir.Model, declared: Shapes) -> None:
    """Restore the declared shapes of inputs and outputs, and renumber the generated names.

    Generated names come from a counter for the whole process, so they would differ between exports.
    """
    interface = {*model.graph.inputs, *model.graph.outputs}
    graphs = list(walk.all_graphs(model.graph))
    values = [value for graph in graphs for value in dict.fromkeys(defined_values(graph))]
    taken = {value.name for value in values if value.is_initializer() or value in interface}
    numbers = (n for n in itertools.count() if f"{walk.PREFIX}{n}" not in taken)
    for value in values:
        shape = declared.get(value.name) if value in interface else None
        value.shape = static_shape(value.shape) if shape is None else shape
        if value.type is None:  # ONNX has no way to write a shape without a type.
            value.shape = None
        if str(value.name).startswith(walk.PREFIX) and value.name not in taken:
            value.name = f"{walk.PREFIX}{next(numbers)}"
    for node in (node for graph in graphs for node in graph):
        if not node.name or node.name.startswith(walk.PREFIX):
            node.name = f"{walk.PREFIX}{node.op_type}.{next(numbers)}"
    for graph in (graph for graph in graphs if str(graph.name).startswith(walk.PREFIX)):
        graph.name = f"{str(graph.name).rpartition('_')[0]}_{next(numbers)}"
    model.ir_version = max(model.ir_version, IR_VERSION)
