"""Finding the channel block of ONNX Runtime's NCHWc kernels on this processor."""

from __future__ import annotations

import functools

import numpy as np
from onnx import TensorProto, helper

from ortgrad.runtime.ort import ort

DOMAIN = "com.microsoft.nchwc"


@functools.cache
def block_size() -> int:
    """How many channels make a block, or 0 where there are no such kernels."""
    # ReorderInput pads the channels to a whole block.
    graph = helper.make_graph(
        [helper.make_node("ReorderInput", ["x"], ["y"], domain=DOMAIN)],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 4, 1, 1])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
    )
    imports = [helper.make_opsetid("", 20), helper.make_opsetid(DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()
    options = ort().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = ort().InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception:  # ONNX Runtime's errors have no base class of their own.
        return 0
    return session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1]
