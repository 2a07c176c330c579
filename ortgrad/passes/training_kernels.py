"""The fused gradient kernels of onnxruntime-training that beat our standard forms.

docs/gpu.md has the measurements, which leave the others out.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from onnx_ir import DataType, Node

from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import MICROSOFT
from ortgrad.graph.values import attribute, inputs, rank, same_shape
from ortgrad.passes.lower import final
from ortgrad.passes.simplify import Rule

_ONE_THREAD = 2**16  # Up to this many elements, a kernel that uses one thread still wins.


def _fused(op_type: str, op: Builder, node: Node, **settings: Any) -> Any:
    dy, x = inputs(node)
    if dy.dtype != DataType.FLOAT or not same_shape(dy, x):  # The kernels do not broadcast.
        return None
    return final(op.emit(op_type, dy, x, _domain=MICROSOFT, **settings))


def _softmax_grad(op: Builder, node: Node) -> Any:
    y = inputs(node)[1]
    if y.shape is None or not y.shape.is_static() or (attribute(node, "axis") + 1) % rank(y):
        return None
    small = 0 < math.prod(y.shape.numpy()) <= _ONE_THREAD
    return _fused("SoftmaxGrad_13", op, node, axis=rank(y) - 1) if small else None


RULES: dict[str, Rule] = {
    "SigmoidGrad": functools.partial(_fused, "SigmoidGrad"),
    "TanhGrad": functools.partial(_fused, "TanhGrad"),
    "SiluGrad": functools.partial(_fused, "QuickGeluGrad", alpha=1.0),
    "SoftmaxGrad": _softmax_grad,
}
