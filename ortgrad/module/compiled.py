"""Calling a module through Dynamo, so that nothing turns to eager without a word."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling

from ortgrad import dynamo_internals
from ortgrad import torch_internals as internals
from ortgrad.capture.nodes import is_users
from ortgrad.engine import progress
from ortgrad.errors import Source, UnsupportedError
from ortgrad.module import dynamo, meter, restart
from ortgrad.module.fallback import Policy, graph_break
from ortgrad.module.recompiles import Recompiles
from ortgrad.runtime.ort import refuse_capture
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

    _first_break: UnsupportedError

    def __init__(self, policy: Policy, backend: Compiler, *, restarts: bool = False) -> None:
        self.policy, self.backend, self._restarts = policy, backend, restarts
        self._whole = _own_copy(_call_if_compiled)
        self._capture = torch.compile(self._whole, backend=self.backend, fullgraph=True)
        self._in_parts: Callable[..., Any] | None = None
        self._measured = -1  # How many fallbacks there were when a call was last measured.
        # Where nothing may be left to PyTorch, only Dynamo's own limit holds.
        self._bounded = (
            contextlib.nullcontext if policy.fallback == "never" else Recompiles().bounded
        )
        weakref.finalize(self, _release, self.backend, self._whole).atexit = False

    def __call__(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        if _bypassed.get():
            return module(*args, **kwargs)
        refuse_capture()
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
            with self.policy.measuring(None):
                return self._without_graph(problem, module, args, kwargs, breaks=False)
        if self._in_parts and self._measured == len(self.policy.left):
            return self._call_in_parts(module, args, kwargs)
        with self.policy.measuring(self._whole.__name__):
            if self._in_parts:
                self.policy.fall_back(self._first_break)  # If the first call failed, it is untold.
                return self._call_measured(module, args, kwargs)
            with progress.showing("compiling the model"):
                return self._call_whole(module, args, kwargs)

    def _call_whole(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        breaks = False
        try:
            with dynamo.settings(whole=True), self._bounded():
                result = self._capture(module, args, kwargs)
            if result is not _NOT_COMPILED:
                return result
            problem = _skipped(module)
        except internals.TOO_MANY_COMPILATIONS:
            problem = restless(module)
        except (*internals.GRAPH_BREAKS, internals.TRACING_FAILED) as error:
            problem = graph_break(str(error), getattr(error, "real_stack", None))
            raised = str(error).startswith("Observed exception")
            breaks = not raised and not isinstance(error, internals.TRACING_FAILED)
        except Exception as error:
            skipped = "found no compiled frames" in str(error)
            problem = _skipped(module) if skipped else self._undo(error, module)
        return self._without_graph(problem, module, args, kwargs, breaks=breaks)

    def _without_graph(
        self, why: UnsupportedError, module: Any, args: Args, kwargs: Kwargs, *, breaks: bool
    ) -> Any:
        if not breaks:
            return self._call_eager(why, module, args, kwargs)
        self.policy.fall_back(why)
        self._first_break = why
        return self._call_measured(module, args, kwargs)

    def _call_measured(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        with meter.counting_pytorch():
            result = self._call_in_parts(module, args, kwargs)
        self._measured = len(self.policy.left)
        return result

    def _call_in_parts(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        self._in_parts = self._in_parts or in_parts(self.backend)
        if (layer := dynamo_internals.with_legacy_backward_hook(module)) is not None:
            return self._call_eager(_legacy_hook(layer), module, args, kwargs)
        with self._bounded():
            return self._in_parts(module, args, kwargs)

    def _call_eager(self, why: UnsupportedError, module: Any, args: Args, kwargs: Kwargs) -> Any:
        with contextlib.nullcontext() if self.policy.has_told(why) else meter.counting_pytorch():
            result = module(*args, **kwargs)  # If the model is at fault, this raises its own error.
        self.policy.fall_back(why)
        return result

    def _undo(self, error: Exception, module: Any) -> UnsupportedError:
        """Why the call starts again in eager. If it cannot, the error goes on."""
        if not (self._restarts and restart.undo(error)):
            raise error
        reason = f"its graph raised {type(error).__name__}, which only its own code can handle"
        return UnsupportedError(reason, definition(module))


def _release(backend: Compiler, function: Callable[..., Any]) -> None:
    backend.close()
    internals.forget_compiled(function)


def definition(called: Any) -> Source:
    """A module by its class, or a function by its name, with the line where its code starts."""
    is_module = isinstance(called, torch.nn.Module)
    name = type(called).__name__ if is_module else getattr(called, "__name__", "the model")
    code = getattr(inspect.unwrap(called.forward if is_module else called), "__code__", None)
    own = code and is_users(code.co_filename)
    return Source(name, f"{code.co_filename}:{code.co_firstlineno}" if code and own else "")


def _skipped(module: Any) -> UnsupportedError:
    reason = "Dynamo is disabled, or a dispatch mode is active"
    return UnsupportedError(reason, definition(module))


def _legacy_hook(layer: Any) -> UnsupportedError:
    return UnsupportedError(
        "its backward hook reads the gradients of PyTorch's last operator, so the model stays too",
        definition(layer),
        "Use register_full_backward_hook.",
    )


def restless(module: Any) -> UnsupportedError:
    return UnsupportedError(
        "something that it reads changes so often that Dynamo gave up compiling it",
        definition(module),
        "Run with TORCH_LOGS=recompiles to see what.",
    )
