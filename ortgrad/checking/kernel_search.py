"""Finding the generated kernel that differs from eager, by bisecting the nodes that get fused."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from onnx_ir import Node

from ortgrad.checking.comparison import Comparison
from ortgrad.checking.repeated_step import RepeatedStep
from ortgrad.checking.result import Culprit
from ortgrad.engine.options import DebugOptions, Kernels, Options
from ortgrad.errors import FallbackWarning, Source, UnsupportedError
from ortgrad.graph import notes
from ortgrad.graph.values import source
from ortgrad.module.backend import Backend
from ortgrad.module.compiled_call import CompiledCall, compile_with_breaks
from ortgrad.module.report import KernelReport
from ortgrad.runtime.lowered import LIBRARY
from ortgrad.targets.choice import target_for
from ortgrad.targets.cpu.target import GeneratedCpu
from ortgrad.targets.cuda.generated import GeneratedCuda
from ortgrad.targets.devices import DeviceTarget


class _Trial(NamedTuple):
    comparison: Comparison
    offered: int  # The number of nodes that generated kernels could have computed.
    # The last node in a generated kernel, and that kernel.
    last: tuple[Source, KernelReport] | None


class KernelSearch:
    def __init__(
        self, step: RepeatedStep, options: Options, passes: Callable[[Comparison], bool]
    ) -> None:
        self._step, self._passes = step, passes
        self._options = dataclasses.replace(options, debug=DebugOptions())

    def standard_passes(self) -> bool:
        return self._passes(self._try("standard").comparison)

    def culprit(self) -> Culprit | None:
        """Try static sizes, then dynamic sizes, whose separate kernels the wrapper may be using."""
        with contextlib.suppress(UnsupportedError):
            return self._bisect(varying=False) or self._bisect(varying=True)
        return None

    def _bisect(self, *, varying: bool) -> Culprit | None:
        found = self._try("generated", None, varying)
        if self._passes(found.comparison):
            return None
        good, bad = -1, found.offered
        while bad - good > 1:
            middle = (good + bad) // 2
            trial = self._try("generated", middle, varying)
            if self._passes(trial.comparison):
                good = middle
            else:
                bad, found = middle, trial
        if found.last is None:
            return None
        where, kernel = found.last
        worst = min(found.comparison.rows, key=lambda r: (r.ok, r.kind == "gradient", -r.error))
        differs = "gradient" if worst.kind == "gradient" else "output"
        return Culprit(where.operator, where.line, where.module, differs, worst.error, (), kernel)

    def _try(self, kernels: Kernels, limit: int | None = None, varying: bool = False) -> _Trial:
        """Compile and run with only the first `limit` candidate nodes in generated kernels."""
        offered = 0

        def permits(node: Node) -> bool:
            nonlocal offered
            offered += 1
            # A kernel records only the sources of its nodes, so the number goes into the source.
            notes.SOURCE.set(node, source(node)._replace(key=str(offered)))
            return limit is None or offered <= limit

        def choose(device: torch.device, kernels: str) -> DeviceTarget:
            usual = target_for(device, kernels)
            if isinstance(usual, GeneratedCpu):
                return GeneratedCpu(usual.processor, permits)
            return GeneratedCuda(usual.gpu, permits) if isinstance(usual, GeneratedCuda) else usual

        backend = Backend(dataclasses.replace(self._options, kernels=kernels), choose)
        call = (
            compile_with_breaks(backend, dynamic=True)
            if varying
            else CompiledCall(backend.policy, backend)
        )
        with contextlib.closing(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            outcome = self._step.run(call)
            taken = {
                int(where.key): (where, KernelReport._of(session, role, kernel))
                for session, role in backend._sessions().items()
                for kernel in session.graph.kernels
                if not kernel.kind.startswith(LIBRARY)  # Library calls are not candidates.
                for _, where in kernel.took
            }
        last = taken[max(taken)] if taken else None
        return _Trial(Comparison(self._step, outcome), offered, last)
