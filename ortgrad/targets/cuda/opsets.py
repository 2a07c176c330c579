"""Choosing the opset at which the installed CUDA provider has a graph's kernels.

Graphs are built at opset 20. ONNX Runtime before 1.27 has Equal, ReduceMax and ReduceMin only up to
opset 18, and before 1.25 also Pad, Resize and ConstantOfShape. Conv takes bfloat16 only from opset
22, where other kernels are missing.
"""

from __future__ import annotations

import functools

import onnx
import onnx.parser
import onnx_ir as ir
import torch
from onnx_ir import DataType, Graph, Node

from ortgrad.graph import walk
from ortgrad.graph.builder import Builder, schema
from ortgrad.graph.functions import rewrite
from ortgrad.graph.values import OPSET, attribute, inputs
from ortgrad.passes import half
from ortgrad.passes.legalize import single_node_model, type_parameters
from ortgrad.runtime.kernel_support import has_kernel

_OLD, _NEW = 18, 22
_EQUAL = f"""<ir_version: 10, opset_import: ["": {OPSET}]>
    g (float[2] x) => (bool[2] y) {{ y = Equal(x, x) }}"""


def runs(device: torch.device, model: bytes) -> bool:
    """Whether a model's only node has a kernel at the opset that `choose_opset` will pick."""
    return _runs_at(device, _default_opset(device), model) or _is_bfloat16_conv(
        _parsed(model).graph[0]
    )


def choose_opset(graph: Graph, device: torch.device) -> None:
    """Set the graph's opset. This must be the last pass, since the others write opset 20."""
    version = _default_opset(device)
    if convolutions := list(filter(_is_bfloat16_conv, graph.all_nodes())):
        if all(_runs_at_new_opset(device, version, node) for node in graph.all_nodes()):
            version = _NEW
        for node in convolutions if version != _NEW else ():
            rewrite(Builder(node.graph), node, half.in_float32)  # type: ignore[arg-type]
    _rewrite_for(graph, version)


def _default_opset(device: torch.device) -> int:
    """The opset for a graph with no bfloat16 Conv."""
    return OPSET if has_kernel(device, _equal_model()) else _OLD


@functools.cache
def _equal_model() -> bytes:
    return onnx.parser.parse_model(_EQUAL).SerializeToString()


def _is_bfloat16_conv(node: Node) -> bool:
    is_conv = node.op_type == "Conv" and not node.domain
    return is_conv and inputs(node)[0].dtype == DataType.BFLOAT16


def _runs_at_new_opset(device: torch.device, version: int, node: Node) -> bool:
    """Whether a node that has a kernel at `version` also has one at opset 22."""
    formal = None if node.domain or node.op_type == "Constant" else schema(node.op_type, _NEW)
    if formal is None or formal.since_version <= version:
        return True
    if walk.subgraphs(node) or any(x and x.type is None for x in node.inputs):
        return False  # Such a node cannot be loaded alone to find out.
    return _runs_at(device, _NEW, single_node_model(node, type_parameters(node)))


@functools.lru_cache(maxsize=4096)
def _runs_at(device: torch.device, version: int, model: bytes) -> bool:
    if version != OPSET:
        parsed = _parsed(model)
        if version == _OLD and attribute(parsed.graph[0], "mode") == "wrap":
            return False  # At opset 18, Pad accepts this later mode but pads in another mode.
        _rewrite_for(parsed.graph, version)
        model = ir.to_proto(parsed).SerializeToString()
    return has_kernel(device, model)


def _parsed(model: bytes) -> ir.Model:
    return ir.from_proto(onnx.load_from_string(model))


def _rewrite_for(graph: Graph, version: int) -> None:
    if version == OPSET:
        return
    graph.opset_imports[""] = version
    for node in (node for node in graph.all_nodes() if version == _OLD and not node.domain):
        node.attributes.pop("saturate", None)  # It concerns only 8-bit floats.
        if node.op_type == "GridSample" and attribute(node, "mode") in ("linear", "cubic"):
            node.attributes.add(ir.AttrString("mode", f"bi{attribute(node, 'mode')}"))
