"""Deriving a program's forward and backward graphs, and the values that pass between them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir import Value

import ortgrad.gradients  # noqa: F401
from ortgrad.autodiff.sweep import backward, dependency_masks, dependents
from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import look_through, produced_by, symbolic_value, tensor
from ortgrad.ops.routing import from_saved
from ortgrad.passes.library_operators import expand_library_operators
from ortgrad.passes.simplify import simplify
from ortgrad.passes.split import choose_saved, remove_markers
from ortgrad.targets.devices import DeviceTarget

Mask = tuple[bool, ...]


class ForwardSignature(NamedTuple):
    """How to connect a forward graph. `Derivation` explains the positions."""

    differentiable: Sequence[bool]  # For each output.
    feeds: list[int]  # The inputs that the graph reads.
    saved: list[int]  # The inputs and outputs that backward reads.
    is_size: list[bool]  # For each intermediate, whether it only holds sizes.


class BackwardSignature(NamedTuple):
    """How to connect a backward graph. It takes `intermediates`, then `feeds`, then cotangents."""

    intermediates: list[int]
    feeds: list[int]  # The program's inputs and outputs that the graph reads.
    cotangents: int
    # Pairs of an input's position and its gradient's index. The index counts the cotangents first,
    # and then the graph's outputs.
    gradients: list[tuple[int, int]]
    # After the split into stages: the numbers of the values that each stage reads, and of the
    # graph's outputs.
    reads: Sequence[list[int]] = ()
    results: Sequence[int] = ()


class Derivation:
    """The graphs for one set of inputs that require a gradient.

    A position counts the program's inputs and then its outputs. After the program's outputs, the
    forward graph returns the *intermediates*: the other values that backward reads.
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
        self._input_count = len(joint.inputs)
        self._wrt = [i for i, required in enumerate(requires_grad) if required]
        target.arrange(joint, [joint.inputs[i] for i in self._wrt])
        self._reach = dependency_masks(joint, joint.outputs, [joint.inputs[i] for i in self._wrt])
        self._differentiable = tuple(map(bool, self._reach))
        self._full = graph, gradients = self._sweep(self._differentiable)
        self._boundary = [*graph.inputs[: self._input_count], *graph.outputs[: len(self._reach)]]
        outputs = self._boundary[self._input_count :]
        self._saved = choose_saved(
            graph,
            outputs,
            list(gradients.values()),
            target.costs,
            {self._boundary[i] for i in editable},
            recompute=recompute,
        )
        self._intermediates = [value for value in self._saved if value not in outputs]

    def forward(self) -> tuple[ir.Graph, ForwardSignature]:
        """The forward graph, from the inputs that it reads to the outputs and intermediates."""
        graph, gradients = self._full
        inputs, outputs = self._boundary[: self._input_count], self._boundary[self._input_count :]
        used = _reads([*outputs, *self._intermediates], set()) | _size_inputs(graph)
        needed = _reads(list(gradients.values()), set(self._saved)) | _size_inputs(graph)
        signature = ForwardSignature(
            self._differentiable,
            [i for i, value in enumerate(inputs) if value in used],
            [i for i, value in enumerate(self._boundary) if value in needed],
            list(map(_is_size, self._intermediates)),
        )
        fed = [value for value in inputs if value in used]
        return walk.extract(graph, fed, [*outputs, *self._intermediates]), signature

    def backward(self, used_outputs: Mask) -> tuple[ir.Graph | None, BackwardSignature]:
        """The graph for the cotangents of these outputs, or None if it has nothing to compute."""
        graph, gradients = (
            self._full if used_outputs == self._differentiable else self._sweep(used_outputs)
        )
        names = {value.name for value in self._saved}
        saved = {value for node in graph for value in node.outputs if value.name in names}
        cotangents = graph.inputs[self._input_count :]
        # A gradient that equals a cotangent or another gradient is passed on without a copy.
        computed = [d for d in dict.fromkeys(gradients.values()) if d not in cotangents]
        indices = {value: i for i, value in enumerate([*cotangents, *computed])}
        op = Builder(graph)
        outputs = [op.Identity(d) for d in computed]
        used = {value.name: value for value in _reads(outputs, saved) | _size_inputs(graph)}
        intermediates, feeds = (
            {i: used[value.name] for i, value in enumerate(values) if value.name in used}
            for values in (self._intermediates, self._boundary)
        )
        gradient_indices = [(position, indices[d]) for position, d in gradients.items()]
        signature = BackwardSignature(
            list(intermediates), list(feeds), len(cotangents), gradient_indices
        )
        result = walk.extract(
            graph, [*intermediates.values(), *feeds.values(), *cotangents], outputs
        )
        return result if computed else None, signature

    def joint(self, used_outputs: Mask) -> ir.Graph:
        """One graph from all inputs and these outputs' cotangents to the outputs and gradients."""
        return self._sweep(used_outputs)[0]

    def differentiable_backward(
        self, used_outputs: Mask, reused: Sequence[int]
    ) -> tuple[ir.Graph, list[int], list[int]]:
        """The backward pass as a graph that is differentiable with respect to the program's inputs.

        The graph takes those inputs, then the saved values at `reused`, then the cotangents.
        Positions after the program's outputs are the intermediates'. Also returns the positions of
        the inputs whose data the graph still reads, and of the inputs whose gradients it computes.
        """
        joint = walk.extract(self._joint, self._joint.inputs, self._joint.outputs)
        expand_library_operators(joint, dependents(joint, (joint.inputs[i] for i in self._wrt)))
        graph, positions = self._with_gradients(joint, used_outputs)
        op, values = Builder(graph), [*self._boundary, *self._intermediates]
        named = {x.name: x for x in (*graph.inputs, *(y for node in graph for y in node.outputs))}
        placeholders = [
            tensor(walk.fresh_name("saved"), values[i].dtype, values[i].shape) for i in reused
        ]
        for position, placeholder in zip(reused, placeholders, strict=True):
            if value := named.get(values[position].name):
                consumers = list(value.uses())
                marked = from_saved(op, value, placeholder)
                for node, index in consumers:
                    node.replace_input_with(index, marked)
        graph.sort()
        inputs = [
            *graph.inputs[: self._input_count],
            *placeholders,
            *graph.inputs[self._input_count :],
        ]
        result = walk.extract(graph, inputs, graph.outputs[len(self._reach) :])
        unmarked = walk.extract(result, result.inputs, result.outputs)
        remove_markers(unmarked)
        return (
            result,
            [i for i, x in enumerate(unmarked.inputs[: self._input_count]) if x.uses()],
            positions,
        )

    def _sweep(self, used_outputs: Mask) -> tuple[ir.Graph, dict[int, Value]]:
        """A simplified copy with gradients, in which forward values keep their names."""
        graph, positions = self._with_gradients(self._joint, used_outputs)
        forward = walk.ancestors(graph.outputs[: len(self._reach)])
        remove_markers(graph)
        simplify(graph, frozen=forward)
        gradients = (look_through(y, "Identity") for y in graph.outputs[len(self._reach) :])
        return graph, dict(zip(positions, gradients, strict=True))

    def _with_gradients(self, joint: ir.Graph, used_outputs: Mask) -> tuple[ir.Graph, list[int]]:
        """A copy with the gradients as further outputs, and the positions of their inputs."""
        op = Builder(joint)
        chosen = [i for i, is_used in enumerate(used_outputs) if is_used]
        outputs = [joint.outputs[i] for i in chosen]
        seeds = [(y, tensor(walk.fresh_name("cotangent"), y.dtype, y.shape)) for y in outputs]
        reach = functools.reduce(operator.or_, (self._reach[i] for i in chosen), 0)
        positions = [position for bit, position in enumerate(self._wrt) if reach >> bit & 1]
        wrt = [joint.inputs[position] for position in positions]
        gradients = backward(op, seeds, wrt) if seeds else []
        results = [op.Identity(d or op.zeros_like(x)) for x, d in zip(wrt, gradients, strict=True)]
        inputs = [*joint.inputs, *(cotangent for _, cotangent in seeds)]
        graph = walk.extract(joint, inputs, [*joint.outputs, *results])
        walk.prune(joint)
        return graph, positions


def _reads(values: Sequence[Value], stop: set[Value]) -> set[Value]:
    """The graph inputs and the members of `stop` that are needed to compute `values`."""
    read = {*values, *(x for node in walk.ancestors(values, stop) for x in walk.operands(node))}
    return {value for value in read if value in stop or value.producer() is None}


def _size_inputs(graph: ir.Graph) -> set[Value]:
    """The inputs that are symbolic sizes. Every graph gets them, since kernels need them."""
    return {value for value in graph.inputs if symbolic_value(value)}


def _is_size(value: Value) -> bool:
    return symbolic_value(value) is not None or produced_by(value, "Shape", "Size") is not None
