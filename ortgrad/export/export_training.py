"""`export_training`, which writes a training folder for a PyTorch module or an ONNX model."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from ortgrad.errors import needs_torch
from ortgrad.export.folder.accumulation import check_count
from ortgrad.export.folder.update import Group
from ortgrad.export.folder.writing import FolderContents, write_folder
from ortgrad.export.from_onnx import training
from ortgrad.export.onnx_model.files import StrPath, files_of, read_model
from ortgrad.export.onnx_model.validation import valid_copy
from ortgrad.names import Names
from ortgrad.optim.hyperparameters import check_max_norm

if TYPE_CHECKING:
    from ortgrad.export.from_torch.tracing import DynamicAxes


def export_training(
    module: Any,
    args: Any,
    directory: StrPath,
    *,
    optimizer: Any,
    max_grad_norm: float | None = None,
    dynamic_axes: DynamicAxes | None = None,
    loss: StrPath | onnx.ModelProto | ir.Model | None = None,
    of: str | None = None,
    wrt: Names = None,
    class_axis: int | None = None,
    accumulate: int | None = None,
    share_frozen: bool = False,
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
        loss: for an ONNX model, "cross-entropy", "cross-entropy-with-probabilities", "causal-lm",
            "mse", "l1", "bce" or "bce-with-logits", each of which adds the input `target`. Or a
            second ONNX model, or its path, that computes the loss. Without it, `of` must be the
            loss itself.
        of: for an ONNX model, the output that the loss is taken of. By default, its only float one.
        wrt: for an ONNX model, the initializers to train, as names or patterns such as "head.*".
            By default, every weight.
        class_axis: for cross-entropy on an output of over two axes, the one that has the classes.
        accumulate: update once in so many batches, by the mean of their gradients. The host can
            change the number, which is `optimizer.accumulate` in the state.
        share_frozen: store the weights that never change once, in `frozen.data`, for both graphs.
            The state then holds only what changes.
    """
    if isinstance(module, str | os.PathLike | onnx.ModelProto | ir.Model):
        if args or dynamic_axes is not None:
            raise TypeError("An ONNX model declares its own inputs: give no args or dynamic_axes.")
        export_model(
            module,
            directory,
            optimizer,
            max_grad_norm,
            loss,
            of,
            wrt,
            class_axis,
            accumulate,
            share_frozen,
        )
        return
    if any(option is not None for option in (loss, of, class_axis, wrt)):
        raise TypeError(
            "`loss`, `of`, `wrt` and `class_axis` are for ONNX models. A module returns its own "
            "loss, and its optimizer says what is trained."
        )
    _check_options(max_grad_norm, accumulate)
    with needs_torch("Exporting anything but an ONNX model or its path"):
        from ortgrad.export.from_torch.training import training_models

    contents = training_models(module, args, optimizer, max_grad_norm, dynamic_axes, share_frozen)
    write_folder(directory, contents, accumulate, share_frozen)


def export_model(
    model_or_path: Any,
    directory: StrPath,
    optimizer: Any,
    max_grad_norm: float | None,
    loss: Any,
    of: str | None,
    wrt: Names,
    class_axis: int | None,
    accumulate: int | None,
    share_frozen: bool,
) -> FolderContents:
    """Do what `export_training` does for an ONNX model, and return the folder's contents."""
    _check_options(max_grad_norm, accumulate)
    model = _read_or_copy(model_or_path)
    sources = list(files_of(model))
    is_builtin = isinstance(loss, str) and not loss.lower().endswith(".onnx")
    if loss is not None and not is_builtin:
        loss = _read_or_copy(loss)
        sources += files_of(loss)
    objective = training.Objective(loss, of, class_axis)
    contents = training.training_models(
        model, objective, wrt, optimizer, max_grad_norm, _traced_group
    )
    write_folder(directory, contents, accumulate, share_frozen, sources)
    return contents


def _check_options(max_grad_norm: float | None, accumulate: int | None) -> None:
    check_max_norm(max_grad_norm)
    if accumulate is not None:
        check_count(accumulate)


def _read_or_copy(model: Any) -> ir.Model:
    """Read a path or copy a model. The caller may change the result."""
    return read_model(model) if isinstance(model, str | os.PathLike) else valid_copy(model)


def _traced_group(options: Any, weights: Any) -> Group:
    """Build the group of an optimizer that has no built-in rule, by tracing it with PyTorch."""
    with needs_torch(f"The optimizer {options['name']}", "sgd, adam and adamw do not need it."):
        from ortgrad.export.from_torch.traced_optimizer import named_group

    return named_group(options, weights)
