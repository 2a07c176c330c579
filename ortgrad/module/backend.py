"""The TorchDynamo backend."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from ortgrad import torch_internals as internals
from ortgrad.capture.partition import partition
from ortgrad.errors import OrtgradError
from ortgrad.module.fallback import Policy, graph_break
from ortgrad.module.observer import Observer
from ortgrad.module.options import LogLevel, Options
from ortgrad.module.report import GraphReport
from ortgrad.module.runner import Runner
from ortgrad.runtime.ort import ort


class Backend:
    """Compiles the graphs that Dynamo captures from one model."""

    def __init__(self, options: Options) -> None:
        ort()
        self.options = options
        self.policy, self.observer = Policy(options.fallback), Observer(options)
        self._functions: list[Callable[..., Any]] = []
        self.graphs: list[GraphReport] = []

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        # Errors and warnings wait for the call: raised here, Dynamo would wrap or swallow them.
        start = time.perf_counter()
        try:
            compiler = functools.partial(Runner, policy=self.policy, observer=self.observer)
            result = partition(module, internals.detect_fake_mode(examples), compiler)
        except OrtgradError as error:
            return functools.partial(_raise, error)
        ending = getattr(module, "compile_subgraph_reason", None)
        if ending is not None and ending.graph_break:
            self.policy.note(graph_break(ending.reason, ending.user_stack))
        nodes = sum(len(piece.graph) for piece in result.pieces)
        self.graphs.append(GraphReport(len(result.pieces), nodes, time.perf_counter() - start))
        self.observer.log(LogLevel.INFO, f"compiled a graph: {self.graphs[-1]}")
        number, untold = len(self._functions), list(result.fallbacks)
        self._functions.append(result.module.forward)

        def call(*args: Any) -> Any:
            while untold:
                self.policy.fall_back(untold[0])
                del untold[:1]
            return self._functions[number](*args)

        return call

    def close(self) -> None:
        """Free the sessions and their threads. Dynamo's caches outlive the model."""
        self._functions.clear()


def _raise(error: OrtgradError, *args: Any) -> None:
    raise error


def torch_compile_backend(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`torch.compile(module, backend="ortgrad", options={"fallback": "never"})`."""
    options = options or {}
    if unknown := options.keys() - {"fallback", "recompute"}:
        raise ValueError(f"the ortgrad backend has no option {unknown.pop()!r}")
    return Backend(Options(**options))(module, examples)
