"""Calling a module through Dynamo, and reporting every case in which it runs in eager instead."""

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
from ortgrad.capture.nodes import is_user_code
from ortgrad.engine import progress
from ortgrad.errors import Source, UnsupportedError
from ortgrad.module import dynamo_settings, restart, work_meter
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
    """Run every module in eager PyTorch, even if it is wrapped or compiled."""
    token = _bypassed.set(True)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _bypassed.reset(token)


def compile_with_breaks(
    backend: Callable[..., Any], **settings: Any
) -> Callable[[Any, Args, Kwargs], Any]:
    """A function that calls a module, and has `backend` compile the code between graph breaks."""
    compiled = torch.compile(
        _with_new_code(call_module), backend=backend, **settings, **dynamo_settings.isolation()
    )

    def call(module: Any, args: Args, kwargs: Kwargs) -> Any:
        with dynamo_settings.settings(whole=False):
            return compiled(module, args, kwargs)

    return call


def _call_if_compiled(module: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """Call the module only in compiled code, so that a miss in Dynamo's cache runs nothing."""
    return module(*args, **kwargs) if is_dynamo_compiling() else _NOT_COMPILED


def call_module(module: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    return module(*args, **kwargs)


def _with_new_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of the function with a new code object.

    Dynamo caches by code object, so each wrapper gets a cache with its own limit and lifetime.
    """
    code = function.__code__.replace(co_name=f"call_{next(_serial)}")
    return types.FunctionType(code, dict(function.__globals__))


class CompiledCall:
    """Captures whole graphs. At the first graph break it reports that, and then allows breaks.

    A whole-graph capture fails before any of the model has run, so the call can always start again.
    With `restarts`, the call also starts again in eager after a whole graph has raised an error.
    """

    _first_break: UnsupportedError

    def __init__(self, policy: Policy, backend: Compiler, *, restarts: bool = False) -> None:
        self.policy, self.backend, self._restarts = policy, backend, restarts
        self._whole = _with_new_code(_call_if_compiled)
        self._capture = torch.compile(self._whole, backend=self.backend, fullgraph=True)
        self._with_breaks: Callable[..., Any] | None = None
        self._measured_fallbacks = -1  # The number of fallbacks at the last measured call.
        # If fallback is off, only Dynamo's own limit on recompilations applies.
        self._bounded = (
            contextlib.nullcontext if policy.fallback == "never" else Recompiles().bounded
        )
        weakref.finalize(self, _release, self.backend, self._whole).atexit = False

    def __call__(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        if _bypassed.get():
            return module(*args, **kwargs)
        refuse_capture()
        # First look only in Dynamo's cache. Entering torch.compile takes as long as running a small
        # model.
        prior = set_eval_frame(False)
        try:
            result = self._whole(module, args, kwargs)
        except Exception as error:
            problem: UnsupportedError | None = self._prepare_restart(error, module)
        else:
            if result is not _NOT_COMPILED:
                return result
            problem = None
        finally:
            set_eval_frame(prior)
        if problem:
            with self.policy.measuring(None):
                return self._without_graph(problem, module, args, kwargs, breaks=False)
        if self._with_breaks and self._measured_fallbacks == len(self.policy.fallbacks):
            return self._call_with_breaks(module, args, kwargs)
        with self.policy.measuring(self._whole.__name__):
            if self._with_breaks:
                # If the first call raised, the break has not been reported yet.
                self.policy.fall_back(self._first_break)
                return self._call_measured(module, args, kwargs)
            with progress.showing("compiling the model"):
                return self._call_whole(module, args, kwargs)

    def _call_whole(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        breaks = False
        try:
            with dynamo_settings.settings(whole=True), self._bounded():
                result = self._capture(module, args, kwargs)
            if result is not _NOT_COMPILED:
                return result
            problem = _skipped(module)
        except internals.TOO_MANY_COMPILATIONS:
            problem = too_many_recompiles(module)
        except (*internals.GRAPH_BREAKS, internals.TRACING_FAILED) as error:
            problem = graph_break(str(error), getattr(error, "real_stack", None))
            raised = str(error).startswith("Observed exception")
            breaks = not raised and not isinstance(error, internals.TRACING_FAILED)
        except Exception as error:
            skipped = "found no compiled frames" in str(error)
            problem = _skipped(module) if skipped else self._prepare_restart(error, module)
        return self._without_graph(problem, module, args, kwargs, breaks=breaks)

    def _without_graph(
        self, cause: UnsupportedError, module: Any, args: Args, kwargs: Kwargs, *, breaks: bool
    ) -> Any:
        """Run a call that is not one graph: with graph breaks if `breaks`, or else in eager."""
        if not breaks:
            return self._call_eager(cause, module, args, kwargs)
        self.policy.fall_back(cause)
        self._first_break = cause
        return self._call_measured(module, args, kwargs)

    def _call_measured(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        with work_meter.counting_pytorch():
            result = self._call_with_breaks(module, args, kwargs)
        self._measured_fallbacks = len(self.policy.fallbacks)
        return result

    def _call_with_breaks(self, module: Any, args: Args, kwargs: Kwargs) -> Any:
        self._with_breaks = self._with_breaks or compile_with_breaks(self.backend)
        if (layer := dynamo_internals.with_legacy_backward_hook(module)) is not None:
            return self._call_eager(_legacy_hook(layer), module, args, kwargs)
        with self._bounded():
            return self._with_breaks(module, args, kwargs)

    def _call_eager(self, cause: UnsupportedError, module: Any, args: Args, kwargs: Kwargs) -> Any:
        with (
            contextlib.nullcontext()
            if self.policy.has_reported(cause)
            else work_meter.counting_pytorch()
        ):
            result = module(*args, **kwargs)  # An error in the model itself is raised here.
        self.policy.fall_back(cause)
        return result

    def _prepare_restart(self, error: Exception, module: Any) -> UnsupportedError:
        """Undo a failed graph's edits and return why eager runs instead, or else raise `error`."""
        if not (self._restarts and restart.undo(error)):
            raise error
        reason = f"its graph raised {type(error).__name__}, which only its own code can handle"
        return UnsupportedError(reason, definition_site(module))


def _release(backend: Compiler, function: Callable[..., Any]) -> None:
    backend.close()
    internals.forget_compiled(function)


def definition_site(called: Any) -> Source:
    """A module's class name or a function's name, with the line where its code starts."""
    is_module = isinstance(called, torch.nn.Module)
    name = type(called).__name__ if is_module else getattr(called, "__name__", "the model")
    code = getattr(inspect.unwrap(called.forward if is_module else called), "__code__", None)
    is_users_code = code and is_user_code(code.co_filename)
    return Source(
        name, f"{code.co_filename}:{code.co_firstlineno}" if code and is_users_code else ""
    )


def _skipped(module: Any) -> UnsupportedError:
    reason = "Dynamo is disabled, or a dispatch mode is active"
    return UnsupportedError(reason, definition_site(module))


def _legacy_hook(layer: Any) -> UnsupportedError:
    return UnsupportedError(
        "its backward hook reads the gradients of PyTorch's last operator, so the model stays too",
        definition_site(layer),
        "Use register_full_backward_hook.",
    )


def too_many_recompiles(module: Any) -> UnsupportedError:
    return UnsupportedError(
        "something that it reads changes so often that Dynamo gave up compiling it",
        definition_site(module),
        "Run with TORCH_LOGS=recompiles to see what.",
    )
