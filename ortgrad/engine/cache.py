"""The on-disk cache of lowered graphs."""

from __future__ import annotations

import io
import json
from typing import Any

import onnx_ir as ir

from ortgrad.autodiff.registry import templates
from ortgrad.graph import notes
from ortgrad.graph.values import symbolic_value
from ortgrad.runtime.lowered import Lowered
from ortgrad.store import Store, digest, open_store, source_digest


class GraphCache:
    """The entries of one captured graph. Each is a line of JSON, and then ONNX models."""

    def __init__(self, store: Store, identity: str) -> None:
        self._store, self._identity = store, identity

    def load(self, key: Any) -> tuple[list[Lowered], list[Any]] | None:
        """The graphs and the fields of their signature, or None on a miss."""
        data = self._store.read(digest(self._identity, key))
        if data is None:
            return None
        models = io.BytesIO(data)
        signature, descriptions = json.loads(models.readline())
        graphs = [Lowered.from_json([models.read(size), *rest]) for size, *rest in descriptions]
        return graphs, signature

    def store(self, key: Any, graphs: list[Lowered], signature: tuple[Any, ...]) -> None:
        descriptions = [[len(graph.model), *graph[1:]] for graph in graphs]
        header = json.dumps([signature, descriptions]).encode() + b"\n"
        data = header + b"".join(graph.model for graph in graphs)
        self._store.write(digest(self._identity, key), data)


def open_cache(graph: ir.Graph, target: Any, *options: Any) -> GraphCache | None:
    """The cache for this graph, or None if it cannot be cached. `target` is the target's key."""
    store = open_store()
    rules = [(*key, rule.__module__, getattr(rule, "__name__", "")) for *key, rule in templates()]
    # A user's template may depend on anything, so no key can cover it.
    if not (store and target and all(str(rule[3]).startswith("ortgrad.") for rule in rules)):
        return None
    return GraphCache(
        store, digest(source_digest(), target, options, rules, _fingerprint(graph, {}))
    )


def _fingerprint(graph: ir.Graph, numbers: dict[Any, int]) -> list[Any]:
    """A description of what a graph computes. Numbers replace names, which vary between runs."""

    def number(thing: Any) -> int:
        return numbers.setdefault(thing, len(numbers))

    def describe(value: ir.Value) -> Any:
        shape = value.shape and [d if isinstance(d, int) else [number(d)] for d in value.shape]
        symbolic = [d if isinstance(d, int) else [number(d)] for d in symbolic_value(value) or ()]
        return number(value), value.dtype, shape, symbolic

    def describe_attribute(attribute: ir.Attr) -> Any:
        data = attribute.value
        if isinstance(data, ir.TensorProtocol):
            return data.dtype, data.shape, data.tobytes()
        return _fingerprint(data, numbers) if isinstance(data, ir.Graph) else data

    signature: list[Any] = [list(map(describe, graph.inputs))]
    for node in graph:
        attributes = [
            (name, describe_attribute(attribute)) for name, attribute in node.attributes.items()
        ]
        source = notes.SOURCE.of(node)  # Errors and profiles name the user's lines.
        edges = list(map(number, node.inputs)), list(map(describe, node.outputs))
        signature.append((node.domain, node.op_type, node.version, attributes, edges, source))
    return [*signature, list(map(number, graph.outputs))]
