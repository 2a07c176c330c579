"""Deriving a program's forward and backward graphs, and what passes between them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import Value

import ortgrad.gradients  # noqa: F401
from ortgrad.autodiff.sweep import backward, connections, dependents
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import behind, made_by, symbolic_value, tensor
from ortgrad.ops.routing import recalled
from ortgrad.passes.opening import open_library_operators
from ortgrad.passes.simplify import simplify
from ortgrad.passes.split import choose_saved, remove_markers
from ortgrad.targets.devices import DeviceTarget

Mask = tuple[bool, ...]


class ForwardSignature(NamedTuple):
    """How to connect a forward graph. `Derivation` explains the positions."""

    differentiable: Sequence[bool]  # For each output.
    feeds: list[int]  # The inputs that it reads.
    saved: list[int]  # The inputs and outputs that backward reads.
    sizes: list[bool]  # For each inner value, whether it only holds sizes.


class BackwardSignature(NamedTuple):
    """A backward graph takes inner values, then inputs and outputs, then cotangents."""

    inner: list[int]
    feeds: list[int]
    cotangents: int
    # An input's position, and its gradient's among the cotangents and then the graph's outputs.
    gradients: list[tuple[int, int]]
    # Once it is cut in stages, the numbers of what each reads, and of the graph's outputs.
    reads: Sequence[list[int]] = ()
    results: Sequence[int] = ()


class Derivation:
    """The graphs for one set of wanted gradients.

    Positions count along the pool: the program's inputs, then its outputs. The forward graph also
    returns the inner values that backward reads.
    """

    def __init__(
        self,
        graph: ir.Graph,
        requires_grad: Mask,
        target: DeviceTarget,
        editable: Collection[int],
        *,
        recompute: bool,
    ) -> None:
        self._joint = joint = walk.extract(graph, graph.inputs, graph.outputs)
        simplify(joint)
        self._count = len(joint.inputs)
        self._wrt = [i for i, wanted in enumerate(requires_grad) if wanted]
        target.arrange(joint, [joint.inputs[i] for i in self._wrt])
        self._reach = connections(joint, joint.outputs, [joint.inputs[i] for i in self._wrt])
        self._differentiable = tuple(map(bool, self._reach))
        self._full = graph, gradients = self._sweep(self._differentiable)
        self._pool = [*graph.inputs[: self._count], *graph.outputs[: len(self._reach)]]
        outputs = self._pool[self._count :]
        self._saved = choose_saved(
            graph,
            outputs,
            list(gradients.values()),
            target.costs,
            {self._pool[i] for i in editable},
            recompute=recompute,
        )
        self._inner = [value for value in self._saved if value not in outputs]

    def forward(self) -> tuple[ir.Graph, ForwardSignature]:
        graph, gradients = self._full
        inputs, outputs = self._pool[: self._count], self._pool[self._count :]
        used = _reads([*outputs, *self._inner], set()) | _sizes(graph)
        needed = _reads(list(gradients.values()), set(self._saved)) | _sizes(graph)
        signature = ForwardSignature(
            self._differentiable,
            [i for i, value in enumerate(inputs) if value in used],
            [i for i, value in enumerate(self._pool) if value in needed],
            list(map(_is_size, self._inner)),
        )
        fed = [value for value in inputs if value in used]
        return walk.extract(graph, fed, [*outputs, *self._inner]), signature

    def backward(self, present: Mask) -> tuple[ir.Graph | None, BackwardSignature]:
        """The graph for these cotangents, or None if there is nothing to compute."""
        graph, gradients = self._full if present == self._differentiable else self._sweep(present)
        names = {value.name for value in self._saved}
        saved = {value for node in graph for value in node.outputs if value.name in names}
        cotangents = graph.inputs[self._count :]
        # A gradient that is a cotangent, or another gradient, is passed on without a copy.
        computed = [d for d in dict.fromkeys(gradients.values()) if d not in cotangents]
        where = {value: i for i, value in enumerate([*cotangents, *computed])}
        op = Builder(graph)
        outputs = [op.Identity(d) for d in computed]
        used = {value.name: value for value in _reads(outputs, saved) | _sizes(graph)}
        inner, feeds = (
            {i: used[value.name] for i, value in enumerate(values) if value.name in used}
            for values in (self._inner, self._pool)
        )
        places = [(position, where[d]) for position, d in gradients.items()]
        signature = BackwardSignature(list(inner), list(feeds), len(cotangents), places)
        result = walk.extract(graph, [*inner.values(), *feeds.values(), *cotangents], outputs)
        return result if computed else None, signature

    def joint(self, present: Mask) -> ir.Graph:
        """Outputs and gradients at once, from all the inputs and these cotangents."""
        return self._sweep(present)[0]

    def whole_backward(
        self, present: Mask, known: Sequence[int]
    ) -> tuple[ir.Graph, list[int], list[int]]:
        """The backward pass as a graph that can be differentiated, down to the program's inputs.

        It takes those inputs, then the data of the values at `known`, then the cotangents. Past the
        pool, positions count on through the inner values. It also returns the positions of the
        inputs whose data it still reads, and of those that it has gradients for.
        """
        joint = walk.extract(self._joint, self._joint.inputs, self._joint.outputs)
        open_library_operators(joint, dependents(joint, (joint.inputs[i] for i in self._wrt)))
        graph, positions = self._extend(joint, present)
        op, values = Builder(graph), [*self._pool, *self._inner]
        named = {x.name: x for x in (*graph.inputs, *(y for node in graph for y in node.outputs))}
        records = [
            tensor(walk.fresh_name("saved"), values[i].dtype, values[i].shape) for i in known
        ]
        for position, record in zip(known, records, strict=True):
            if value := named.get(values[position].name):
                readers = list(value.uses())
                marked = recalled(op, value, record)
                for node, index in readers:
                    node.replace_input_with(index, marked)
        graph.sort()
        given = [*graph.inputs[: self._count], *records, *graph.inputs[self._count :]]
        result = walk.extract(graph, given, graph.outputs[len(self._reach) :])
        bare = walk.extract(result, result.inputs, result.outputs)
        remove_markers(bare)
        return result, [i for i, x in enumerate(bare.inputs[: self._count]) if x.uses()], positions

    def _sweep(self, present: Mask) -> tuple[ir.Graph, dict[int, Value]]:
        """A simplified copy with gradients, in which forward values keep their names."""
        graph, positions = self._extend(self._joint, present)
        forward = walk.ancestors(graph.outputs[: len(self._reach)])
        remove_markers(graph)
        simplify(graph, frozen=forward)
        gradients = (behind(y, "Identity") for y in graph.outputs[len(self._reach) :])
        return graph, dict(zip(positions, gradients, strict=True))

    def _extend(self, joint: ir.Graph, present: Mask) -> tuple[ir.Graph, list[int]]:
        op = Builder(joint)
        chosen = [i for i, given in enumerate(present) if given]
        outputs = [joint.outputs[i] for i in chosen]
        seeds = [(y, tensor(walk.fresh_name("cotangent"), y.dtype, y.shape)) for y in outputs]
        reach = functools.reduce(operator.or_, (self._reach[i] for i in chosen), 0)
        positions = [position for bit, position in enumerate(self._wrt) if reach >> bit & 1]
        wrt = [joint.inputs[position] for position in positions]
        found = backward(op, seeds, wrt) if seeds else []
        results = [op.Identity(d or op.zeros_like(x)) for x, d in zip(wrt, found, strict=True)]
        given = [*joint.inputs, *(cotangent for _, cotangent in seeds)]
        graph = walk.extract(joint, given, [*joint.outputs, *results])
        walk.prune(joint)
        return graph, positions


def _reads(values: Sequence[Value], stop: set[Value]) -> set[Value]:
    """The graph inputs, and those of `stop`, that computing `values` reads."""
    read = {*values, *(x for node in walk.ancestors(values, stop) for x in walk.operands(node))}
    return {value for value in read if value in stop or value.producer() is None}


def _sizes(graph: ir.Graph) -> set[Value]:
    """Every graph gets these inputs, from which kernels tell their tensors' shapes."""
    return {value for value in graph.inputs if symbolic_value(value)}


def _is_size(value: Value) -> bool:
    return symbolic_value(value) is not None or made_by(value, "Shape", "Size") is not None
