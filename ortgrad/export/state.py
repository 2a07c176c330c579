"""Putting trained state back into a module, or into an ONNX model for inference."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import safetensors

from ortgrad.errors import OrtgradError
from ortgrad.export.onnx_files import StrPath
from ortgrad.export.stored import data_of, overwrite, record_names, stored
from ortgrad.export.training_graph import OPTIMIZER, State
from ortgrad.export.validity import valid_copy
from ortgrad.graph import walk
from ortgrad.names import Names, listed, nearest, quoted, unknown


def load_state(
    target: Any, state: StrPath | Mapping[str, Any], *, outputs: Names = None, optimizer: Any = None
) -> Any:
    """Put trained weights and buffers into a module or an ONNX model. All go in, or none does.

    Args:
        target: a `torch.nn.Module`, which is changed and returned. Or an `onnx.ModelProto` or an
            `onnx_ir.Model`, which is left unchanged: the result is a copy with the state as its
            initializers. That may be the model that was trained, or `eval.onnx`.
        state: a `.safetensors` file, or the arrays by name.
        outputs: for an ONNX model, the outputs to keep. Inputs that only others need are dropped.
        optimizer: for a module, an optimizer like the one that was exported, or a list of them. It
            takes its part of the state, learning rates included, and can then carry on.
    """
    given = _read(state) if isinstance(state, str | os.PathLike) else state
    arrays = {name: np.asarray(data) for name, data in given.items()}
    if isinstance(target, onnx.ModelProto | ir.Model):
        if optimizer is not None:
            raise TypeError("`optimizer` goes with a torch.nn.Module, not with an ONNX model.")
        model = _into_model(valid_copy(target), arrays, outputs)
        return ir.to_proto(model) if isinstance(target, onnx.ModelProto) else model
    if outputs is not None or not hasattr(target, "named_parameters"):
        raise TypeError(
            "load_state takes an onnx.ModelProto, an onnx_ir.Model or, without `outputs`, a "
            f"torch.nn.Module, not {type(target).__name__}. Read a file with onnx.load first."
        )
    return _into_module(target, arrays, optimizer)


def _read(path: StrPath) -> State:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise OrtgradError(f"Cannot read {os.fspath(path)} as safetensors: {error}.") from error


def _fitting(state: State, shapes: Mapping[str, Any]) -> State:
    """The entries that have a place. A weight with none would be lost, so that is an error."""
    spare = [name for name in state if name not in shapes and not name.startswith(OPTIMIZER)]
    if lost := [name for name in spare if not name.endswith("num_batches_tracked")]:
        raise OrtgradError(
            f"The model has no place for {quoted(lost)} of the state.{nearest(lost[0], shapes)}"
        )
    found = {name: data for name, data in state.items() if name in shapes}
    for name, data in found.items():
        if shapes[name] is not None and list(shapes[name]) != list(data.shape):
            raise OrtgradError(
                f"{name!r} has shape {list(data.shape)} in the state, but {list(shapes[name])} "
                "in the model."
            )
    if not found:
        raise OrtgradError("The state has none of the model's weights.")
    return found


def _into_module(module: Any, state: State, optimizer: Any) -> Any:
    import torch

    from ortgrad.export.optimizer_state import as_tensor, optimizer_writes

    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors |= module.named_buffers(remove_duplicate=False)
    found = _fitting(state, {name: x.shape for name, x in tensors.items()})
    values = list(map(as_tensor, found.values()))
    for write in () if optimizer is None else optimizer_writes(module, optimizer, state):
        write()
    with torch.no_grad():
        for name, value in zip(found, values, strict=True):
            tensors[name].copy_(value)
    return module


def _into_model(model: ir.Model, state: State, outputs: Names) -> ir.Model:
    graph = model.graph
    places = {str(value.name): value for value in (*graph.inputs, *graph.initializers.values())}
    record_names(graph)
    inner = {name: x for name, x in stored(graph).items() if name not in places}
    shapes = {name: x.shape for name, x in places.items()}
    shapes |= {name: data_of(x).shape for name, x in inner.items()}
    for name, data in _fitting(state, shapes).items():
        if name in inner:
            overwrite(inner[name], data)
            continue
        value = places[name]
        value.const_value = ir.tensor(data.astype(value.dtype.numpy()) if value.dtype else data)
        if not value.is_initializer():
            graph.inputs.remove(value)
            graph.register_initializer(value)
    read = {value for value in graph.inputs if value.uses()}
    if outputs is not None:
        results = {str(value.name): value for value in graph.outputs}
        for name in listed(outputs):
            if name not in results:
                raise unknown("outputs", name, results, "output")
        graph.outputs[:] = [results[name] for name in listed(outputs)]
        walk.prune(graph)
    for name, value in places.items():
        spare = value in read or name in state or name.startswith(OPTIMIZER)
        if spare and not value.uses() and not value.is_graph_output():
            graph.initializers.pop(name, None)
            if value.is_graph_input():
                graph.inputs.remove(value)
    model.metadata_props.pop("ortgrad.format", None)
    return model
