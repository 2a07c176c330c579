"""Translating `torch.cond` to an ONNX If."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from onnx_ir import DataType, Graph
from torch import Tensor, fx

from ortgrad.capture import nodes as kinds
from ortgrad.capture.modes import SWITCHES, Modes, modes_by_node
from ortgrad.capture.tracer import Tracer
from ortgrad.errors import UnsupportedError
from ortgrad.graph.functions import as_tuple

TraceNode = Callable[[Tracer, fx.Node, dict[fx.Node, Any], Modes], Any]


def trace_cond(
    tracer: Tracer, node: fx.Node, env: Mapping[fx.Node, Any], trace_node: TraceNode
) -> tuple[Tensor, ...]:
    op = tracer.op
    predicate, operands = fx.map_arg((node.args[0], node.args[3]), env.__getitem__)
    tensors = [x for x in operands if isinstance(x, Tensor)]  # type: ignore[union-attr]
    # Derive the views now: one that is derived inside a branch does not exist outside it.
    for x in tensors:
        tracer.value(x)
    flag = tracer.value(predicate) if isinstance(predicate, Tensor) else op.number(predicate)  # type: ignore[arg-type]
    condition = op.reshape(op.cast(flag, DataType.BOOL), [])
    before = len(op.draws), [tracer.view(x).memory.edits for x in tensors]
    modes, source = Modes.current(), op.source

    def branch(name: Any) -> Graph:
        graph = getattr(node.graph.owning_module, name.target).graph
        modes.apply()
        inner_modes = modes_by_node(graph.nodes)
        values = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))  # type: ignore[arg-type]
        with op.inside_subgraph():
            for inner in graph.nodes:
                if inner.op == "get_attr":
                    values[inner] = None
                elif inner.op.startswith("call_") and inner.target not in SWITCHES:
                    _check(inner)
                    op.source = kinds.source_of(inner)._replace(key=node.name)
                    values[inner] = trace_node(tracer, inner, values, inner_modes[inner])
            results = fx.map_arg(as_tuple(graph.output_node().args[0]), values.__getitem__)
            if not all(isinstance(y, Tensor) for y in results):
                raise UnsupportedError("a branch returns something other than tensors")
            return op.finish(*map(tracer.value, results))

    branches = {"then_branch": branch(node.args[1]), "else_branch": branch(node.args[2])}
    modes.apply()
    op.source = source
    if before != (len(op.draws), [tracer.view(x).memory.edits for x in tensors]):
        raise UnsupportedError("a branch draws random numbers, or edits an operand")
    examples = kinds.tensors_of(node)
    outputs = as_tuple(op.If(condition, _outputs=len(examples), **branches))
    return tuple(tracer.adopt(*pair, tensors) for pair in zip(outputs, examples, strict=True))


def _check(node: fx.Node) -> None:
    stays = kinds.stays_in_pytorch(node) and not kinds.is_bookkeeping(node)
    if reason := kinds.obstacle(node) or (stays and f"{kinds.name_of(node)} needs PyTorch"):
        raise UnsupportedError(f"in a branch, {reason}")
