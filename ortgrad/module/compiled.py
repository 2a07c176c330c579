"""Calling a module through Dynamo, so that nothing turns to eager without a word."""

from __future__ import annotations

import re
import types
from collections.abc import Callable
from typing import Any

import torch

from ortgrad import torch_internals as internals
from ortgrad.capture.nodes import user_line
from ortgrad.errors import Source, UnsupportedError
from ortgrad.module.backend import Backend
from ortgrad.module.fallback import Policy


def _call(module: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module(*args, **kwargs)


class CompiledCall:
    """Captures whole graphs until it meets a break, which it reports before it allows any."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.backend = policy, Backend(policy)
        self._apply_settings = internals.dynamo_settings()
        self._whole = True
        self._function = self._compile()

    def _compile(self) -> Callable[..., Any]:
        # Dynamo caches by code object. With its own, a wrapper has its own limit and lifetime.
        code = _call.__code__.replace(co_name=f"call_{id(self)}_{self._whole}")
        function = types.FunctionType(code, _call.__globals__)
        settings = internals.isolation()
        return torch.compile(function, backend=self.backend, fullgraph=self._whole, **settings)

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        undo_settings = self._apply_settings()
        try:
            return self._function(module, args, kwargs)
        except internals.TOO_MANY_COMPILATIONS:
            reason = "something that it reads changes so often that Dynamo gave up compiling it"
            problem = UnsupportedError(reason, Source(type(module).__name__))
            if not self._whole:  # Part of this call has run, so it cannot start again.
                problem.remedy = "Run with TORCH_LOGS=recompiles to see what changes."
                raise problem from None
        except (*internals.GRAPH_BREAKS, internals.TRACING_FAILED) as error:
            if not self._whole:
                raise
            problem = _graph_break(error)
        finally:
            undo_settings()
        return self._recover(problem, module, args, kwargs)

    def _recover(
        self, problem: UnsupportedError, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Nothing has run yet: capturing a whole graph fails before any of it is executed."""
        if problem.source and problem.source.operator == type(module).__name__:
            self.policy.fall_back(problem)
            return module(*args, **kwargs)
        if problem.reason.startswith(_MODEL_RAISES):
            result = module(*args, **kwargs)  # Eager raises the user's own error.
            self.policy.fall_back(problem)
            return result
        self.policy.fall_back(problem)
        self._whole = False
        self._function = self._compile()
        return self(module, args, kwargs)


_MODEL_RAISES = "capturing it raised an error"


def _graph_break(error: Exception) -> UnsupportedError:
    frames = [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]
    text = str(error).strip()
    title = text.partition("\n")[0].rstrip(".")
    context = re.search(r"Developer debug context: (.+)", text)
    detail = f"{title}; {context[1][:120].strip()}" if context else title
    raises = isinstance(error, internals.TRACING_FAILED) or title.startswith("Observed exception")
    reason = _MODEL_RAISES if raises else "it breaks the captured graph"
    return UnsupportedError(f"{reason} ({detail})", Source("the Python code", user_line(frames)))
