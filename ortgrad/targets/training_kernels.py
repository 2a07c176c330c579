"""The fused gradient kernels of onnxruntime-training that are faster than our standard forms.

The others measured slower, and are not used. `nox -s training` repeats the measurement.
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

_ONE_THREAD = 2**16  # Up to this many elements, a single-threaded kernel is still faster.


def _fused(op_type: str, op: Builder, node: Node, **settings: Any) -> Any:
    dy, x = inputs(node)
    if dy.dtype != DataType.FLOAT or not same_shape(dy, x):  # The kernels do not broadcast.
        return None
    return final(op.emit(op_type, dy, x, _domain=MICROSOFT, **settings))


def _is_small(node: Node) -> bool:
    shape = inputs(node)[1].shape
    return shape is not None and shape.is_static() and 0 < math.prod(shape.numpy()) <= _ONE_THREAD


def _softmax_grad(op: Builder, node: Node) -> Any:
    y = inputs(node)[1]
    if not _is_small(node) or (attribute(node, "axis") + 1) % rank(y):
        return None
    return _fused("SoftmaxGrad_13", op, node, axis=rank(y) - 1)


RULES: dict[str, Rule] = {
    "SigmoidGrad": lambda op, node: _fused("SigmoidGrad", op, node) if _is_small(node) else None,
    "TanhGrad": functools.partial(_fused, "TanhGrad"),
    "SiluGrad": functools.partial(_fused, "QuickGeluGrad", alpha=1.0),
    "SoftmaxGrad": _softmax_grad,
}
