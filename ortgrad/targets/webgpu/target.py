"""The WebGPU target. Its passes take and give standard operators, which also run on a CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnx_ir import Graph, Node, Value

from ortgrad.graph import inference, walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.checks import require
from ortgrad.graph.functions import rewrite
from ortgrad.graph.sizes import Size
from ortgrad.graph.values import DOMAIN, attribute, inputs, is_float, produced_by
from ortgrad.ops.blocked_sums import IN_BLOCKS
from ortgrad.passes.lower import lower
from ortgrad.passes.upgrade import upgrade
from ortgrad.targets.base import Pass, Target
from ortgrad.targets.index_checks import INDEXED, count_out_of_range, index_source
from ortgrad.targets.providers import inline_branch
from ortgrad.targets.webgpu.rules import RULES, is_wrong_on_device, through_int32
from ortgrad.targets.webgpu.scalars import narrow_scalars
from ortgrad.targets.webgpu.sizes import Sizes

_BY_TUPLES = ("GatherND", "ScatterND")


class WebGpu(Target):
    name = "webgpu"

    def passes(self) -> Sequence[Pass]:
        return [
            Pass("infer", _infer_and_upgrade),
            Pass("stock kernels", lambda graph: _take_stock_branches(Builder(graph))),
            Pass("scalars", narrow_scalars),
            Pass("check indices", _check_indices),
            Pass("compose", lambda graph: _rewrite_tensor_nodes(Builder(graph), Sizes())),
            Pass("lower", lower),
        ]


def _infer_and_upgrade(graph: Graph) -> None:
    """The other passes read nodes at the builder's opset, and the graph may be in an older one."""
    for node in graph.all_nodes():
        node.version = node.version or graph.opset_imports.get(node.domain)
    inference.infer_graph(graph)
    for body in walk.all_graphs(graph):
        op = Builder(body)
        for node in body:
            rewrite(op, node, upgrade)


def _take_stock_branches(op: Builder) -> None:
    """Remove the Ifs that work around the CPU's sums and pools. Each would make the host wait."""
    for node in op.graph:
        if node.op_type == "If" and _is_for_the_cpu(node):
            rewrite(op, node, functools.partial(inline_branch, name="else_branch"))
        else:
            for body in walk.subgraphs(node):
                _take_stock_branches(Builder(body, op))
    walk.prune(op.graph)


def _is_for_the_cpu(node: Node) -> bool:
    """Whether ortgrad added this If, to add a long sum in blocks or to guard a MaxPool."""
    name = str(attribute(node, "then_branch").name)
    pools = [inner.op_type for inner in attribute(node, "else_branch")] == ["MaxPool"]
    guards_pool = pools and name.startswith(walk.PREFIX) and produced_by(node.inputs[0], "IsNaN")
    return name.startswith(walk.PREFIX + IN_BLOCKS) or bool(guards_pool)


def _check_indices(graph: Graph) -> None:
    """Fail the run if an index from the batch is out of range. The kernels would clamp it."""
    op, faults = Builder(graph), {}
    from_batch = {x for x in graph.inputs if not is_float(x) and not x.is_initializer()}
    for node in list(graph):
        if _can_be_checked(node) and node.inputs[1] in from_batch:
            indices, size = _indices_and_bound(op, node)
            faults[indices, size] = count_out_of_range(op, indices, size)
        reads_data = node.op_type not in ("Shape", "Size") and not from_batch.isdisjoint(
            node.inputs
        )
        if (reads_data and not node.domain) or (
            node.op_type == "Cast" and is_float(inputs(node)[0])
        ):
            from_batch.update(y for y in node.outputs if not is_float(y))
    position = next((i for i, y in enumerate(graph.outputs) if is_float(y)), None)
    if faults and position is not None:
        y, in_range = graph.outputs[position], op.Less(op.Max(*faults.values()), 1)
        graph.outputs[position] = checked = op.like(require(op, y, in_range, "indices in range"), y)
        checked.name, y.name = y.name, walk.fresh_name("unchecked")


def _can_be_checked(node: Node) -> bool:
    """Whether the node takes indices, and it is known which axes they index."""
    data, indices = inputs(node, 2)
    if node.op_type in _BY_TUPLES:
        return bool(data.shape and indices.shape) and isinstance(indices.shape[-1], int)
    return node.op_type in (*INDEXED, "GatherBlockQuantized") and bool(data.shape)


def _indices_and_bound(op: Builder, node: Node) -> tuple[Value, Size | tuple[Size, ...]]:
    """The node's indices, and the length of their axis. Index tuples get one for each axis."""
    data, indices = inputs(node, 2)
    if node.op_type in _BY_TUPLES:
        first = attribute(node, "batch_dims", 0)
        return indices, tuple(op.sizes(data)[first : first + indices.shape[-1]])
    axis = attribute(node, "axis", attribute(node, "gather_axis", 0))
    return index_source(indices), op.size(data, axis)


def _rewrite_tensor_nodes(op: Builder, sizes: Sizes) -> None:
    """Rewrite each node that works on tensors into forms that the device has kernels for."""
    for node in op.graph:
        if sizes.add(node) or node.domain not in ("", DOMAIN):
            continue
        rules = filter(None, (RULES.get(node.op_type), through_int32))
        if not any(map(functools.partial(rewrite, op, node), rules)):
            for body in walk.subgraphs(node):
                _rewrite_tensor_nodes(Builder(body, op), sizes)


def host_nodes(graph: Graph) -> tuple[list[str], list[str]]:
    """The names of the nodes to run on the CPU.

    The first list computes with sizes. The second has the nodes that the device would get wrong.
    """
    for number, node in enumerate(graph.all_nodes()):  # The model's names need not be unique.
        node.name = " ".join(f"{node.name or node.op_type} #{number}".split())
    sizes = dict.fromkeys(Sizes(graph).nodes)
    wrong = [node for node in graph.all_nodes() if node not in sizes and is_wrong_on_device(node)]
    return [str(node.name) for node in sizes], [str(node.name) for node in wrong]
