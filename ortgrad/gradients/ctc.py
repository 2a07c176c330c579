"""The gradient of the CTC loss. The forward node already returns the loss's derivatives."""

from __future__ import annotations

from onnx_ir import Node, Value

from ortgrad.autodiff.registry import Gradients, register_gradient
from ortgrad.errors import UnsupportedError
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import DOMAIN


@register_gradient("Ctc", DOMAIN)
def ctc(op: Builder, node: Node, dy: Value | None, d_slopes: Value | None) -> Gradients:
    if dy is None or d_slopes is not None:
        raise UnsupportedError("the CTC loss has no second derivative")
    return node.outputs[1] * op.Unsqueeze(dy, [1])
