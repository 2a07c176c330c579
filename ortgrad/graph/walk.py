"""Walking, copying and pruning graphs. Only subgraphs recurse, so long graphs are safe."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, MutableMapping

import onnx_ir as ir
from onnx_ir import Graph, Node, Value

from ortgrad.graph import notes
from ortgrad.graph.values import source

PREFIX = "ortgrad/"
_counter = itertools.count()


def fresh_name(stem: str) -> str:
    return f"{PREFIX}{stem}_{next(_counter)}"


def subgraphs(node: Node) -> list[Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def all_graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph:
        for body in subgraphs(node):
            yield from all_graphs(body)


def captures(node: Node) -> list[Value]:
    """The outer values that the node's subgraphs read."""
    captured: dict[Value, None] = {}
    for body in subgraphs(node):
        read = [*(value for inner in body for value in operands(inner)), *body.outputs]
        captured.update((value, None) for value in read if value.graph is not body)
    return list(captured)


def operands(node: Node) -> list[Value]:
    """The node's inputs, followed by the outer values that its subgraphs capture."""
    return [*(value for value in node.inputs if value is not None), *captures(node)]


def ancestors(values: Iterable[Value], stop: Container[Value] = ()) -> set[Node]:
    """The nodes that compute `values`, back to the graph's inputs or to the values in `stop`."""
    visited: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is not None and node not in visited and value not in stop:
            visited.add(node)
            pending += operands(node)
    return visited


def prune(graph: Graph) -> None:
    """Remove dead nodes. Unused optional outputs stay, since a template may read them."""
    for node in reversed(graph):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for body in subgraphs(node):
                prune(body)
        else:
            remove(node)


def remove(node: Node) -> None:
    """Remove a node from its graph, and from the uses of every value that it reads."""
    for body in subgraphs(node):
        for inner in body:
            remove(inner)
    for position in range(len(node.inputs)):
        node.replace_input_with(position, None)
    assert node.graph is not None
    node.graph.remove(node)


def copy_value(value: Value, name: str | None = None) -> Value:
    """Make a value with the same type, shape, constant data and notes, by default newly named."""
    result = Value(
        name=fresh_name("copy") if name is None else name,
        type=ir.TensorType(value.type.dtype) if type(value.type) is ir.TensorType else value.type,
        shape=value.shape,
        const_value=None if value.is_initializer() else unnamed(value.const_value),
    )
    result.meta.update(value.meta)
    return result


def unnamed(data: ir.TensorProtocol | None) -> ir.TensorProtocol | None:
    """Wrap a tensor, so that naming a value does not rename a tensor of the user's model."""
    if data is None:
        return None
    return ir.LazyTensor(lambda: data, data.dtype, ir.Shape(data.shape.numpy()))


def copy_node(
    node: Node, mapping: MutableMapping[Value, Value], *, keep_names: bool = False
) -> Node:
    """Copy a node, replacing its operands by `mapping`.

    The copy's outputs are added to `mapping`, except where it has an entry already.
    """
    outputs = [copy_value(v, v.name if keep_names or not v.name else None) for v in node.outputs]
    result = Node(
        node.domain,
        node.op_type,
        [None if value is None else mapping.get(value, value) for value in node.inputs],
        [
            ir.AttrGraph(a.name, copy_graph(a.value, mapping))
            if a.type == ir.AttributeType.GRAPH
            else a
            for a in node.attributes.values()
        ],
        outputs=outputs,
        version=node.version,
        name=node.name if keep_names else fresh_name(node.op_type),
    )
    result.meta.update(node.meta)
    if not keep_names:  # Errors still name the user's node.
        notes.SOURCE.set(result, source(node))
    for old, new in zip(node.outputs, outputs, strict=True):
        mapping.setdefault(old, new)
    return result


def copy_graph(graph: Graph, outer: MutableMapping[Value, Value]) -> Graph:
    """Copy a subgraph, with fresh names."""
    mapping = ChainMap(
        {v: copy_value(v) for v in (*graph.inputs, *graph.initializers.values())}, outer
    )
    for value in graph.initializers.values():
        mapping[value].const_value = unnamed(value.const_value)
    nodes = [copy_node(node, mapping) for node in graph]
    return Graph(
        [mapping[value] for value in graph.inputs],
        [mapping.get(value, value) for value in graph.outputs],
        nodes=nodes,
        initializers=[mapping[value] for value in graph.initializers.values()],
        name=fresh_name("body"),
    )


def extract(graph: Graph, given: Iterable[Value], outputs: Iterable[Value]) -> Graph:
    """Make a graph that computes `outputs` from the values in `given`. Names are kept."""
    mapping = {value: copy_value(value, value.name) for value in given}
    new_inputs, outputs = list(mapping.values()), list(outputs)
    needed = ancestors(outputs, stop=mapping)
    nodes = [copy_node(node, mapping, keep_names=True) for node in graph if node in needed]
    # A node may be needed for one output while another of its outputs is given.
    taken = {value.name for value in new_inputs}
    for value in (value for node in nodes for value in node.outputs if value.name in taken):
        value.name = fresh_name("unused")
    return Graph(
        new_inputs,
        [mapping[value] for value in outputs],
        nodes=nodes,
        opset_imports=dict(graph.opset_imports),
        name=graph.name,
    )
