"""Calls of a module's methods other than `forward` through the wrapper.

A method that computes with the module's weights, such as `encode`, is captured like `forward`. A
method that drives the model, such as `generate`, runs as Python, and each layer that it calls is
captured.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ortgrad import dynamo_internals as dynamo
from ortgrad.capture import nodes as kinds
from ortgrad.capture.patches import Patches
from ortgrad.errors import UnsupportedError
from ortgrad.module import dynamo_patches, work_meter
from ortgrad.module.backend import Backend
from ortgrad.module.compiled_call import (
    Args,
    CompiledCall,
    Kwargs,
    definition_site,
    too_many_recompiles,
)
from ortgrad.torch_internals import COMPILED_CALL, pytree

# More calls of one layer suggest a sampling loop, which would take too long to unroll.
_MAX_CALLS = 8
# A method may keep a log or a counter, which would make each call a new graph.
_MAX_GRAPHS = 8
_PRODUCTS = ("Mm", "Addmm", "Bmm", "Baddbmm", "Mv", "Convolution", "ScaledDotProduct")
_Call = Callable[[nn.Module], Callable[..., Any] | None]
_router = contextvars.ContextVar[_Call | None]("router", default=None)


class Methods:
    """The compiled calls of one wrapper's methods, and of the layers that they call."""

    def __init__(self, module: nn.Module, backend: Backend) -> None:
        self._module, self._backend = module, backend
        self._methods: dict[Callable[..., Any], _Method] = {}
        self._layers: dict[type, CompiledCall] = {}

    def call(self, function: Callable[..., Any], owner: Any, args: Args, kwargs: Kwargs) -> Any:
        """Call a method. `owner` is its `self` if it runs as Python."""
        if function not in self._methods:
            self._methods[function] = _Method(function, self._module, self._backend)
        method = self._methods[function]
        if method.captures and _tensors((args, kwargs)):
            with unrouted():
                result = method(types.MethodType(function, self._module), args, kwargs)
            if result is not _AS_PYTHON:
                return result
        with _routed(self._route):
            return method.run_as_python(owner, args, kwargs)

    def _route(self, layer: nn.Module) -> Callable[..., Any] | None:
        """The compiled call of one of the module's layers that has weights, or else None."""
        has_weights = next(layer.parameters(), None) is not None
        if not (has_weights and any(layer is member for member in self._module.modules())):
            return None
        if type(layer) not in self._layers:
            backend = self._backend
            self._layers[type(layer)] = CompiledCall(backend.policy, backend, restarts=True)

        def call(*args: Any, **kwargs: Any) -> Any:
            with unrouted():
                return self._layers[type(layer)](layer, args, kwargs)

        return call


_AS_PYTHON = object()


class _Method(CompiledCall):
    """One method's compiled call. It runs nothing and returns `_AS_PYTHON` if capture fails."""

    backend: Backend

    def __init__(self, function: Callable[..., Any], module: nn.Module, backend: Backend) -> None:
        super().__init__(backend.policy, backend, restarts=True)
        self._function, self._module = function, module
        members = (module.named_children(), module.named_parameters(recurse=False))
        weighted = {name for named in members for name, _ in named}
        self.captures = not weighted.isdisjoint(_names(function, type(module), set()))
        self._graphs = 0
        self._checked = False  # Whether a run as Python has been checked for products.
        self._cause = UnsupportedError(
            "it is captured only if it takes a tensor and names one of the module's layers",
            definition_site(function),
        )

    def run_as_python(self, owner: Any, args: Args, kwargs: Kwargs) -> Any:
        """Run the method, and report a fallback if it trains through products in PyTorch."""
        if self._checked or not torch.is_grad_enabled():
            return self._function(owner, *args, **kwargs)
        with self.policy.measuring(self._function), work_meter.counting_pytorch():
            result = self._function(owner, *args, **kwargs)
            if _has_product(_tensors(result), _tensors((args, kwargs))):
                self.policy.fall_back(self._cause)
            else:
                work_meter.discard()
        self._checked = True
        return result

    def _call_whole(self, method: Any, args: Args, kwargs: Kwargs) -> Any:
        count = len(self.backend.graphs)
        with dynamo_patches.watching_calls(functools.partial(self._on_call, Counter[int]())):
            result = super()._call_whole(method, args, kwargs)
        for graph in self.backend.graphs[count:]:
            self._graphs += 1
            operands = (kinds.example(node) for piece in graph.pieces for node in piece.operands)
            # A method that uses no weights only prepares data, which is not worth a graph.
            self.captures &= any(isinstance(x, nn.Parameter) for x in operands)
        if self._graphs >= _MAX_GRAPHS:
            self.captures, self._cause = False, too_many_recompiles(self._function)
        return result

    def _on_call(self, counts: Counter[int], layer: nn.Module) -> None:
        if layer is self._module:
            dynamo.break_graph("a call of the whole model")
        counts[id(layer)] += next(layer.parameters(), None) is not None
        if counts[id(layer)] > _MAX_CALLS:
            dynamo.break_graph("a loop over one layer")

    def _without_graph(self, cause: UnsupportedError, *_: Any, breaks: bool) -> Any:
        self.captures, self._cause = False, cause
        return _AS_PYTHON


def _names(function: Any, owner: type, seen: set[Any]) -> set[str]:
    """The names in a function's code, in what it decorates, and in the methods that it names."""
    if not inspect.isfunction(function) or function in seen:
        return set()
    seen.add(function)
    codes, names = [function.__code__], set[str]()
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        codes += filter(inspect.iscode, code.co_consts)
    reached = [inspect.getattr_static(owner, name, None) for name in names]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            reached.append(cell.cell_contents)
    return names.union(*(_names(other, owner, seen) for other in reached))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _has_product(results: list[Tensor], arguments: list[Tensor]) -> bool:
    """Whether autograd has recorded a matrix product or the like between arguments and results."""
    pending: list[Any] = [y.grad_fn for y in results]
    seen = {None, *(x.grad_fn for x in arguments)}
    while pending:
        if (node := pending.pop()) not in seen:
            if node.name().startswith(_PRODUCTS):
                return True
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return False


class _Redirect:
    """A descriptor for the attribute in which `nn.Module.__call__` looks for a compiled call."""

    def __get__(self, layer: nn.Module | None, owner: type) -> Callable[..., Any] | None:
        route = _router.get()
        return None if layer is None or route is None else route(layer)


def _install(undo: contextlib.ExitStack) -> None:
    undo.callback(setattr, nn.Module, COMPILED_CALL, vars(nn.Module).get(COMPILED_CALL))
    setattr(nn.Module, COMPILED_CALL, _Redirect())


_redirection = Patches(_install)


@contextlib.contextmanager
def _routed(route: _Call | None) -> Iterator[None]:
    """Send layers' calls to `route`.

    `_Redirect` is installed only while there is a route, so that Dynamo never traces it.
    """

    def switch(old: _Call | None, new: _Call | None) -> None:
        if new and not old:
            _redirection.__enter__()
        elif old and not new:
            _redirection.__exit__()

    outer = _router.get()
    token = _router.set(route)
    switch(outer, route)
    try:
        yield
    finally:
        switch(route, outer)
        _router.reset(token)


unrouted = functools.partial(_routed, None)
in_method = _router.get
