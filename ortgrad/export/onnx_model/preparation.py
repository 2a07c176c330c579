"""Preparing a user's ONNX model for differentiation."""

from __future__ import annotations

import os

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortgrad.autodiff.registry import has_template
from ortgrad.autodiff.sweep import backward
from ortgrad.errors import OrtgradError, UnsupportedError
from ortgrad.export.onnx_model import squeezes
from ortgrad.export.onnx_model.finishing import finalize, interface_shapes, standardize
from ortgrad.export.onnx_model.ranks import infer_ranks
from ortgrad.export.onnx_model.scikit_learn import expand_linear_models, remove_zip_maps
from ortgrad.export.onnx_model.stored_tensors import all_values, record_names, stored_tensors
from ortgrad.gradients.straight_through import pass_straight_through, remove_rounding
from ortgrad.graph import inference, notes
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import is_float
from ortgrad.passes.masked_softmax import guard_softmax
from ortgrad.passes.narrow_floats import narrow_operators
from ortgrad.passes.old_opsets import OLDEST_OPSET, converted


def prepare(model: ir.Model) -> ir.Model:
    """Convert an old opset, inline local functions, infer shapes, and rewrite what templates need.

    This changes `model`, and may return another object.
    """
    _check_data(model)
    known = {value.name for value in all_values(model.graph)}
    remove_zip_maps(model.graph)
    model = _converted(model)
    record_names(model.graph, known)
    inline_functions(model)
    if model.functions:
        inference.declare_function_results(model)
    inference.infer_graph(model.graph)
    if squeezes.dynamic_squeezes(model.graph):
        resolve = squeezes.keep_dynamic_axes if _needs_ranks(model) else squeezes.forget_ranks
        resolve(model.graph)
    return _for_templates(model)


def _for_templates(model: ir.Model) -> ir.Model:
    pass_straight_through(Builder(model.graph))
    expand_linear_models(model.graph)
    infer_ranks(model.graph)
    notes.NARROW_OPERATORS.set(model, narrow_operators(model.graph))
    guard_softmax(Builder(model.graph))
    for node in model.graph.all_nodes():  # The model's own results must not change.
        notes.PLAIN_SUM.set(node, True)
    return model


def _needs_ranks(model: ir.Model) -> bool:
    """Whether differentiating the model needs the ranks after a Squeeze. It is tried on a copy."""
    copy = model.clone()
    squeezes.forget_ranks(copy.graph)
    try:
        graph = _for_templates(copy).graph
        sources = [x for x in (*graph.inputs, *stored_tensors(graph).values()) if is_float(x)]
        op, outputs = Builder(graph), [y for y in graph.outputs if is_float(y)]
        backward(op, [(y, op.Identity(y)) for y in outputs], sources)
    except UnsupportedError:
        return True
    return any(y.shape is None for y in outputs)  # A loss reads its input's rank.


def inline_functions(model: ir.Model) -> ir.Model:
    """Inline the local functions, except those that have their own gradient template."""
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            node.version = body.opset_imports.get(node.domain)
    if model.functions:
        InlinePass(lambda function: not has_template(function.domain, function.name))(model)
    return model


def without_rounding(model: ir.Model) -> ir.Model | None:
    """A copy whose quantisation clips but does not round, or None if the model has no rounding."""
    declared, copy = interface_shapes(model.graph), prepare(model.clone())
    if not remove_rounding(copy.graph):
        return None
    standardize(copy)
    finalize(copy, declared)
    return copy


def _check_data(model: ir.Model) -> None:
    """Refuse missing external data for integers, which may be shapes. Floats are never read."""
    for value in model.graph.initializers.values():
        data = value.const_value
        missing = isinstance(data, ir.ExternalTensor) and not os.path.isfile(data.path)
        if missing and not is_float(value):
            raise OrtgradError(
                f"The external data of {value.name!r} is missing. Read the model with "
                "onnx_ir.load, or with onnx.load and load_external_data=True."
            )


def _converted(model: ir.Model) -> ir.Model:
    """Convert an old opset. Large weights pass as inputs, since ONNX's converter stops at 2 GiB."""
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
