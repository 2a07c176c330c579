"""A recording of calls to a builder, which is stored as JSON and replayed on other inputs."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType, Value

from ortgrad.graph import inference
from ortgrad.graph.builder import Builder


@dataclass(frozen=True)
class Slot:
    """A value's position on a tape: first the inputs, then the results of each step.

    Two slots may hold one value while recording, as in `x == x`, and two values in a replay.
    """

    index: int


class Tape:
    """Adds nodes to a graph. Each step runs from its JSON, so a replay emits the same nodes."""

    def __init__(self, op: Builder, inputs: Sequence[Value]) -> None:
        self.values = list(inputs)
        self._op = op
        self._steps: list[Any] = []

    def const(self, array: np.ndarray) -> Slot:
        return self._record(["const", array])[0]

    def node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: Mapping[str, Any] | None = None,
        domain: str = "",
        outputs: int = 1,
        version: int | None = None,
    ) -> list[Slot]:
        """Add a node and infer its results. The version defaults to the builder's opset."""
        pairs = list((attributes or {}).items())
        return self._record(["node", op_type, inputs, pairs, domain, outputs, version])

    def finish(self, result: Any) -> tuple[Any, bytes]:
        """Return `result` with a value in place of each slot, and the recording."""
        encoded = _encode(result)
        return self._decode(encoded), json.dumps([self._steps, encoded]).encode()

    def replay(self, recording: bytes) -> Any:
        """Emit the recorded nodes, and return the recorded result."""
        steps, result = json.loads(recording)
        for step in steps:
            self._run(step)
        return self._decode(result)

    def _record(self, step: list[Any]) -> list[Slot]:
        start = len(self.values)
        self._steps.append(json.loads(json.dumps(_encode(step))))
        self._run(self._steps[-1])
        return [Slot(index) for index in range(start, len(self.values))]

    def _run(self, step: list[Any]) -> None:
        kind, *arguments = self._decode(step)
        if kind == "const":
            self.values.append(self._op.const(*arguments))
            return
        op_type, inputs, attributes, domain, outputs, version = arguments
        node = self._op.node(op_type, inputs, dict(attributes), domain, outputs)
        node.version = version or node.version
        inference.infer(node)
        self.values += node.outputs

    def _decode(self, item: Any) -> Any:
        if isinstance(item, list):
            return [self._decode(x) for x in item]
        if not isinstance(item, dict):
            return item
        if "slot" in item:
            return self.values[item["slot"]]
        dtype = DataType(item["dtype"]).numpy()
        return np.frombuffer(bytes.fromhex(item["data"]), dtype).reshape(item["shape"])


def _encode(item: Any) -> Any:
    if isinstance(item, Slot):
        return {"slot": item.index}
    if isinstance(item, list | tuple):
        return [_encode(x) for x in item]
    if item is None or isinstance(item, int | float | str):
        return item
    tensor = ir.tensor(item)
    array = tensor.numpy()
    return {"dtype": int(tensor.dtype), "shape": list(array.shape), "data": array.tobytes().hex()}
