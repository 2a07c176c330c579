"""`for_webgpu`."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from ortgrad.export.differentiate import Model
from ortgrad.export.onnx_model import preparation
from ortgrad.export.onnx_model.validation import valid_copy
from ortgrad.targets.webgpu.target import WebGpu


def for_webgpu(onnx_model: Model) -> Model:
    """Return one of ortgrad's graphs in the operators and types that WebGPU has kernels for.

    This is for hosts that load the files themselves, such as a browser. `Trainer` needs no help.
    The result is standard ONNX with the same inputs and outputs. The argument is left unchanged.

    Args:
        onnx_model: `train.onnx`, `eval.onnx` or a model with gradients, as an `onnx.ModelProto` or
            an `onnx_ir.Model`. The result has the same type.
    """
    model = valid_copy(onnx_model)
    declared = preparation.interface_shapes(model.graph)
    WebGpu().lower(model.graph)
    preparation.tidy(model, declared)
    return ir.to_proto(model) if isinstance(onnx_model, onnx.ModelProto) else model
