"""Recomputing a subgraph in backward, from the values that its forward run recorded."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from onnx_ir import Graph, Node, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph import notes, walk
from ortgrad.graph.arithmetic import building
from ortgrad.graph.builder import Builder
from ortgrad.graph.functions import optional_output, rewrite
from ortgrad.graph.inference import set_partial_shape
from ortgrad.graph.loops import initializers
from ortgrad.graph.partial_shapes import partial_shape
from ortgrad.graph.values import DOMAIN, inputs, scalar, source

Fetch = Callable[[Builder, Value], Value]

_RANDOM_WORDS = ("Bernoulli", "Dropout", "Multinomial", "Random", "Sampling")


class Replay:
    """A copy of `body` in `op.graph`. `replay[value]` is the copy of one of its values.

    The body's random draws, and its inputs that are not in `given`, are placeholders until `close`.
    By then it is known which of them backward reads, and only those have to be recorded.
    """

    def __init__(
        self, op: Builder, body: Graph, given: Mapping[Value, Value] | None = None
    ) -> None:
        self._op = op
        self._placeholders: dict[Node, Value] = {}
        self._mapping = {**initializers(op, body), **(given or {})}
        for value in body.inputs:
            if value not in self._mapping:
                self._placeholder(value)
        for node in body:
            if not is_stochastic(node):
                op.copy([node], self._mapping)
            elif node.domain or walk.subgraphs(node):
                raise UnsupportedError(
                    "it draws at random inside a subgraph, and backward cannot record that draw",
                    source(node),
                    "Draw in the outermost If, Loop or Scan, or before it, and pass the result in.",
                )
            elif node.op_type == "Dropout":
                self._dropout(node)
            else:
                self._placeholder(node.outputs[0])

    def __getitem__(self, value: Value) -> Value:
        return self._mapping.get(value, value)

    def needed(self) -> list[Value]:
        """The body's values whose placeholders the finished graph reads."""
        walk.prune(self._op.graph)
        return [value for node, value in self._placeholders.items() if node.graph is not None]

    def close(self, outer: Builder, fetch: Fetch) -> None:
        """Replace the placeholder of each needed value by `fetch(op, value)`."""
        needed = set(self.needed())
        # The first builder cannot be reused: it caches constants that pruning has removed.
        op = Builder(self._op.graph, outer)
        for node, value in self._placeholders.items():
            if value in needed:
                rewrite(op, node, lambda op, node: fetch(op, self._placeholders[node]))

    def _placeholder(self, value: Value) -> Value:
        node = self._op.node("Recorded", [], {}, DOMAIN)
        self._placeholders[node] = value
        self._mapping[value] = copy = node.outputs[0]
        copy.type = value.type
        set_partial_shape(copy, partial_shape(value))
        return copy

    def _dropout(self, node: Node) -> None:
        op = self._op
        x, ratio, training = (value and self[value] for value in inputs(node, 3))
        kept = op.cast_like(self._placeholder(optional_output(node, 1)), x)
        ratio = op.cast_like(0.5 if ratio is None else ratio, x)
        with building(op):
            scale = op.Where(training, op.Reciprocal(1 - ratio), 1)
            self._mapping[node.outputs[0]] = op.like(x * (kept * scale), x)


def is_stochastic(node: Node) -> bool:
    """Whether a second run of the node may give another result."""
    if not node.domain and node.op_type == "Dropout":
        training = inputs(node, 3)[2]
        return training is not None and scalar(training) is not False
    if function := notes.FUNCTION.of(node):
        return any(map(is_stochastic, function))
    if node.domain != DOMAIN and any(word in node.op_type for word in _RANDOM_WORDS):
        return True
    return any(is_stochastic(inner) for body in walk.subgraphs(node) for inner in body)
