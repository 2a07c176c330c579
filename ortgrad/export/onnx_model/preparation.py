"""Making someone's model ready for the sweep, and the result ready for a file."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortgrad.autodiff.registry import has_template
from ortgrad.errors import OrtgradError
from ortgrad.export.onnx_model.ranks import settle_ranks
from ortgrad.export.onnx_model.scikit_learn import spell_out, unzip_maps
from ortgrad.export.onnx_model.stored_tensors import all_values, own_values, record_names
from ortgrad.gradients.straight_through import pass_straight_through, remove_rounding
from ortgrad.graph import inference, notes, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import IR_VERSION, is_float
from ortgrad.passes.convert import OLDEST_OPSET, converted
from ortgrad.passes.guard import guard_softmax
from ortgrad.passes.narrow_floats import narrow_operators
from ortgrad.targets import portable

Shapes = Mapping[str | None, ir.Shape | None]


def prepared(model: ir.Model) -> ir.Model:
    """The model in an opset that the templates know, with shapes, and without plain functions."""
    _check_data(model)
    known = {value.name for value in all_values(model.graph)}
    unzip_maps(model.graph)
    model = _converted(model)
    record_names(model.graph, known)
    inlined(model)
    if model.functions:
        inference.declare_function_results(model)
    inference.infer_graph(model.graph)
    pass_straight_through(Builder(model.graph))
    spell_out(model.graph)
    settle_ranks(model.graph)
    notes.NARROW_OPERATORS.set(model, narrow_operators(model.graph))
    guard_softmax(Builder(model.graph))
    for node in model.graph.all_nodes():  # The model's own results must not change.
        notes.PLAIN_SUM.set(node, True)
    return model


def inlined(model: ir.Model) -> ir.Model:
    """Write out the local functions, but for those that have a gradient template of their own."""
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            node.version = body.opset_imports.get(node.domain)
    if model.functions:
        InlinePass(lambda function: not has_template(function.domain, function.name))(model)
    return model


def standardize(model: ir.Model) -> None:
    """Leave, of a prepared model and its gradients, only what runs wherever the model ran."""
    InlinePass()(model)
    portable.FromModel(notes.NARROW_OPERATORS.of(model)).lower(model.graph)
    used = {"", *(node.domain for node in model.graph.all_nodes())}
    for domain in model.opset_imports.keys() - used:
        del model.opset_imports[domain]


def unrounded(model: ir.Model) -> ir.Model | None:
    """A copy that clips where the model quantises, but does not round. None if it never does."""
    declared, copy = interface_shapes(model.graph), prepared(model.clone())
    if not remove_rounding(copy.graph):
        return None
    standardize(copy)
    tidy(copy, declared)
    return copy


def _check_data(model: ir.Model) -> None:
    """Weights are never read, but integers may be sizes."""
    for value in model.graph.initializers.values():
        data = value.const_value
        elsewhere = isinstance(data, ir.ExternalTensor) and not os.path.isfile(data.path)
        if elsewhere and not is_float(value):
            raise OrtgradError(
                f"The external data of {value.name!r} is missing. Read the model with "
                "onnx_ir.load, or with onnx.load and load_external_data=True."
            )


def _converted(model: ir.Model) -> ir.Model:
    """ONNX's converter takes no model over 2 GiB, so large weights go round it as inputs."""
    if model.opset_imports.get("", OLDEST_OPSET) >= OLDEST_OPSET:
        return model
    graph = model.graph
    weights = {
        name: value.const_value
        for name, value in graph.initializers.items()
        if value.const_value is not None and value.const_value.nbytes > 1024
    }
    inputs = {value.name for value in graph.inputs}
    for name in weights:
        value = graph.initializers.pop(name)
        value.const_value = None
        if name not in inputs:
            graph.inputs.append(value)
    model = converted(model)
    for value in [value for value in model.graph.inputs if value.name in weights]:
        if value.name not in inputs:
            model.graph.inputs.remove(value)
        value.const_value = weights[str(value.name)]
        model.graph.register_initializer(value)
    return model


def interface_shapes(graph: ir.Graph) -> dict[str | None, ir.Shape | None]:
    return {value.name: value.shape for value in (*graph.inputs, *graph.outputs)}


def static_shape(shape: ir.Shape | None) -> ir.Shape | None:
    return None if shape is None else ir.Shape([d if isinstance(d, int) else None for d in shape])


def tidy(model: ir.Model, declared: Shapes) -> None:
    """Give the interface its declared shapes, and what is new repeatable names."""
    interface = {*model.graph.inputs, *model.graph.outputs}
    graphs = list(walk.all_graphs(model.graph))
    values = [value for graph in graphs for value in dict.fromkeys(own_values(graph))]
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
