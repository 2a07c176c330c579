"""The TorchDynamo backend, which partitions each captured graph and compiles its pieces."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import fx

from ortgrad import dynamo_internals
from ortgrad import torch_internals as internals
from ortgrad.capture import backward_code
from ortgrad.capture import nodes as kinds
from ortgrad.capture.attention import keep_fused_attention
from ortgrad.capture.library_calls import offering
from ortgrad.capture.partition import Partition, partition
from ortgrad.display import plural
from ortgrad.engine.compilation import Compilation
from ortgrad.engine.options import LogLevel, Options
from ortgrad.errors import OrtgradError, Source, UnsupportedError
from ortgrad.module import dynamo_patches, recompiles, work_meter
from ortgrad.module.fallback import Policy, graph_break
from ortgrad.module.profile import profile_step
from ortgrad.module.report import GraphReport, Report
from ortgrad.module.restart import Recovery, RestartableRunner
from ortgrad.private_names import Feature, obstacle
from ortgrad.runtime.bridge import prepare_runtime
from ortgrad.runtime.session import Session
from ortgrad.targets.base import Role
from ortgrad.targets.choice import target_for
from ortgrad.targets.devices import DeviceTarget


class Backend:
    """Compiles the graphs that Dynamo captures from one model."""

    def __init__(self, options: Options, choose: Callable[..., DeviceTarget] = target_for) -> None:
        prepare_runtime()
        self.options, self._choose = options, choose
        self.policy = Policy(options.fallback)
        self.graphs: list[Compilation] = []
        self._files = Counter[str]()
        self._functions: list[Callable[..., Any]] = []

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        if dynamo_patches.allows_graph_breaks() and recompiles.is_not_worth_compiling(module):
            code = dynamo_internals.frame_in_progress().f_code
            source = Source("the function", f"{code.co_filename}:{code.co_firstlineno}")
            reason = "it does little arithmetic, and its signature keeps changing"
            self.policy.note(UnsupportedError(reason, source))
            dynamo_internals.skip_frame(reason)
        # Errors and warnings are deferred to the call, since Dynamo would wrap or swallow them.
        compilation = Compilation(self.options, self._files, self._choose)
        start, reason = internals.capture_so_far()
        try:
            with compilation.phase("translating to ONNX"), offering(compilation.offer):
                result = self._partition(module, internals.detect_fake_mode(examples), compilation)
        except OrtgradError as error:
            return functools.partial(_raise, error)
        stop = getattr(module, "compile_subgraph_reason", None)
        if stop is not None and stop.graph_break:
            self.policy.note(graph_break(stop.reason, stop.user_stack))
        compilation.pieces, compilation.reason = result.pieces, _readable(reason)
        self.graphs.append(compilation)
        number, unreported, starts = len(self._functions), list(result.fallbacks), [start]
        # Generate the code now. If FX does so at the first call, it prints that call's errors.
        _ = result.module.code
        recovery = Recovery(module, result)
        self._functions.append(recovery.with_backups(result.module.forward))

        def call(*args: Any) -> Any:
            if starts:  # Compilation ends at the first call, when Dynamo has built its guards.
                self._log_compiled(number, starts)
            if unreported:
                with self._reporting(unreported):
                    return run(*args)
            return run(*args)

        def run(*args: Any) -> Any:
            try:
                return self._functions[number](*args)
            except BaseException as error:
                recovery.on_error(error)
                raise

        return call

    @contextlib.contextmanager
    def _reporting(self, unreported: list[UnsupportedError]) -> Iterator[None]:
        """Report a graph's fallbacks after its first run, with their share of the arithmetic."""
        with contextlib.ExitStack() as stack:
            if work_meter.current.get() is None:
                stack.enter_context(self.policy.measuring(None, "its graph's"))
            for error in unreported:
                self.policy.fall_back(error)
            with work_meter.counting_pytorch():
                yield
        unreported.clear()

    def _partition(
        self, module: fx.GraphModule, fake_mode: Any, compilation: Compilation
    ) -> Partition:
        if self.policy.fallback != "never":
            for choice in keep_fused_attention(module):
                self.policy.note(choice)
        compiler = functools.partial(RestartableRunner, policy=self.policy, compilation=compilation)
        return partition(module, fake_mode, compiler)

    def _log_compiled(self, number: int, starts: list[float]) -> None:
        compilation = self.graphs[number]
        with contextlib.suppress(IndexError):  # Another thread has already logged it.
            compilation.seconds = time.time() - starts.pop()
            took = f"{plural(len(compilation.pieces), 'piece')}, {compilation.seconds:.1f} s"
            cause = f", because {compilation.reason}" if compilation.reason else ""
            compilation.log(LogLevel.INFO, f"compiled a graph ({took}){cause}")

    def report(
        self, profile: Callable[[], object] | None, trace: str | os.PathLike[str] | None
    ) -> Report:
        if not (callable(profile) or (profile is None and trace is None)):
            raise TypeError(f"profile must be a function that takes one step, not {profile!r}")
        profiled = None if profile is None else profile_step(profile, self._sessions, trace)
        graphs = tuple(map(GraphReport._of, self.graphs))
        fallbacks = tuple(map(str, self.policy.fallbacks.values()))
        share = (self.policy.share() or 0.0) if fallbacks else float(bool(graphs))
        return Report(graphs, fallbacks, profiled, share)

    def _sessions(self) -> dict[Session, Role]:
        return {session: role for g in self.graphs for session, role in list(g.sessions.items())}

    def close(self) -> None:
        """Free the sessions and their threads, which Dynamo's caches would keep alive."""
        self._functions.clear()
        self.graphs.clear()


def _readable(reason: str) -> str:
    """The guard that failed, extracted from Dynamo's reason for recompiling."""
    guard = re.sub(r"^\S+: |\s+#.*", "", reason.strip().partition("\n")[0])
    guard = re.sub(r"\._(?:modules|parameters|buffers)\['(.*?)'\]", r".\1", guard)
    if guard.startswith("GLOBAL_STATE changed: "):
        return f"{guard.partition(': ')[2].strip()} changed"
    return guard if not guard or "mismatch" in guard else f"this no longer holds: {guard}"


def _raise(error: Exception, *args: Any) -> None:
    raise error


def torch_compile_backend(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`torch.compile(module, backend="ortgrad", options={"fallback": "never"})`."""
    options = options or {}
    if unknown := options.keys() - {"fallback", "kernels", "recompute"}:
        raise ValueError(f"the ortgrad backend has no option {unknown.pop()!r}")
    backend = Backend(Options(**options))
    if problem := obstacle(Feature.WRAPPER, "the captured graph"):
        backend.policy.fall_back(problem)
        return module.forward
    graphs = (child.graph for child in module.modules() if isinstance(child, fx.GraphModule))
    for node in (node for graph in graphs for node in graph.nodes if backward_code.is_traced(node)):
        reason = "its backward is Python code, so the function around it stays too"
        try:
            backend.policy.fall_back(UnsupportedError(reason, kinds.source_of(node)))
        except (OrtgradError, Warning) as error:
            return functools.partial(_raise, error)
        dynamo_internals.skip_frame(reason)
    return backend(module, examples)
