"""Finding the first operator that differs from eager.

The module is captured again and run in PyTorch. Each operator is compared alone, on the inputs that
it gets in that run, so that neither an earlier error nor a kink affects its result.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ortgrad import torch_internals as internals
from ortgrad.capture import nodes as kinds
from ortgrad.capture.modes import SWITCHES, modes_by_node
from ortgrad.checking.comparison import Comparison, coarsest
from ortgrad.checking.repeated_step import Outcome, RepeatedStep
from ortgrad.checking.result import Culprit
from ortgrad.checking.templates import templates_used
from ortgrad.engine.options import Options
from ortgrad.errors import FallbackWarning, UnsupportedError
from ortgrad.module.backend import Backend
from ortgrad.module.compiled_call import Args, CompiledCall, Kwargs, compile_with_breaks
from ortgrad.torch_internals import pytree

Values = dict[fx.Node, Any]


class OperatorSearch:
    def __init__(self, step: RepeatedStep, options: Options) -> None:
        self._step = step
        self._options = Options(recompute=options.recompute, kernels=options.kernels)
        self._capture = compile_with_breaks(self._backend, dynamic=False)
        self._compiled: dict[Any, tuple[fx.GraphModule, Backend, CompiledCall]] = {}
        self._examine: Callable[[fx.Node, Values], Culprit | None] | None = None
        self.culprit: Culprit | None = None
        self.precision = torch.float64  # The coarsest type that any operator has computed in.

    def try_operators(self) -> Outcome:
        """Look for an operator that differs alone. Returns the captured graph's own outcome."""
        return self._run(self._try_alone)

    def try_combinations(self) -> None:
        """Look for the shortest prefix of a graph that differs: a rewrite may span operators."""
        self._run(self._try_prefixes)

    def _run(self, examine: Callable[[fx.Node, Values], Culprit | None]) -> Outcome:
        def call(module: Any, args: Args, kwargs: Kwargs) -> Any:
            self._examine = examine
            try:
                return self._capture(module, args, kwargs)
            finally:
                self._examine = None  # A checkpoint runs the graph again in backward.

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            return self._step.run(call)

    def _backend(self, module: fx.GraphModule, _: Any) -> Callable[..., Any]:
        return lambda *args: _Interpreter(module, self._visit).run(*args)

    def _visit(self, node: fx.Node, values: Values) -> None:
        if self._examine and not self.culprit:
            self.precision = coarsest(
                [*kinds.tensors_of(node), torch.empty(0, dtype=self.precision)]
            )
            self.culprit = self._examine(node, values)

    def _try_alone(self, node: fx.Node, values: Values) -> Culprit | None:
        return self._try([node], values) if _computes(node) else None

    def _try_prefixes(self, node: fx.Node, values: Values) -> Culprit | None:
        nodes = [other for other in node.graph.nodes if other.op.startswith("call_")]
        if node is not nodes[0]:
            return None
        modes = modes_by_node(node.graph.nodes)
        ends = [i for i, n in enumerate(nodes) if _computes(n) and modes[n] == modes[node]]
        shortest = None
        middle = len(ends) - 1  # Try the whole graph first. If it agrees, the search ends.
        while ends:
            if culprit := self._try(nodes[: ends[middle] + 1], values):
                shortest, ends = culprit, ends[:middle]
            else:
                ends = ends[middle + 1 :]
            middle = len(ends) // 2
        return shortest

    def _try(self, nodes: Sequence[fx.Node], values: Values) -> Culprit | None:
        """Compare consecutive nodes with eager, and blame the last if they differ."""
        segment, operands = _segment(nodes)
        args = tuple(values[n] if n in values else _attribute(n) for n in operands)
        key = segment.code, repr(pytree.tree_map_only(Tensor, _signature, args))
        if key not in self._compiled:  # Repeated layers share their compilations.
            backend = Backend(self._options)
            self._compiled[key] = segment, backend, CompiledCall(backend.policy, backend)
        segment, backend, compiled = self._compiled[key]
        step = RepeatedStep(segment.forward, args, {})
        with _outside_checkpoints():
            try:
                comparison = Comparison(step, step.run(compiled))
            except UnsupportedError:  # The wrapper would run these nodes in PyTorch.
                return None
            comparison.allow_for_rounding(coarsest(t for n in nodes for t in kinds.tensors_of(n)))
        wrong = [row for row in comparison.rows if not row.ok]
        if not wrong:
            return None
        where, templates = kinds.source_of(nodes[-1]), list[str]()
        differs = "gradient" if all(row.kind == "gradient" for row in wrong) else "output"
        for piece in backend.graphs[-1].pieces if differs == "gradient" else ():
            pairs = zip(piece.graph.inputs, piece.requires_grad, strict=False)
            templates += templates_used(piece.graph, [x for x, wanted in pairs if wanted])
        error = max(
            row.error for row in wrong if (row.kind == "gradient") == (differs == "gradient")
        )
        return Culprit(where.operator, where.line, where.module, differs, error, tuple(templates))


class _Interpreter(fx.Interpreter):
    """Passes each call node to `visit` before running it, inside checkpoints too."""

    def __init__(self, module: fx.GraphModule, visit: Callable[[fx.Node, Values], None]) -> None:
        super().__init__(module)
        self._visit, self.extra_traceback = visit, False

    def run_node(self, node: fx.Node) -> Any:
        if kinds.name_of(node) == "tag_activation_checkpoint":
            (body, *args), _ = self.fetch_args_kwargs_from_env(node)
            return _Interpreter(body, self._visit).run(*args)
        if node.op.startswith("call_"):
            self._visit(node, self.env)
        return super().run_node(node)


def _computes(node: fx.Node) -> bool:
    inputs = [kinds.example(other) for other in node.all_input_nodes]
    unpacks = kinds.name_of(node) == "getitem" and not isinstance(inputs[0], Tensor)
    return not (
        unpacks or node.target in SWITCHES or kinds.stays_in_pytorch(node) or kinds.obstacle(node)
    )


def _segment(nodes: Sequence[fx.Node]) -> tuple[fx.GraphModule, list[fx.Node]]:
    """Extract the nodes as a module that returns what later nodes use. Also returns its inputs."""
    graph, inside = fx.Graph(), set(nodes)
    operands = list({n: None for node in nodes for n in node.all_input_nodes if n not in inside})
    env = {node: graph.placeholder(f"x{i}") for i, node in enumerate(operands)}
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
        env[node] = graph.create_node(node.op, node.target, args, kwargs)
    live = [n for n in nodes if kinds.tensors_of(n) and not inside.issuperset(n.users)]
    graph.output([graph.call_function(_materialised, (env[node],)) for node in live])
    return fx.GraphModule(torch.nn.Module(), graph), operands


def _materialised(result: Any) -> Any:
    """Copy a result. A view that leaves a graph is made in PyTorch, and would not be tested."""
    if isinstance(result, list | tuple):
        return [_materialised(item) for item in result]
    if isinstance(result, Tensor):
        return result.clone(memory_format=torch.contiguous_format)
    return result


def _attribute(node: fx.Node) -> Any:
    return functools.reduce(getattr, str(node.target).split("."), node.graph.owning_module)


def _signature(x: Tensor) -> Any:
    return x.dtype, x.shape, x.requires_grad


def _outside_checkpoints() -> contextlib.AbstractContextManager[Any]:
    if not internals.saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
