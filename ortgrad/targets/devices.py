"""What the targets that the engine runs graphs on have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from ortgrad.capture.libraries import Family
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
    # Whether kernels draw dropout's masks from a seed. If not, PyTorch draws a number for each.
    seeds_dropout = False
    # Whether an optimizer's update takes one pass, however many parameters it has.
    fuses_updates = False
    # Why the kernels are not generated, though the user asked for those.
    obstacle = ""

    def key(self) -> Any:
        """All that lowering depends on, besides the graph. None if that cannot be told."""
        return self.name, build_identity()

    def offers(self, family: Family, dtype: torch.dtype) -> bool:
        """Whether its graphs can call PyTorch's own kernels for these, in this type."""
        return False

    def arrange(self, graph: ir.Graph, wrt: Sequence[ir.Value]) -> None:
        """The rewrites of a forward graph that come before it is differentiated."""
        trim_spectra(graph)

    def prepare(self, graph: ir.Graph) -> None:
        """The rewrites that span many nodes, and so must see a graph before it is cut in stages."""

    def compile(
        self, graph: ir.Graph, role: Role, after: Callable[[str, ir.Graph], object] | None = None
    ) -> Lowered:
        self.lower(graph, role, after)
        return Lowered.of(graph)

    def open(self, graph: Lowered, output_devices: Sequence[torch.device]) -> Session:
        raise NotImplementedError


def fused_gradients() -> Mapping[str, Rule]:
    return training_kernels.RULES if is_training_build() else {}


def readable(graph: ir.Graph) -> bytes:
    """A copy in standard operators, with its shapes, for people to look at."""
    graph = walk.extract(graph, graph.inputs, graph.outputs)
    lower(graph)
    return serialized(graph)


def serialized(graph: ir.Graph) -> bytes:
    return ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()
