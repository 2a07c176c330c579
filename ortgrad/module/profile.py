"""Profiling a step, with ONNX Runtime's events placed among PyTorch's."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import torch
from torch.profiler import ProfilerActivity

from ortgrad.display import Displayed, Table
from ortgrad.errors import OrtgradError, Source
from ortgrad.files import write_whole
from ortgrad.runtime.session import Session

Event = dict[str, Any]  # In Chrome's trace format, whose times are in microseconds.
_WARM_UPS = 4
_SHOWN = 10


class Timing(NamedTuple):
    """Seconds in ONNX Runtime's kernels."""

    forward: float
    backward: float


@dataclass(frozen=True, repr=False)
class Profile(Displayed):
    """Where one step's time went. Each mapping has the slowest entry first.

    Attributes:
        seconds: the whole step, the profilers' own overhead included.
        operators: by the PyTorch operator that the kernels came from.
        modules: by the submodule that called that operator. "" is the module's own `forward`.
        kernels: by ONNX operator.
        pytorch: seconds in PyTorch's own operators, such as the optimizer's and the fallbacks.
    """

    seconds: float
    operators: Mapping[str, Timing]
    modules: Mapping[str, Timing]
    kernels: Mapping[str, Timing]
    pytorch: Mapping[str, float]

    def _blocks(self) -> Iterator[str | Table]:
        inside, outside = sum(map(sum, self.kernels.values())), sum(self.pytorch.values())
        yield (
            f"The profiled step took {_ms(self.seconds)} ms: {_ms(inside)} in ONNX Runtime's "
            f"kernels, and {_ms(outside)} in PyTorch's."
        )
        for title, timings in (("operator", self.operators), ("submodule", self.modules)):
            rows = list(timings.items())
            if len(rest := [timing for _, timing in rows[_SHOWN:]]) > 1:
                total = Timing(*map(sum, zip(*rest, strict=True)))
                rows[_SHOWN:] = [(f"{len(rest)} others", total)]
            cells = [
                [name or "(its own forward)", *map(_ms, timing), f"{sum(timing) / inside:.0%}"]
                for name, timing in rows
                if inside
            ]
            yield Table([title, "forward ms>", "backward ms>", "share>"], cells)


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f}"


def profile_step(
    step: Callable[[], object],
    sessions: Callable[[], Mapping[Session, str]],
    trace: str | os.PathLike[str] | None,
) -> Profile:
    """Profile one call of `step`. `sessions` lists the open sessions, to which `step` may add."""
    logs: dict[Session, tuple[str, str, list[Event]]] = {}
    with contextlib.ExitStack() as stack:
        for _ in range(_WARM_UPS):
            for session, kind in sessions().items():
                if session not in logs:
                    label = f"ONNX Runtime {kind} #{len(logs) + 1}"
                    logs[session] = kind, label, stack.enter_context(session.profiled(label))
            step()
            if sessions().keys() <= logs.keys():
                break
        seconds, timeline = _under_torch_profiler(step)
    events = timeline["traceEvents"]
    pytorch = _outermost_operators(events)
    kernels = [e for session, log in logs.items() for e in _kernels(session, *log, events)]
    if not kernels:
        raise OrtgradError("The profiled step ran none of this model in ONNX Runtime.")
    if trace is not None:
        events += kernels
        try:
            write_whole(Path(trace), json.dumps(timeline).encode())
        except OSError as error:
            raise OrtgradError(f"Cannot write the trace {trace}: {error.strerror}.") from error
    operators, modules = _totals(kernels, "operator"), _totals(kernels, "module")
    return Profile(seconds, operators, modules, _totals(kernels, "kernel"), pytorch)


def _under_torch_profiler(step: Callable[[], object]) -> tuple[float, dict[str, Any]]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise Kineto logs its start and its end.
    on_gpu = torch.cuda.is_initialized()
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with torch.profiler.profile(activities=activities, acc_events=True) as profiler:
        start = time.perf_counter()
        step()
        if on_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        return seconds, json.loads(path.read_bytes())


def _spans(events: list[Event], category: str) -> list[Event]:
    chosen = (e for e in events if e.get("ph") == "X" and e.get("cat") == category)
    return sorted(chosen, key=lambda event: (event["ts"], -event["dur"]))


def _kernels(
    session: Session, kind: str, label: str, log: list[Event], events: list[Event]
) -> Iterator[Event]:
    """The node events of the session's last runs, shifted into those runs' spans in `events`."""
    spans = [event for event in _spans(events, "user_annotation") if event["name"] == label]
    runs = [event for event in _spans(log, "Session") if event["name"] == "model_run"]
    parents = dict(_parents(onnx.load_model_from_string(session.graph.model).graph))
    nodes = [(e["name"].removesuffix("_kernel_time"), e) for e in _spans(log, "Node")]
    # A node and the first of its body may start within one microsecond.
    order = {name: position for position, name in enumerate(parents)}
    nodes.sort(key=lambda pair: (pair[1]["ts"], order.get(pair[0], 0)))
    for span, run in zip(reversed(spans), reversed(runs), strict=False):
        shift = span["ts"] + max(span["dur"] - run["dur"], 0) / 2 - run["ts"]
        latest: dict[str, Event] = {}
        for name, event in nodes:
            if name in parents and run["ts"] <= event["ts"] <= run["ts"] + run["dur"]:
                kernel = event["args"]["op_name"]
                source = session.graph.sources.get(name) or Source(kernel)
                details = {"operator": source.operator, "module": source.module, "kernel": kernel}
                details |= {"line": source.line, "inputs": event["args"].get("input_type_shape")}
                place = {"pid": span["pid"], "tid": span["tid"], "ts": event["ts"] + shift}
                place |= {"name": kernel, "cat": kind, "args": details, "self_dur": event["dur"]}
                if (parent := latest.get(parents[name])) is not None:
                    parent["self_dur"] = max(parent["self_dur"] - event["dur"], 0)
                latest[name] = event | place
                yield latest[name]


def _parents(graph: onnx.GraphProto, parent: str = "") -> Iterator[tuple[str, str]]:
    """Each node's name, with that of the enclosing If or loop, whose self time excludes it."""
    for node in graph.node:
        yield node.name, parent
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _parents(attribute.g, node.name)


def _totals(kernels: list[Event], field: str) -> dict[str, Timing]:
    totals: dict[str, list[float]] = defaultdict(lambda: [0, 0])
    for event in kernels:
        totals[event["args"][field]][event["cat"] == "backward"] += event["self_dur"] / 1e6
    return {name: Timing(*t) for name, t in sorted(totals.items(), key=lambda e: -sum(e[1]))}


def _outermost_operators(events: list[Event]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    busy_until: dict[Any, float] = defaultdict(float)
    for event in _spans(events, "cpu_op"):
        if event["name"].startswith("aten::") and event["ts"] >= busy_until[event["tid"]]:
            busy_until[event["tid"]] = event["ts"] + event["dur"]
            totals[event["name"].removeprefix("aten::")] += event["dur"] / 1e6
    return dict(sorted(totals.items(), key=lambda entry: -entry[1]))
