"""Expanding the operators whose gradient is a library call into their standard bodies."""

from __future__ import annotations

from collections.abc import Container

from onnx_ir import Graph, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import expand, rewrite
from ortgrad.graph.values import attribute, source


def expand_library_operators(graph: Graph, active: Container[Value] | None = None) -> None:
    """Expand fused attention and recurrent layers, so that they have second derivatives.

    If `active` is given, a top-level node is expanded only if its first result is in it.
    """
    for body in walk.all_graphs(graph):
        op = Builder(body)
        for node in [node for node in body if node.op_type in ("FusedAttend", "RecurrentSteps")]:
            if active is not None and body is graph and node.outputs[0] not in active:
                continue
            if attribute(node, "dropout"):
                reason = (
                    "PyTorch's fused attention hides the dropout that a second derivative needs"
                )
                raise UnsupportedError(reason, source(node), 'Pass kernels="standard".')
            rewrite(op, node, expand)
