"""Fusion's backend for a GPU, which writes each kernel in Triton and compiles it."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Sequence

from onnx_ir import DataType, Graph, Node, Value

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder
from ortgrad.graph.values import constant, symbolic_value
from ortgrad.kernels.codegen.pointwise import FORMULAS
from ortgrad.kernels.fuser.element_rules import ALIASES
from ortgrad.kernels.fuser.fusion import Fusion, Parts, Written
from ortgrad.kernels.fuser.grouping import group, side_by_side
from ortgrad.kernels.fuser.inlining import Inliner
from ortgrad.kernels.fuser.iteration_domains import Domain
from ortgrad.kernels.launch import Arguments, Launch
from ortgrad.kernels.triton.compiler import Binary
from ortgrad.kernels.triton.kernel import Source, TritonKernel
from ortgrad.kernels.triton.loop_nests import warps_for, write_loop_nest
from ortgrad.kernels.triton.schedules import SCHEDULES

_FEW_SIZES, _USUAL_WARPS = 8, 4
# Operators that can read all their operands from the device's memory.
_ON_TENSORS = frozenset((*FORMULAS, *ALIASES, "Cast", "Expand"))
# Compiles and tries a kernel. It returns the launch, or None if the kernel must not be used.
Admit = Callable[[Fusion, Arguments, Source, Callable[[Binary], Launch]], Launch | None]


class TritonBackend:
    schedules = SCHEDULES

    def __init__(self, admit: Admit) -> None:
        self._admit = admit
        self._vectors: dict[tuple[object, ...], Value] = {}

    def size_arithmetic(self, graph: Graph) -> Callable[[Node], bool]:
        """Arithmetic on sizes stays on the host, unless only element-wise kernels read it."""
        few: dict[Node, None] = {}
        for node in graph:
            given = (
                x for x in walk.operands(node) if constant(x) is None and symbolic_value(x) is None
            )
            if all(x.producer() in few for x in given) and all(map(_is_short, node.outputs)):
                few[node] = None
        kept: set[Node] = set()
        for node in reversed(few):
            y = node.outputs[0]
            readers = (n for output in node.outputs for n in output.consumers())
            if y.dtype == DataType.INT64 or any(
                n in kept or n.op_type not in _ON_TENSORS for n in readers
            ):
                kept.add(node)
        return lambda node: node in kept or symbolic_value(node.outputs[0]) is not None

    def gather(self, graph: Graph, inliner: Inliner) -> Sequence[Parts]:
        return side_by_side(group(graph, inliner, Domain))

    def write(self, fusion: Fusion) -> Written | None:
        if schedule := fusion.lead.schedule:
            k, kind = TritonKernel(fusion, _USUAL_WARPS), schedule.name
            schedule.write(k, fusion.parts[0], fusion.outputs)  # type: ignore[arg-type]
        else:
            domains = [domain for part in fusion.parts if (domain := Domain.of(part))]
            k = TritonKernel(fusion, max(map(warps_for, domains)))
            kind = "Reduction" if fusion.lead.reducer else "Pointwise"
            for domain in domains:
                write_loop_nest(k, domain)
        arguments, tensors = k.arguments, k.arguments.tensors()

        def described(binary: Binary) -> Launch:
            image = base64.b64encode(binary.image).decode()
            return Launch(*tensors, k.counted, k.grid, binary.threads, binary.shared_bytes, image)

        launch = self._admit(fusion, arguments, k.source(), described)
        return launch and self.written(kind, fusion, arguments, launch.to_json())

    def written(self, kind: str, fusion: Fusion, arguments: Arguments, code: str) -> Written:
        key = fusion.graph, *arguments.holders
        if key not in self._vectors:
            self._vectors[key] = _host_vector(Builder(fusion.graph), arguments.holders)
        return Written(kind, [self._vectors[key], *arguments.inputs], list(fusion.outputs), code)


def _is_short(y: Value) -> bool:
    return y.shape is not None and y.shape.is_static() and math.prod(y.shape.numpy()) <= _FEW_SIZES


def _host_vector(op: Builder, holders: Sequence[Value]) -> Value:
    if not holders:
        return op.const([], DataType.INT64)
    parts = [x if x.shape else op.Unsqueeze(x, [0]) for x in holders]
    return parts[0] if len(parts) == 1 else op.Concat(*parts, axis=0)
