"""The tensors that a model stores: initializers and Constant nodes, in any of its graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable

import numpy as np
import onnx_ir as ir
from onnx_ir import Graph, Value

from ortgrad.graph import notes, walk
from ortgrad.graph.values import made_by, tensor


def fed_inputs(graph: Graph) -> list[Value]:
    """The inputs that a caller must feed, since no initializer gives them a default."""
    return [x for x in graph.inputs if not x.is_initializer()]


def own_values(graph: Graph) -> list[Value]:
    made = (value for node in graph for value in node.outputs if value.name)
    return [*graph.inputs, *graph.initializers.values(), *made]


def all_values(graph: Graph) -> list[Value]:
    return list(dict.fromkeys(x for body in walk.all_graphs(graph) for x in own_values(body)))


def record_names(graph: Graph, known: Container[str | None] | None = None) -> None:
    """Note what the user calls each value, or each that is `known`.

    Sibling subgraphs may each store a tensor `w`. The later ones are then `w@2` and so on.
    """
    seen = Counter[str | None]()
    for value in all_values(graph):
        if known is None or value.name in known:
            seen[value.name] += _is_stored(value)
            count = seen[value.name] if _is_stored(value) else 1
            notes.NAME.set(value, value.name if count == 1 else f"{value.name}@{count}")


def stored(graph: Graph) -> dict[str, Value]:
    """By the names that `record_names` gave them."""
    named = ((notes.NAME.of(value), value) for value in all_values(graph) if _is_stored(value))
    return {name: value for name, value in named if name}


def data_of(value: Value) -> ir.TensorProtocol:
    data = ir.convenience.get_const_tensor(value)
    assert data is not None
    return data


def overwrite(value: Value, data: np.ndarray) -> None:
    """Change a stored tensor where it is, in its own type."""
    new = ir.tensor(data.astype(data_of(value).dtype.numpy()), name=value.name)
    if node := value.producer():
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", new))
    value.const_value = new


def hoist(graph: Graph, names: Iterable[str]) -> None:
    """Make these stored tensors initializers of the main graph. Other names are passed over."""
    held = {name: x for name, x in stored(graph).items() if x not in graph.outputs}
    moved = {n: held[n] for n in names if n in held and graph.initializers.get(n) is not held[n]}
    for value in all_values(graph) if moved else ():
        if value.name in moved:  # A subgraph may not reuse an outer name.
            value.const_value = walk.unnamed(value.const_value)
            value.name = walk.fresh_name("local")
    for name, old in moved.items():
        data, home = data_of(old), old.graph
        assert home is not None
        new = tensor(name, data.dtype, data.shape.numpy())
        new.const_value = walk.unnamed(data)
        notes.NAME.set(new, name)
        graph.register_initializer(new)
        same = _returned(home, new) if old.is_graph_output() else new
        old.replace_all_uses_with(same, replace_graph_outputs=True)
        if node := old.producer():
            walk.remove(node)
        else:
            del home.initializers[str(old.name)]


def _returned(body: Graph, outer: Value) -> Value:
    """A subgraph's result must be made inside it."""
    result = tensor(walk.fresh_name("stored"), outer.dtype, outer.shape)
    node = ir.Node("", "Identity", [outer], outputs=[result], name=walk.fresh_name("Identity"))
    if len(body):
        body.insert_before(body[0], node)
    else:
        body.append(node)
    return result


def _is_stored(value: Value) -> bool:
    if node := made_by(value, "Constant"):
        return not {"value", "value_float", "value_floats"}.isdisjoint(node.attributes)
    return value.is_initializer()
