"""Which ONNX operators have a gradient, and which of a model's lack one."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from ortgrad.autodiff.registry import differentiable_inputs, find_template, templates, zero
from ortgrad.autodiff.sweep import dependents, may_be_float
from ortgrad.errors import OrtgradError
from ortgrad.export.differentiate import differentiate
from ortgrad.export.onnx_model import preparation
from ortgrad.export.onnx_model.stored_tensors import fed_inputs
from ortgrad.export.onnx_model.weights import is_weight
from ortgrad.gradients.quantization import straight_through
from ortgrad.graph import notes, walk
from ortgrad.graph.builder import schema
from ortgrad.graph.functions import bodies
from ortgrad.graph.values import DOMAIN, is_float, operator_name, opset, source

KINDS = "template", "through its body", "zero", "needs none", "missing"
TEMPLATE, BODY, ZERO, NEEDLESS, MISSING = KINDS


class Entry(NamedTuple):
    domain: str
    operator: str
    gradient: str
    nodes: int = 0

    @property
    def name(self) -> str:
        return f"{self.domain}::{self.operator}".lstrip(":")


def known_operators() -> list[Entry]:
    """ONNX's standard operators, and those of other domains that have a gradient."""
    current = (s for s in onnx.defs.get_all_schemas() if not (s.domain or s.deprecated))
    kinds = {("", formal.name): _by_schema(formal) for formal in current}
    kinds |= dict.fromkeys(bodies(), BODY)
    kinds |= {
        (domain, name): ZERO if rule is zero else TEMPLATE for domain, name, _, rule in templates()
    }
    return [Entry(*key, how) for key, how in sorted(kinds.items()) if key[0] != DOMAIN]


def model_operators(model: ir.Model) -> list[Entry]:
    """Count the model's nodes by operator and by kind of gradient.

    A node needs a gradient if it lies between a float input or weight and a float output.
    """
    graph = preparation.prepare(model.clone()).graph
    active = dependents(graph, filter(is_float, (*graph.inputs, *weights(graph))))
    needed = walk.ancestors(filter(may_be_float, graph.outputs))
    counts = Counter[tuple[str, str, str]]()
    for node in graph:
        needs_gradient = node in needed and not active.isdisjoint(differentiable_inputs(node))
        inner = (n for body in walk.subgraphs(node) for n in body.all_nodes())
        for each in (node, *inner):
            if not _is_added(each):
                how = _by_node(each) if needs_gradient else NEEDLESS
                how = TEMPLATE if find_template(each) is straight_through else how
                counts[each.domain, each.op_type, how] += 1
    return [Entry(*key, count) for key, count in sorted(counts.items())]


def refusal(model: ir.Model) -> str | None:
    """The error that differentiating the model raises, such as for an attribute, or None."""
    graph = model.graph
    fed = filter(is_float, fed_inputs(graph))
    try:
        differentiate(model, wrt=[str(x.name) for x in (*fed, *weights(graph))] or None)
    except OrtgradError as error:
        return str(error)
    return None


def weights(graph: ir.Graph) -> list[ir.Value]:
    return list(filter(is_weight, graph.initializers.values()))


def _is_added(node: ir.Node) -> bool:
    """Whether preparation added this node, other than to replace a node of the same operator."""
    replaces = notes.SOURCE.of(node) is not None and not notes.FLOAT_COPY.of(node)
    same = replaces and source(node).operator == operator_name(node)
    return str(node.name).startswith(walk.PREFIX) and not same


def _by_node(node: ir.Node) -> str:
    if not (
        any(map(may_be_float, differentiable_inputs(node))) and any(map(may_be_float, node.outputs))
    ):
        return NEEDLESS
    if template := find_template(node):
        return ZERO if template is zero else TEMPLATE
    formal = schema(node.op_type, opset(node), node.domain)
    has_body = (node.domain, node.op_type) in bodies() or (formal and _has_body(formal))
    return BODY if has_body else MISSING


def _by_schema(formal: Any) -> str:
    allowed = {entry.type_param_str: entry.allowed_type_strs for entry in formal.type_constraints}
    for side in (formal.inputs, formal.outputs):
        if not any("float" in t for p in side for t in allowed.get(p.type_str, [p.type_str])):
            return NEEDLESS
    return BODY if _has_body(formal) else MISSING


def _has_body(formal: Any) -> bool:
    return formal.has_function or formal.has_context_dependent_function
