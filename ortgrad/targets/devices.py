"""The base class of the targets whose graphs the engine runs itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ortgrad.capture.library_calls import Family
from ortgrad.graph import walk
from ortgrad.graph.values import IR_VERSION
from ortgrad.passes.lower import lower
from ortgrad.passes.simplify import Rule
from ortgrad.passes.spectra import trim_spectra
from ortgrad.passes.split import Costs
from ortgrad.runtime.lowered import Lowered
from ortgrad.runtime.ort import build_identity, is_training_build
from ortgrad.runtime.session import Session
from ortgrad.targets import training_kernels
from ortgrad.targets.base import Role, Target


class DeviceTarget(Target):
    device: torch.device
    costs = Costs()
    # Whether kernels draw dropout's masks from a seed. If not, PyTorch draws each element's number.
    seeds_dropout = False
    # Whether an optimizer's update takes one pass, however many parameters it has.
    fuses_updates = False
    # Why kernels cannot be generated, if the user asked for generated ones.
    obstacle = ""

    def key(self) -> Any:
        """All that lowering depends on besides the graph, for the cache. None turns caching off."""
        return self.name, build_identity()

    def offers(self, family: Family, dtype: torch.dtype) -> bool:
        """Whether graphs can call PyTorch's own kernels for this family, in this type."""
        return False

    def arrange(self, graph: ir.Graph, wrt: Sequence[ir.Value]) -> None:
        """Rewrite a forward graph before it is differentiated."""
        trim_spectra(graph)

    def prepare(self, graph: ir.Graph) -> None:
        """Apply the rewrites that span many nodes, before a graph is cut into stages."""

    def compile(
        self, graph: ir.Graph, role: Role, after: Callable[[str, ir.Graph], object] | None = None
    ) -> Lowered:
        self.lower(graph, role, after)
        return Lowered.of(graph)

    def open(self, graph: Lowered, output_devices: Sequence[torch.device]) -> Session:
        raise NotImplementedError


def fused_gradients() -> Mapping[str, Rule]:
    """Rules for the fused gradient kernels, if onnxruntime-training is installed."""
    return training_kernels.RULES if is_training_build() else {}


def readable(graph: ir.Graph) -> bytes:
    """A serialized copy in standard operators, with its shapes, for people to inspect."""
    graph = walk.extract(graph, graph.inputs, graph.outputs)
    lower(graph)
    return serialized(graph)


def serialized(graph: ir.Graph) -> bytes:
    return ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()
