"""Running a tiny model once on the CPU, to learn what this ONNX Runtime does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx.parser
import torch

from ortgrad.capture.modes import outside_capture
from ortgrad.kernels.codegen.processor import host_variants
from ortgrad.runtime import bridge
from ortgrad.runtime.c_session import CSession
from ortgrad.runtime.lowered import Lowered
from ortgrad.runtime.python_session import PythonSession
from ortgrad.runtime.session import Session

CPU = torch.device("cpu")


def standard_session(graph: Lowered, output_devices: Sequence[torch.device]) -> Session:
    if bridge.obstacle():
        return PythonSession(graph, CPU, output_devices)
    return CSession(graph, host_variants()[0])


def run_once(text: str, *inputs: Any) -> list[Any]:
    """The outputs of a model in ONNX's text format, as lists. The inputs become float32."""
    model = onnx.parser.parse_model(text)
    names = [[x.name for x in ends] for ends in (model.graph.input, model.graph.output)]
    graph = Lowered(model.SerializeToString(), names[0], names[1], [], True, {}, [], [])

    def run() -> list[Any]:
        given = [torch.tensor(x, dtype=torch.float32, device=CPU) for x in inputs]
        return [y.tolist() for y in standard_session(graph, [CPU] * len(names[1])).run(given)]

    return outside_capture(run)
