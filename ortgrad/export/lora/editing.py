"""Changing a few nodes of a model, and leaving the rest as they were written."""

from __future__ import annotations

import itertools

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType, Graph, Node, Value

from ortgrad.errors import OrtgradError
from ortgrad.export.onnx_model import preparation
from ortgrad.export.onnx_model.serialization import Model, in_type_of
from ortgrad.export.onnx_model.stored_tensors import all_values, record_names, stored_tensors
from ortgrad.export.onnx_model.validation import valid_copy
from ortgrad.graph import notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.values import source, tensor


class Edit:
    """A copy of a model to change. It keeps the original's opset and names."""

    def __init__(self, given: onnx.ModelProto | ir.Model) -> None:
        self.model = preparation.inline_functions(valid_copy(given))
        self.graph = self.model.graph
        record_names(self.graph)
        self._original_nodes = set(self.graph.all_nodes())
        self._used_tensors = [
            value for value in stored_tensors(self.graph).values() if value.uses()
        ]

    def result(self, given: Model) -> Model:
        """Remove what the edit left unused, and return the model in the type of `given`."""
        graph, model = self.graph, self.model
        walk.prune(graph)
        for value in self._used_tensors:
            if value.is_initializer() and not (value.uses() or value.is_graph_output()):
                _drop(value)
        if model.ir_version < 4:  # Before IR version 4, every initializer had to be an input.
            model.ir_version = 4
            for value in [value for value in graph.inputs if value.is_initializer()]:
                graph.inputs.remove(value)
        self._name_new_nodes()
        return in_type_of(given, model)

    def _name_new_nodes(self) -> None:
        nodes, values = list(self.graph.all_nodes()), all_values(self.graph)
        taken = {node.name for node in nodes} | {value.name for value in values}
        names = (name for n in itertools.count() if (name := f"lora/{n}") not in taken)
        for node in nodes:
            if node not in self._original_nodes:
                node.name, node.version = next(names), None
                self._write_in_own_opset(node)
            for value in node.outputs:
                if not notes.NAME.of(value) and value.name:
                    value.name, value.type, value.shape = next(names), None, None

    def _write_in_own_opset(self, node: Node) -> None:
        imports = self.model.opset_imports
        if imports[""] < 14:
            node.attributes.pop("allowzero", None)
        if imports[""] < 13 and node.op_type == "DequantizeLinear" and "axis" in node.attributes:
            node.domain = MICROSOFT
        imports.setdefault(node.domain, 1)


def builder_after(node: Node) -> Builder:
    assert node.graph is not None
    op = Builder(node.graph)
    op.cursor, op.source = node, source(node)
    return op


def replace(old: Value, new: Value) -> None:
    """Give `new` the name and the consumers of `old`, except the node that produces `new`."""
    for node, position in old.uses():
        if node is not new.producer():
            node.replace_input_with(position, new)
    assert old.graph is not None
    for position, value in enumerate(old.graph.outputs):
        if value is old:
            old.graph.outputs[position] = new
    new.name, new.type, new.shape = old.name, old.type, old.shape
    notes.NAME.set(new, notes.NAME.of(old))
    old.name = walk.fresh_name("base")
    notes.NAME.set(old, None)


def rewire(op: Builder, node: Node, position: int, new: Value) -> None:
    """Set the node's input to `new`, and move the node after the nodes that `op` has just added."""
    node.replace_input_with(position, new)
    op.graph.remove(node)
    op.place(node)


def initializer(graph: Graph, name: str, data: np.ndarray) -> Value:
    if name in graph.initializers:
        raise OrtgradError(f"The name {name!r} would stand for two values. Rename the model's.")
    value = tensor(name, DataType.from_numpy(data.dtype), data.shape)
    value.const_value = ir.tensor(data)
    notes.NAME.set(value, name)
    graph.register_initializer(value)
    return value


def free_name(graph: Graph, stem: str) -> str:
    names = (f"{stem}.{n}" if n else stem for n in itertools.count())
    return next(name for name in names if name not in graph.initializers)


def _drop(value: Value) -> None:
    assert value.graph is not None
    graph = value.graph
    if value.is_graph_input():
        graph.inputs.remove(value)
    del graph.initializers[str(value.name)]
