"""`differentiate`, which adds gradients to an ONNX model."""

from __future__ import annotations

import onnx_ir as ir

from ortgrad.export.onnx_model import finishing, preparation
from ortgrad.export.onnx_model.gradients import (
    add_gradients,
    choose_values,
    refuse_nondifferentiable,
    warn_of_zero_gradients,
)
from ortgrad.export.onnx_model.serialization import Model, in_type_of
from ortgrad.export.onnx_model.stored_tensors import defined_values, fed_inputs, hoist
from ortgrad.export.onnx_model.validation import valid_copy
from ortgrad.names import Names, listed
from ortgrad.passes.simplify import simplify


def differentiate(onnx_model: Model, *, of: Names = None, wrt: Names = None) -> Model:
    """Return a model that also computes gradients. The argument is left unchanged.

    The result keeps the model's inputs and outputs. It takes one more input `<name>.grad`, the
    cotangent, for each name in `of`, and gives one more output `<name>.grad` for each name in
    `wrt`. It is written in opset 20, or in the model's own if that is newer. A model older than
    opset 11 goes through ONNX's version converter first.

    Args:
        onnx_model: an `onnx.ModelProto` or an `onnx_ir.Model`. The result has the same type.
        of: names of the values to differentiate. By default, every float output.
        wrt: names of inputs, weights or inner values. By default, every float input.
    """
    return in_type_of(onnx_model, _differentiate(valid_copy(onnx_model), of, wrt))


def _differentiate(model: ir.Model, of: Names, wrt: Names) -> ir.Model:
    declared = finishing.interface_shapes(model.graph)
    model = preparation.prepare(model)
    graph = model.graph
    wrt = None if wrt is None else listed(wrt)
    hoist(graph, wrt or ())
    values = {str(value.name): value for value in defined_values(graph)}
    fed = fed_inputs(graph)
    outputs = choose_values("of", of, values, list(graph.outputs))
    variables = choose_values("wrt", wrt, values, fed)
    refuse_nondifferentiable(variables)
    for value in (*outputs, *variables):
        declared[f"{value.name}.grad"] = declared.get(
            value.name, finishing.static_shape(value.shape)
        )
    forward_nodes = set(graph)
    unreached = add_gradients(graph, outputs, {str(x.name): x for x in variables})
    if wrt is not None:
        warn_of_zero_gradients(unreached)
    simplify(graph, frozen=forward_nodes)
    finishing.standardize(model)
    finishing.finalize(model, declared)
    return model
