"""Calling a module through Dynamo, so that nothing turns to eager without a word."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling

from ortgrad import dynamo_internals
from ortgrad import torch_internals as internals
from ortgrad.engine import progress
from ortgrad.errors import Source, UnsupportedError
from ortgrad.module import dynamo, restart
from ortgrad.module.fallback import Policy, graph_break
from ortgrad.torch_internals import set_eval_frame

_NOT_COMPILED = object()
_serial = itertools.count()
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_bypassed = contextvars.ContextVar("bypassed", default=False)


class Compiler(Protocol):
    """A Dynamo backend that can free what it has compiled."""

    def __call__(self, module: torch.fx.GraphModule, examples: Any, /) -> Callable[..., Any]: ...

    def close(self) -> None: ...


@contextlib.contextmanager
def without_wrappers() -> Iterator[None]:
    """Run every module in eager PyTorch, wrapped or compiled though it may be."""
    token = _bypassed.set(True)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _bypassed.reset(token)


def in_parts(backend: Callable[..., Any], **settings: Any) -> Callable[[Any, Args, Kwargs], Any]:
    """A function that calls a module, and has `backend` compile what lies between graph breaks."""
    compiled = torch.compile(
        _own_copy(call_module), backend=backend, **settings, **dynamo.isolation()
    )

    def call(module: Any, args: Args, kwargs: Kwargs) -> Any:
        with dynamo.settings(whole=False):
            return compiled(module, args, kwargs)

    return call


def _call_if_compiled(module: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    return module(*args, **kwargs) if is_dynamo_compiling() else _NOT_COMPILED


def call_module(module: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    return module(*args, **kwargs)


def _own_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo caches by code object. With its own, a wrapper has its own limit and lifetime."""
    code = function.__code__.replace(co_name=f"call_{next(_serial)}")
    return types.FunctionType(code, dict(function.__globals__))


class CompiledCall:
    """Captures whole graphs until it meets a break, which it reports before it allows any.

    Capturing a whole graph fails before any of it has run, so the call can always start again.
    With `restarts`, it also starts again in eager after an error in a whole graph.
    """

    def __init__(self, policy: Policy, backend: Compiler, *, restarts: bool = False) -> None:
        self.policy, self.backend, self._restarts = policy, backend, restarts
        self._whole = _own_copy(_call_if_compiled)
        self._capture = torch.compile(self._whole, backend=self.backend, fullgraph=True)
        self._in_parts: Callable[..., Any] | None = None
        weakref.finalize(self, _release, self.backend, self._whole).atexit = False

    def __call__(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        if _bypassed.get():
            return module(*args, **kwargs)
        # Only look in the cache: entering torch.compile costs as much as a small model does.
        prior = set_eval_frame(False)
        try:
            result = self._whole(module, args, kwargs)
        except Exception as error:
            problem: UnsupportedError | None = self._undo(error, module)
        else:
            if result is not _NOT_COMPILED:
                return result
            problem = None
        finally:
            set_eval_frame(prior)
        if problem:
            return self._call_eager(problem, module, args, kwargs)
        if self._in_parts:
            return self._call_in_parts(module, args, kwargs)
        with progress.showing("compiling the model"):
            return self._call_whole(module, args, kwargs)

    def _call_whole(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        breaks = False
        try:
            with dynamo.settings(whole=True):
                result = self._capture(module, args, kwargs)
            if result is not _NOT_COMPILED:
                return result
            problem = _skipped(module)
        except internals.TOO_MANY_COMPILATIONS:
            problem = _restless(module)
        except (*internals.GRAPH_BREAKS, internals.TRACING_FAILED) as error:
            problem = graph_break(str(error), getattr(error, "real_stack", None))
            raised = str(error).startswith("Observed exception")
            breaks = not raised and not isinstance(error, internals.TRACING_FAILED)
        except Exception as error:
            skipped = "found no compiled frames" in str(error)
            problem = _skipped(module) if skipped else self._undo(error, module)
        if breaks:
            self.policy.fall_back(problem)
            return self._call_in_parts(module, args, kwargs)
        return self._call_eager(problem, module, args, kwargs)

    def _call_in_parts(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        self._in_parts = self._in_parts or in_parts(self.backend)
        if (layer := dynamo_internals.with_legacy_backward_hook(module)) is not None:
            return self._call_eager(_legacy_hook(layer), module, args, kwargs)
        return self._in_parts(module, args, kwargs)

    def _call_eager(self, why: UnsupportedError, module: Any, args: Args, kwargs: Kwargs) -> Any:
        result = module(*args, **kwargs)  # If the model is at fault, this raises its own error.
        self.policy.fall_back(why)
        return result

    def _undo(self, error: Exception, module: Any) -> UnsupportedError:
        """Why the call starts again in eager. If it cannot, the error goes on."""
        if not (self._restarts and restart.undo(error)):
            raise error
        reason = f"its graph raised {type(error).__name__}, which only its own code can handle"
        return UnsupportedError(reason, Source(type(module).__name__))


def _release(backend: Compiler, function: Callable[..., Any]) -> None:
    backend.close()
    internals.forget_compiled(function)


def _skipped(module: Any) -> UnsupportedError:
    reason = "Dynamo is disabled, or a dispatch mode is active"
    return UnsupportedError(reason, Source(type(module).__name__))


def _legacy_hook(layer: Any) -> UnsupportedError:
    return UnsupportedError(
        "its backward hook reads the gradients of PyTorch's last operator, so the model stays too",
        Source(type(layer).__name__),
        "Use register_full_backward_hook.",
    )


def _restless(module: Any) -> UnsupportedError:
    return UnsupportedError(
        "something that it reads changes so often that Dynamo gave up compiling it",
        Source(type(module).__name__),
        "Run with TORCH_LOGS=recompiles to see what.",
    )
