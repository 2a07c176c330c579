"""Cutting Dynamo's graph into pieces for ONNX Runtime, with PyTorch running what lies between.

Nodes keep their order, so edits, hooks and random draws happen as they do in eager.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, cast

import sympy
import torch
from torch import fx

from ortgrad import torch_internals as internals
from ortgrad.capture import nodes as kinds
from ortgrad.capture.checkpoints import adopt, checkpoint
from ortgrad.capture.data_sizes import count_first
from ortgrad.capture.fallback_regions import left_to_pytorch
from ortgrad.capture.modes import modes_by_node, restored
from ortgrad.capture.piece import Piece, trace_piece
from ortgrad.capture.symbolic import SYMBOLIC
from ortgrad.capture.tracer import SHARED_EDIT
from ortgrad.errors import UnsupportedError

# Compiles a piece to a function of its symbols' values and its operands.
Compiler = Callable[[Piece], Callable[..., Sequence[Any]]]


@dataclass
class Partition:
    module: fx.GraphModule
    pieces: list[Piece] = field(default_factory=list)
    fallbacks: list[UnsupportedError] = field(default_factory=list)


def partition(module: fx.GraphModule, fake_mode: Any, compiler: Compiler) -> Partition:
    """Replace each longest run of nodes that `compiler` accepts by one call."""
    count_first(module)
    nodes = [node for node in module.graph.nodes if node.op.startswith("call_")]
    return _Partitioner(module, fake_mode, compiler).run(nodes)


class _Partitioner:
    """Builds a new FX graph, in which a call replaces each piece and other nodes are copied."""

    def __init__(self, module: fx.GraphModule, fake_mode: Any, compiler: Compiler) -> None:
        self.module, self.fake_mode, self.compiler = module, fake_mode, compiler
        self.modes = modes_by_node(module.graph.nodes)
        self.graph = fx.Graph()
        self.env: dict[fx.Node, fx.Node] = {}  # From the old graph's nodes to the new graph's.
        # Where each symbol's value can be read: a node, and an axis if the node is a tensor.
        self.origins: dict[sympy.Symbol, tuple[fx.Node, int | None]] = {}
        self.refused: dict[fx.Node, UnsupportedError] = {}
        self.alone: set[fx.Node] = set()  # Nodes that must each be a piece of their own.
        self.result = Partition(module)

    def run(self, nodes: list[fx.Node]) -> Partition:
        regions = left_to_pytorch(nodes)
        self.refused |= regions
        for node in self.module.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self._keep(node)
        for node in filter(_reads_float_argument, nodes):
            self._keep(node)
        rest = [node for node in nodes if node not in self.env]
        while rest:
            run = self._longest_run(list(takewhile(lambda node: node not in regions, rest)))
            if not any(map(kinds.touches_tensors, run)):
                run = run or rest[:1]
                for node in run:
                    self._keep(node)
            elif not self._replace(run):
                continue
            rest = rest[len(run) :]
        self._keep(self.module.graph.output_node())
        self.result.module = fx.GraphModule(self.module, self.graph)
        return self.result

    def _longest_run(self, nodes: list[fx.Node]) -> list[fx.Node]:
        """The longest prefix of `nodes` that may become one piece."""
        run: dict[fx.Node, None] = {}
        # A piece yields its gradients all at once. Under DDP it ends with each bucket, so that
        # one bucket's all-reduce overlaps the next piece's backward pass.
        bucket_left, weights = internals.ddp_bucket_bytes(), set[fx.Node]()
        devices: set[torch.device] = set()
        for node in nodes:
            if new := set(filter(kinds.is_weight, node.all_input_nodes)) - weights:
                if bucket_left <= 0:
                    break
                weights |= new
                bucket_left -= sum(kinds.example(weight).nbytes for weight in new)
            # Autograd sees only the tensors between pieces, so an observable gradient ends a piece.
            inner = filter(run.__contains__, node.all_input_nodes)
            if kinds.requires_grad(node) and any(map(kinds.has_observable_gradient, inner)):
                break
            if not kinds.is_bookkeeping(node):
                # A piece takes no tuples, so PyTorch unpacks those that come from outside it.
                if kinds.stays_in_pytorch(node) or (_unpacks(node) and node.args[0] not in run):
                    break
                if devices and kinds.devices(node) and kinds.devices(node) != devices:
                    break  # A piece has one device.
                devices = kinds.devices(node) or devices
                if reason := kinds.obstacle(node):
                    self.refused[node] = UnsupportedError(reason, kinds.source_of(node))
                if node in self.refused or (node in self.alone and run):
                    break
            run[node] = None
            if node in self.alone:
                break
        return list(run)

    def _replace(self, run: list[fx.Node]) -> bool:
        """Replace the run by a piece, or else mark the node that prevents it and return False."""
        inside, later = set(run), self._bookkeeping(run)
        results = [
            node
            for node in run
            if node not in later and any(u in later or u not in inside for u in node.users)
        ]
        try:
            piece = trace_piece(run, results, self.modes, self.fake_mode)
            if any(map(_is_reshaped_in_place, piece.operands)):
                raise UnsupportedError("it reads a tensor whose shape changes in place")
            if missing := [symbol for symbol in piece.symbols if symbol not in self.origins]:
                raise UnsupportedError(f"no input gives the size {missing[0]}")
            function = self.compiler(piece)
        except UnsupportedError as error:
            self._refuse(run, error)
            return False
        self.result.pieces.append(piece)
        sizes = tuple(self._read(*self.origins[symbol]) for symbol in piece.symbols)
        call = self.graph.call_function(function, (sizes, *map(self.env.get, piece.operands)))
        for index, node in enumerate(results):
            self.env[node] = self.graph.call_function(operator.getitem, (call, index))
        for node in filter(later.__contains__, run):
            self._keep(node)
        return True

    def _bookkeeping(self, run: list[fx.Node]) -> set[fx.Node]:
        """The nodes that run after the piece: mode switches, and numbers used outside it."""
        inside, later = set(run), set()
        for node in filter(kinds.is_bookkeeping, reversed(run)):
            wanted = any(user in later or user not in inside for user in node.users)
            if wanted or not kinds.is_arithmetic(node):
                later.add(node)
        return later

    def _refuse(self, run: list[fx.Node], error: UnsupportedError) -> None:
        computing = [node for node in run if not kinds.is_bookkeeping(node)]
        culprit = [node for node in computing if error.source and node.name == error.source.key]
        if error.reason == SHARED_EDIT and culprit and culprit[0] not in self.alone:
            # Perhaps only its neighbours read the other tensor, so try the edit in a piece alone.
            self.alone.add(culprit[0])
            return
        # Nodes with the same signature would fail too, and each would cost a compilation.
        similar = [n for n in computing if culprit and _signature(n) == _signature(culprit[0])]
        for node in similar or computing:
            self.refused[node] = UnsupportedError(error.reason, kinds.source_of(node))

    def _keep(self, node: fx.Node) -> None:
        """Copy a node to the new graph, where PyTorch runs it."""
        self.env[node] = self.graph.node_copy(node, self.env.__getitem__)
        if node.target is checkpoint:
            self._checkpoint(node)
        elif kinds.name_of(node) == "tag_activation_checkpoint":
            self.result.fallbacks.append(adopt(self.env[node]))
        elif node in self.refused:
            self.result.fallbacks.append(self.refused[node])
        value = kinds.example(node)
        dense = isinstance(value, torch.Tensor) and not value.is_nested
        for axis, size in enumerate(value.shape) if dense else [(None, value)]:
            if isinstance(size, SYMBOLIC) and internals.expression(size).is_Symbol:
                self.origins.setdefault(internals.expression(size), (node, axis))

    def _checkpoint(self, node: fx.Node) -> None:
        """Compile a checkpoint's body."""
        body = getattr(self.module, str(node.all_input_nodes[0].target))
        with restored():
            self.modes[node].apply()
            if node.kwargs.get("use_reentrant") is not False:
                arguments = cast(list[fx.Node], node.kwargs["arguments"])
                torch.set_grad_enabled(
                    self.modes[node].grad and any(map(kinds.requires_grad, arguments))
                )
            inner = partition(body, self.fake_mode, self.compiler)
        self.result.pieces += inner.pieces
        self.result.fallbacks += inner.fallbacks

        def checkpointed(*operands: Any, **options: Any) -> Any:
            return checkpoint(inner.module.forward, *operands, **options)

        call = self.env[node]
        call.target, call.args = checkpointed, call.args[1:]

    def _read(self, node: fx.Node, axis: int | None) -> fx.Node:
        kept = self.env[node]
        return kept if axis is None else self.graph.call_method("size", (kept, axis))


def _reads_float_argument(node: fx.Node) -> bool:
    """Whether the node reads a varying Python float, which Dynamo passes as a tensor."""
    if kinds.name_of(node) != "item" or node.meta.get("unbacked_bindings"):
        return False
    return all(other.op == "placeholder" for other in node.all_input_nodes)


def _is_reshaped_in_place(node: fx.Node) -> bool:
    """Dynamo's example of such a tensor has only its final shape, so it cannot be traced."""
    names = ("as_strided_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_")
    return any(kinds.name_of(user) in names and user.args[0] is node for user in node.users)


def _unpacks(node: fx.Node) -> bool:
    """Whether the node takes an item or an attribute of something that is not a tensor."""
    unpacks = node.target is operator.getitem or node.target is getattr
    return unpacks and not any(
        isinstance(kinds.example(other), torch.Tensor) for other in node.all_input_nodes
    )


def _signature(node: fx.Node) -> Any:
    def signature(other: fx.Node) -> Any:
        return [(t.dtype, t.dim(), t.requires_grad) for t in kinds.tensors_of(other)]

    return node.target, repr(fx.map_arg((node.args, node.kwargs), signature))
