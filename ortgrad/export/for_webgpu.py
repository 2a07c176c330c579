"""`for_webgpu`, which rewrites an exported graph for ONNX Runtime's WebGPU provider."""

from __future__ import annotations

from ortgrad.export.onnx_model import finishing
from ortgrad.export.onnx_model.serialization import Model, in_type_of
from ortgrad.export.onnx_model.validation import valid_copy
from ortgrad.targets.webgpu.target import WebGpu


def for_webgpu(onnx_model: Model) -> Model:
    """Return one of ortgrad's graphs in the operators and types that WebGPU has kernels for.

    This is for hosts that load the files themselves, such as a browser. `Trainer` does it itself.
    The result is standard ONNX with the same inputs and outputs. The argument is left unchanged.

    Args:
        onnx_model: `train.onnx`, `eval.onnx` or a model with gradients, as an `onnx.ModelProto` or
            an `onnx_ir.Model`. The result has the same type.
    """
    model = valid_copy(onnx_model)
    declared = finishing.interface_shapes(model.graph)
    WebGpu().lower(model.graph)
    finishing.finalize(model, declared)
    return in_type_of(onnx_model, model)
