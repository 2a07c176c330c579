"""The tensors that a model stores: initializers and Constant nodes, in any of its graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir import Graph, Value

from ortgrad.graph import notes, walk
from ortgrad.graph.values import produced_by, tensor


def fed_inputs(graph: Graph) -> list[Value]:
    """The inputs that a caller must feed, since no initializer gives them a default."""
    return [x for x in graph.inputs if not x.is_initializer()]


def defined_values(graph: Graph) -> list[Value]:
    """The values that the graph defines, without those of its subgraphs."""
    produced = (value for node in graph for value in node.outputs if value.name)
    return [*graph.inputs, *graph.initializers.values(), *produced]


def all_values(graph: Graph) -> list[Value]:
    return list(dict.fromkeys(x for body in walk.all_graphs(graph) for x in defined_values(body)))


def record_names(graph: Graph, known: Container[str | None] | None = None) -> None:
    """Record the user's name for each value, or only for the names in `known`.

    Sibling subgraphs may each store a tensor `w`. The later ones are recorded as `w@2` and so on.
    """
    seen = Counter[str | None]()
    for value in all_values(graph):
        if known is None or value.name in known:
            seen[value.name] += _is_stored(value)
            count = seen[value.name] if _is_stored(value) else 1
            notes.NAME.set(value, value.name if count == 1 else f"{value.name}@{count}")


def stored_tensors(graph: Graph) -> dict[str, Value]:
    """The stored tensors, by the names that `record_names` gave them."""
    named = ((notes.NAME.of(value), value) for value in all_values(graph) if _is_stored(value))
    return {name: value for name, value in named if name}


def data_of(value: Value) -> ir.TensorProtocol:
    data = ir.convenience.get_const_tensor(value)
    assert data is not None
    return data


def overwrite(value: Value, data: np.ndarray) -> None:
    """Replace the data of a stored tensor, and keep its type."""
    new = ir.tensor(data.astype(data_of(value).dtype.numpy()), name=value.name)
    if node := value.producer():
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", new))
    value.const_value = new


def hoist(graph: Graph, names: Iterable[str]) -> None:
    """Make these stored tensors initializers of the main graph. Other names are ignored."""
    tensors = {name: x for name, x in stored_tensors(graph).items() if x not in graph.outputs}
    moved = {
        n: tensors[n] for n in names if n in tensors and graph.initializers.get(n) is not tensors[n]
    }
    for value in all_values(graph) if moved else ():
        if value.name in moved:  # A subgraph may not reuse an outer name.
            value.const_value = walk.unnamed(value.const_value)
            value.name = walk.fresh_name("local")
    for name, old in moved.items():
        data, owner = data_of(old), old.graph
        assert owner is not None
        new = tensor(name, data.dtype, data.shape.numpy())
        new.const_value = walk.unnamed(data)
        notes.NAME.set(new, name)
        graph.register_initializer(new)
        replacement = _returned(owner, new) if old.is_graph_output() else new
        old.replace_all_uses_with(replacement, replace_graph_outputs=True)
        if node := old.producer():
            walk.remove(node)
        else:
            del owner.initializers[str(old.name)]


def _returned(body: Graph, outer: Value) -> Value:
    """Copy an outer value with Identity, since a subgraph must produce its own outputs."""
    result = tensor(walk.fresh_name("stored"), outer.dtype, outer.shape)
    node = ir.Node("", "Identity", [outer], outputs=[result], name=walk.fresh_name("Identity"))
    if len(body):
        body.insert_before(body[0], node)
    else:
        body.append(node)
    return result


def _is_stored(value: Value) -> bool:
    if node := produced_by(value, "Constant"):
        return not {"value", "value_float", "value_floats"}.isdisjoint(node.attributes)
    return value.is_initializer()
