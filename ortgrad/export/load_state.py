"""`load_state`, which puts a trained state into a PyTorch module or an ONNX model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortgrad.errors import OrtgradError, warn
from ortgrad.export.folder import layout
from ortgrad.export.folder.layout import OPTIMIZER, State
from ortgrad.export.folder.precision import narrow_again
from ortgrad.export.folder.state_files import read_state
from ortgrad.export.from_onnx.language_models import restore_inputs
from ortgrad.export.onnx_model.files import StrPath
from ortgrad.export.onnx_model.scikit_learn import linear_weights
from ortgrad.export.onnx_model.serialization import in_type_of
from ortgrad.export.onnx_model.stored_tensors import (
    data_of,
    fed_inputs,
    overwrite,
    record_names,
    stored_tensors,
)
from ortgrad.export.onnx_model.validation import valid_copy
from ortgrad.graph import walk
from ortgrad.names import Names, listed, nearest, quoted, unknown


def load_state(
    target: Any, state: StrPath | Mapping[str, Any], *, outputs: Names = None, optimizer: Any = None
) -> Any:
    """Put trained weights and buffers into a module or an ONNX model. Nothing changes if it fails.

    Args:
        target: a `torch.nn.Module`, which is changed and returned. Or an `onnx.ModelProto` or an
            `onnx_ir.Model`, which is left unchanged: the result is a copy with the state as its
            initializers. That may be the model that was trained, or `eval.onnx`.
        state: a `.safetensors` file, or the arrays by name.
        outputs: for an ONNX model, the outputs to keep. Inputs that only others need are dropped.
        optimizer: for a module, an optimizer like the one that was exported, or a list of them. It
            takes its part of the state, learning rates included, and can then continue training.
    """
    given = read_state(state)[0] if isinstance(state, str | os.PathLike) else state
    arrays = {name: np.asarray(data) for name, data in given.items()}
    if isinstance(target, onnx.ModelProto | ir.Model):
        if optimizer is not None:
            raise TypeError("`optimizer` goes with a torch.nn.Module, not with an ONNX model.")
        model = _into_model(valid_copy(target), arrays, outputs)
        return in_type_of(target, model)
    if outputs is not None or not hasattr(target, "named_parameters"):
        raise TypeError(
            "load_state takes an onnx.ModelProto, an onnx_ir.Model or, without `outputs`, a "
            f"torch.nn.Module, not {type(target).__name__}. Read a file with onnx.load first."
        )
    return _into_module(target, arrays, optimizer)


def _matching_entries(state: State, shapes: Mapping[str, Any]) -> State:
    """The entries of `state` that the model has. Dropping a weight silently would lose it."""
    unmatched = [name for name in state if name not in shapes and not name.startswith(OPTIMIZER)]
    if lost := [name for name in unmatched if not name.endswith("num_batches_tracked")]:
        raise OrtgradError(
            f"The model has no place for {quoted(lost)} of the state.{nearest(lost[0], shapes)}"
        )
    matched = {name: data for name, data in state.items() if name in shapes}
    for name, data in matched.items():
        if shapes[name] is not None and list(shapes[name]) != list(data.shape):
            raise OrtgradError(
                f"{name!r} has shape {list(data.shape)} in the state, but {list(shapes[name])} "
                "in the model."
            )
    if not matched:
        raise OrtgradError("The state has none of the model's weights.")
    return matched


def _into_module(module: Any, state: State, optimizer: Any) -> Any:
    import torch

    from ortgrad.export.from_torch.optimizer_state import as_tensor, optimizer_writes

    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors |= module.named_buffers(remove_duplicate=False)
    found = _matching_entries(state, {name: x.shape for name, x in tensors.items()})
    values = list(map(as_tensor, found.values()))
    for write in () if optimizer is None else optimizer_writes(module, optimizer, state):
        write()
    with torch.no_grad():
        for name, value in zip(found, values, strict=True):
            tensors[name].copy_(value)
    return module


def _into_model(model: ir.Model, state: State, outputs: Names) -> ir.Model:
    layout.check_format(model.metadata_props, "The model")
    graph = model.graph
    absent = _absent_weights(graph, state) if layout.FORMAT in model.metadata_props else {}
    restore_inputs(graph)
    interface = {str(value.name): value for value in (*graph.inputs, *graph.initializers.values())}
    record_names(graph)
    nested = {name: x for name, x in stored_tensors(graph).items() if name not in interface}
    shapes: dict[str, Any] = {name: x.shape for name, x in interface.items()}
    shapes |= {name: data_of(x).shape for name, x in nested.items()}
    linear = linear_weights(graph)
    shapes |= {name: shape for name, (shape, _) in linear.items()}
    for name, data in _matching_entries(state, shapes).items():
        if name in linear:
            linear[name][1](data)
            continue
        if name in nested:
            overwrite(nested[name], data)
            continue
        value = interface[name]
        if layout.role(value) == layout.STATE_ROLE:
            narrow_again(value)
        value.const_value = ir.tensor(data.astype(value.dtype.numpy()) if value.dtype else data)
        if not value.is_initializer():
            graph.inputs.remove(value)
            graph.register_initializer(value)
    used_inputs = {value for value in graph.inputs if value.uses()}
    if outputs is not None:
        results = {str(value.name): value for value in graph.outputs}
        for name in listed(outputs):
            if name not in results:
                raise unknown("outputs", name, results, "output")
        graph.outputs[:] = [results[name] for name in listed(outputs)]
        walk.prune(graph)
    _refuse_absent({x.name: certain for x, certain in absent.items() if x.uses()})
    for name, value in interface.items():
        removable = (
            value in used_inputs or value in absent or name in state or name.startswith(OPTIMIZER)
        )
        if removable and not value.uses() and not value.is_graph_output():
            graph.initializers.pop(name, None)
            if value.is_graph_input():
                graph.inputs.remove(value)
        value.metadata_props.pop(layout.ROLE, None)
    model.metadata_props.pop(layout.FORMAT, None)
    return model


def _absent_weights(graph: ir.Graph, state: State) -> dict[ir.Value, bool]:
    """The weight inputs of a training graph that `state` lacks.

    Each maps to True if it is certainly a weight, and to False if it may belong to the batch.
    """
    fed = fed_inputs(graph)
    if any(map(layout.role, fed)):
        weights = {x: True for x in fed if layout.role(x) == layout.STATE_ROLE}
    else:  # Files of format 1 may not mark their weights, but list them after the batch.
        first = next((i for i, x in enumerate(fed) if x.name in state), len(fed))
        fixed = (x for x in fed[1:first] if x.shape is not None and x.shape.is_static())
        weights = {x: False for x in fixed if "." in str(x.name)} | dict.fromkeys(fed[first:], True)
    return {x: certain for x, certain in weights.items() if x.name not in state}


def _refuse_absent(absent: Mapping[Any, bool]) -> None:
    remedy = (
        f"A checkpoint holds only what changes: add the folder's {layout.STATE_FILE} before it, "
        "or use Trainer.export."
    )
    if any(absent.values()):
        raise OrtgradError(f"The state lacks {quoted(absent)}, which the model needs. {remedy}")
    if absent:
        warn(f"The state lacks {quoted(absent)}, which stay inputs. {remedy}")
