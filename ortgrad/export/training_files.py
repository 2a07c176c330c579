"""`export_training`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from ortgrad.export import onnx_training
from ortgrad.export.onnx_files import StrPath, files_of, read_model
from ortgrad.export.training_graph import Group, write_training
from ortgrad.export.validity import valid_copy
from ortgrad.names import Names
from ortgrad.optim.rules import check_max_norm

if TYPE_CHECKING:
    from ortgrad.export.tracing import DynamicAxes


def export_training(
    module: Any,
    args: Any,
    directory: StrPath,
    *,
    optimizer: Any,
    max_grad_norm: float | None = None,
    dynamic_axes: DynamicAxes | None = None,
    loss: str | None = None,
    of: str | None = None,
    wrt: Names = None,
    class_axis: int | None = None,
) -> None:
    """Write `train.onnx`, `eval.onnx` and `state.safetensors`, which train without PyTorch.

    `train.onnx` takes the batch and each tensor of the state. It returns `loss`, and
    `<name>.next` for each tensor that changes. `eval.onnx` takes the same, and returns `loss` and
    the model's other outputs. Neither the module nor the optimizer is changed.

    Args:
        module: a `torch.nn.Module` that returns its loss: alone, first, or named `loss`. Or an
            ONNX model: a path, an `onnx.ModelProto` or an `onnx_ir.Model`.
        args: an example batch: a tuple of arguments, or a dict of keyword arguments. None for an
            ONNX model.
        directory: the folder for the three files.
        optimizer: a `torch.optim.Optimizer`, whose state carries over, or a list of them for
            different parameters. For an ONNX model, a name from `torch.optim`, such as "adamw"; or
            a dict of `name` and that optimizer's options; or a list of such dicts, each with the
            patterns of its weights as `params`.
        max_grad_norm: clip gradients to this total norm, as `clip_grad_norm_` does.
        dynamic_axes: for a module, the axes whose sizes may vary, such as `{"x": {0: "batch"}}`.
            By default the batch's first axis, if the module allows it.
        loss: for an ONNX model, "cross-entropy", "mse", "l1", "bce" or "bce-with-logits". It adds
            the input `target`. Without it, `of` must be the loss itself.
        of: for an ONNX model, the output that the loss is taken of. By default, its only float one.
        wrt: for an ONNX model, the initializers to train, as names or patterns such as "head.*".
            By default, every weight.
        class_axis: for cross-entropy on an output of over two axes, the one that has the classes.
    """
    check_max_norm(max_grad_norm)
    objective = onnx_training.Objective(loss, of, class_axis)
    if isinstance(module, str | os.PathLike | onnx.ModelProto | ir.Model):
        if args or dynamic_axes is not None:
            raise TypeError("An ONNX model declares its own inputs: give no args or dynamic_axes.")
        model = read_model(module) if isinstance(module, str | os.PathLike) else valid_copy(module)
        made = onnx_training.training_models(
            model, objective, wrt, optimizer, max_grad_norm, _traced_group
        )
        write_training(directory, *made, sources=files_of(model))
        return
    if any(option is not None for option in (*objective, wrt)):
        raise TypeError(
            "`loss`, `of`, `wrt` and `class_axis` are for ONNX models. A module returns its own "
            "loss, and its optimizer says what is trained."
        )
    from ortgrad.export.module_training import training_models  # It imports PyTorch.

    made = training_models(module, args, optimizer, max_grad_norm, dynamic_axes)
    write_training(directory, *made)


def _traced_group(options: Any, weights: Any) -> Group:
    from ortgrad.export.traced_training import named_group  # It imports PyTorch.

    return named_group(options, weights)
