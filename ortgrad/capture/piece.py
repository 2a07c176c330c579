"""Translating consecutive FX nodes to a *piece*: one ONNX graph, and the PyTorch work around it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir
import sympy
import torch
from onnx_ir import Value
from torch import fx

from ortgrad import torch_internals as internals
from ortgrad.capture import nodes as kinds
from ortgrad.capture.cond import trace_cond
from ortgrad.capture.eager_saves import Saves, eager_saves
from ortgrad.capture.memory import Memory
from ortgrad.capture.modes import SWITCHES, Modes, restored
from ortgrad.capture.symbolic import SYMBOLIC, TORCH_DTYPES, Call, Layout, free_symbols
from ortgrad.capture.tracer import Tracer
from ortgrad.capture.translator import Translator
from ortgrad.errors import UnsupportedError
from ortgrad.graph import walk
from ortgrad.graph.values import source
from ortgrad.ops.complex_pairs import each_part
from ortgrad.torch_internals import pytree


class Alias(NamedTuple):
    """A tensor that the piece returns: views of one of its inputs or of the graph's outputs."""

    position: int  # An index into the input tensors, followed by the outputs.
    views: tuple[Call, ...]


class Edit(NamedTuple):
    """An input tensor that is overwritten with one of the graph's outputs."""

    input: int
    output: int
    tracked: bool  # Whether autograd records the edit.
    counted: bool  # Whether eager bumps the tensor's version. An edit through `.data` does not.
    early: bool  # Whether eager finishes the edit before it saves the piece's last tensor.
    split: bool  # Whether eager edits the tensor both before and after that save.


@dataclass
class Piece:
    """Consecutive FX nodes, their ONNX graph, and how to feed it and rebuild their results."""

    nodes: Sequence[fx.Node]
    modes: Mapping[fx.Node, Modes]
    operands: list[fx.Node]  # The earlier nodes that the piece reads, in argument order.
    results: list[fx.Node]  # The piece's nodes that later nodes read, in the order returned.
    # The graph takes the tensors among the operands, then the draws, then the scalars.
    graph: ir.Graph
    tensors: list[int]  # The position among the operands of each input tensor.
    requires_grad: list[bool]
    draws: list[Call]
    scalars: list[Call]
    input_devices: list[torch.device]
    output_devices: list[torch.device]
    edits: list[Edit]
    returns: list[Any]  # For each result, a tree of aliases, expressions and constants.
    symbols: list[sympy.Symbol]
    # The tensors that eager does not save, so the user may edit them before backward runs. Each is
    # an index into the graph's inputs, followed by its outputs.
    editable: frozenset[int]
    reading: frozenset[int]  # The outputs whose backward pass, in eager, reads a saved tensor.
    work: int = 0  # The piece's arithmetic, at the sizes that it was captured with.

    @functools.cached_property
    def paired(self) -> list[int]:
        """The positions of the complex tensors, which the graph takes as pairs of reals."""
        examples = (kinds.example(self.operands[position]) for position in self.tensors)
        return [i for i, example in enumerate(examples) if example.is_complex()]

    def run_in_pytorch(self, operands: Sequence[Any]) -> list[Any]:
        env = dict(zip(self.operands, operands, strict=True))
        with restored():
            for node in self.nodes:
                if node.target not in SWITCHES:
                    self.modes[node].apply()
                    env[node] = kinds.execute(node, env)
        return [env[node] for node in self.results]


def trace_piece(
    nodes: Sequence[fx.Node], results: list[fx.Node], modes: Mapping[fx.Node, Modes], fake_mode: Any
) -> Piece:
    """Translate consecutive nodes. An UnsupportedError's source names the first that fails."""
    inside = set(nodes)
    used = (other for n in nodes if n.target not in SWITCHES for other in n.all_input_nodes)
    operands = [node for node in dict.fromkeys(used) if node not in inside]
    tensors = [node for node in operands if isinstance(kinds.example(node), torch.Tensor)]
    storages = Counter(internals.storage_id(t) for node in tensors for t in _strided(node))
    tracer = Tracer()
    env = {node: kinds.example(node) for node in operands}
    tracer.op.operands = list(env.values())
    pending = set(tensors)
    order: list[fx.Node] = []
    last_edits: dict[Memory, tuple[int, fx.Node]] = {}  # An input's edit count and last editor.
    first_editors: dict[Memory, fx.Node] = {}
    with restored(), fake_mode, internals.below_autograd():
        for node in nodes:
            if node.target in SWITCHES or (kinds.is_bookkeeping(node) and not node.users):
                continue
            tracer.op.source = kinds.source_of(node)
            try:
                for other in filter(pending.__contains__, node.all_input_nodes):
                    pending.remove(other)
                    order.append(other)
                    env[other] = _add_input(tracer, env[other], storages)
                env[node] = _trace_node(tracer, node, env, modes[node])
            except Exception as error:
                raise _blame(error, tracer) from error
            for block in (block for block in tracer.memories if block.edits):
                if last_edits.get(block, (0,))[0] != block.edits:
                    last_edits[block] = block.edits, node
                    first_editors.setdefault(block, node)
    saves = eager_saves(nodes, operands, modes, fake_mode)
    early = {block for block, (_, node) in last_edits.items() if saves.last and node <= saves.last}
    begun = {block for block, node in first_editors.items() if saves.last and node <= saves.last}
    return _finish(tracer, nodes, modes, operands, order, results, env, saves, early, begun - early)


def _strided(node: fx.Node) -> list[torch.Tensor]:
    return [tensor for tensor in kinds.tensors_of(node) if tensor.layout == torch.strided]


def _add_input(tracer: Tracer, example: torch.Tensor, storages: Counter[int]) -> torch.Tensor:
    layout = Layout.of(example)
    fake = torch.empty_strided(
        layout.shape, layout.stride, dtype=example.dtype, device=example.device
    )
    fake = fake.conj() if example.is_conj() else fake
    shared = storages[internals.storage_id(example)] > 1
    tracer.add_input(fake, requires_grad=example.requires_grad, shared=shared)
    return fake


def _trace_node(tracer: Tracer, node: fx.Node, env: dict[fx.Node, Any], modes: Modes) -> Any:
    modes.apply()
    tracer.autocast = tuple(kind for kind, enabled, _ in modes.autocast if enabled)
    if node.target is internals.COND:
        return trace_cond(tracer, node, env, _trace_node)
    with tracer:
        result = kinds.execute(node, env)
    results = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    for tensor, expected in zip(results, kinds.tensors_of(node), strict=False):
        tracer.view(tensor)
        if tensor.dtype != expected.dtype:
            raise UnsupportedError(f"it translates to {tensor.dtype}, not to {expected.dtype}")
    return result


def _blame(error: Exception, tracer: Tracer) -> UnsupportedError:
    """The error as an UnsupportedError that names the node being translated."""
    if isinstance(error, UnsupportedError):
        return UnsupportedError(error.reason, tracer.op.source)
    detail = str(error).strip().partition("\n")[0]
    reason = f"its translation to ONNX failed ({type(error).__name__}: {detail})"
    return UnsupportedError(reason, tracer.op.source)


def _finish(
    tracer: Tracer,
    nodes: Sequence[fx.Node],
    modes: Mapping[fx.Node, Modes],
    operands: list[fx.Node],
    tensors: list[fx.Node],
    results: list[fx.Node],
    env: Mapping[fx.Node, Any],
    saves: Saves,
    early: set[Memory],
    split: set[Memory],
) -> Piece:
    """Add the graph's outputs and build the piece. `early` and `split` are as in `Edit`."""
    op = tracer.op
    outputs: dict[Memory, tuple[int, tuple[Call, ...]]] = {}

    def export(block: Memory) -> tuple[int, tuple[Call, ...]]:
        """Make a memory an output, in eager's memory order. Return its position and its views."""
        if block not in outputs:
            order, paired = block.layout.order(), block.layout.paired
            value, views = block.value, []
            if block.input is None and order != sorted(order):
                inverse = sorted(range(len(order)), key=order.__getitem__)
                transpose = functools.partial(op.Transpose, perm=order)
                value = each_part(op, transpose, value) if paired else transpose(value)
                views = [Call.of(torch.permute, inverse)]
            op.graph.outputs.append(op.Identity(value))
            outputs[block] = len(outputs), (*[Call.of(torch.view_as_complex)] * paired, *views)
        return outputs[block]

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return internals.expression(leaf) if isinstance(leaf, SYMBOLIC) else leaf
        # Views are taken in PyTorch, where they cost nothing and keep sharing their memory.
        view = tracer.view(leaf)
        calls: list[Call] = []
        for step in view.steps:
            calls += [Call.of(torch.detach)] * step.detaches
            calls += [Call.of(step.func, *step.args, **step.kwargs)]
            calls += [Call.of(operator.getitem, step.index)] * (step.index is not None)
        if view.memory.input is not None:
            return Alias(view.memory.input, tuple(calls))
        position, views = export(view.memory)
        return Alias(len(tensors) + position, (*views, *calls))

    returns = pytree.tree_map(describe, [_plain(env[node]) for node in results])
    edited = [(i, block) for i, block in enumerate(tracer.memories) if block.edits]
    versions = internals.versions([env[node] for node in tensors])
    edits = [
        Edit(
            i,
            export(block)[0],
            block.autograd_saw_edit,
            versions[i] > 0,
            block in early,
            block in split,
        )
        for i, block in edited
    ]
    _refuse_unused_checks(op)
    scalars = [_scalar_tensor(expr, value) for expr, value in op.scalars.items()]
    extra_inputs = [*op.draws, *op.scalars.values()]
    tensor_inputs = [value for value in op.graph.inputs if value not in extra_inputs]
    op.graph.inputs.clear()
    op.graph.inputs.extend([*tensor_inputs, *extra_inputs])
    draws = list(op.draws.values())
    devices = [block.layout.device for block in tracer.memories] + op.draw_devices
    editable = {i for i, node in enumerate(tensors) if not saves.includes(saves.values.get(node))}
    unsaved, saved = set[int](), set[int]()
    reading = {edit.output for edit in edits if saves.last}
    for node in results:
        traced, eager = (pytree.tree_leaves(_plain(x.get(node))) for x in (env, saves.values))
        for leaf, eager_leaf in itertools.zip_longest(traced, eager):
            if isinstance(leaf, torch.Tensor) and (block := tracer.view(leaf).memory).input is None:
                output = outputs[block][0]
                group = saved if saves.includes(eager_leaf) else unsaved
                group.add(len(op.graph.inputs) + output)
                if saves.are_read_from(eager_leaf):
                    reading.add(output)
    # An input that the piece itself edits is cloned for each call, so it is not editable.
    editable = (editable - {edit.input for edit in edits}) | (unsaved - saved)
    return Piece(
        nodes=nodes,
        modes=modes,
        operands=operands,
        results=results,
        graph=op.graph,
        tensors=[operands.index(node) for node in tensors],
        requires_grad=[kinds.example(node).requires_grad for node in tensors],
        draws=draws,
        scalars=scalars,
        input_devices=devices + [torch.device("cpu")] * len(scalars),
        output_devices=[block.layout.device for block in outputs],
        edits=edits,
        returns=returns,
        symbols=sorted(free_symbols([draws, scalars, returns]), key=str),
        editable=frozenset(editable),
        reading=frozenset(reading),
        work=tracer.work,
    )


def _refuse_unused_checks(op: Translator) -> None:
    """Refuse an unused result that may raise, since the graph would drop the error with it.

    For example, user code may try a factorisation only to test a matrix.
    """
    used = walk.ancestors(op.graph.outputs) if op.may_raise else set()
    for value in op.may_raise:
        if (node := value.producer()) and node.graph is op.graph and node not in used:
            raise UnsupportedError("its result is not used, so only its error counts", source(node))


def _plain(value: Any) -> Any:
    """`torch.Size` is a leaf to pytree, which would hide the symbols in it."""
    return tuple(value) if isinstance(value, torch.Size) else value


def _scalar_tensor(expr: sympy.Basic, value: Value) -> Call:
    assert value.dtype is not None
    dtype = TORCH_DTYPES[value.dtype]
    return Call.of(torch.full, [1] * len(value.shape or ()), expr, dtype=dtype, device="cpu")
