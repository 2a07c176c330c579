"""Making someone's model ready for the sweep, and the result ready for a file."""

from __future__ import annotations

import os

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortgrad.autodiff.registry import has_template
from ortgrad.errors import OrtgradError
from ortgrad.export.onnx_model.finishing import interface_shapes, standardize, tidy
from ortgrad.export.onnx_model.ranks import settle_ranks
from ortgrad.export.onnx_model.scikit_learn import spell_out, unzip_maps
from ortgrad.export.onnx_model.stored_tensors import all_values, record_names
from ortgrad.gradients.straight_through import pass_straight_through, remove_rounding
from ortgrad.graph import inference, notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import is_float
from ortgrad.passes.convert import OLDEST_OPSET, converted
from ortgrad.passes.guard import guard_softmax
from ortgrad.passes.narrow_floats import narrow_operators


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
