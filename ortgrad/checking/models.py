"""Checking an ONNX model's gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.autodiff.registry import differentiable_inputs, find_template, zero
from ortgrad.autodiff.sweep import dependents
from ortgrad.checking.coverage import weights
from ortgrad.checking.finite_differences import ROUGH, Arrays, compare, is_float_array, runner
from ortgrad.checking.result import CheckResult, Culprit
from ortgrad.checking.templates import describe_templates
from ortgrad.display import plural
from ortgrad.errors import OrtgradError
from ortgrad.export.onnx_model.gradients import choose_values
from ortgrad.export.onnx_model.preparation import without_rounding
from ortgrad.export.onnx_model.stored_tensors import fed_inputs
from ortgrad.graph import walk
from ortgrad.graph.values import IR_VERSION, describe, is_float, operator_name, source, tensor
from ortgrad.names import unknown

_DEFAULT_SIZE = 2


def check_model(
    model: ir.Model, given: Arrays, sizes: Mapping[str, int], wrt: Sequence[str]
) -> CheckResult:
    """Compare gradients with finite differences, by default for every float input and weight.

    Inputs that are not `given` are generated, with these `sizes` for named dimensions.
    """
    groups, smooth = _groups(model.graph, wrt), without_rounding(model)
    model = smooth or model.clone()
    for node in model.graph:  # Templates are looked up by the node's version.
        node.version = model.opset_imports.get(node.domain)
    feeds = _feeds(model, given, sizes)
    names = [name for group in groups.values() for name in group]
    rows = compare(model, feeds, groups)
    culprit, notes = None, []
    if any(row.note == ROUGH or not row.ok for row in rows):
        culprit, count = _first_to_differ(model, feeds, names)
        notes = [] if culprit else [f"Each of {plural(count, 'node')} agrees when tried by itself."]
    if smooth:
        notes.append("Gradients pass straight through quantisation, so its rounding was left out.")
    return CheckResult(tuple(rows), culprit, tuple(notes), "finite differences")


def _groups(graph: ir.Graph, wrt: Sequence[str]) -> dict[str, list[str]]:
    """Group the tensors that are perturbed together.

    Weights at the same input of the same operator share a group, since a faulty template affects
    them all.
    """
    values = {str(v.name): v for v in (*graph.inputs, *graph.initializers.values())}
    trained = [] if wrt else weights(graph)
    groups = defaultdict(list)
    for value in choose_values("wrt", list(wrt) or None, values, [*fed_inputs(graph), *trained]):
        use = next(iter(value.uses())) if value in trained else None
        groups[f"input {use.idx} of {use.node.op_type}" if use else value].append(str(value.name))
    return {f"{len(n)} weights, {key}" if len(n) > 1 else n[0]: n for key, n in groups.items()}


def _feeds(model: ir.Model, given: Arrays, sizes: Mapping[str, int]) -> Arrays:
    inputs = {str(value.name): value for value in model.graph.inputs}
    dimensions = {str(d) for x in inputs.values() for d in x.shape or () if not isinstance(d, int)}
    for role, names, known in (("--inputs", given, inputs), ("--size", sizes, dimensions)):
        for name in names:
            if name not in known:
                raise unknown(role, name, list(known))
    lengths = dict(sizes)
    for name, array in given.items():
        pairs = zip(inputs[name].shape or (), array.shape, strict=False)
        lengths |= {str(d): n for d, n in pairs if not isinstance(d, int) and d.value}
    missing = {n: x for n, x in inputs.items() if n not in given and not x.is_initializer()}
    run, remedy = runner(model), " Give it real ones with --inputs, or sizes with --size."
    for positive in (False, True):  # Logarithms and roots need positive inputs.
        random = np.random.default_rng(0)
        feeds = given | {
            n: _generate_input(x, lengths, random, positive) for n, x in missing.items()
        }
        try:
            outputs = run(feeds).values()
        except OrtgradError as error:
            made_up = f"\nIts inputs were made up.{remedy}" if missing else ""
            raise OrtgradError(f"{error}{made_up}") from None
        if not any(np.isnan(y).any() for y in outputs if is_float_array(y)):
            return feeds
    raise OrtgradError("The model's outputs have NaN for these inputs." + remedy * bool(missing))


def _generate_input(x: ir.Value, lengths: Mapping[str, int], random: Any, positive: bool) -> Any:
    if not isinstance(x.type, ir.TensorType) or x.shape is None or x.dtype == ir.DataType.STRING:
        raise OrtgradError(f"Cannot make up {x.name!r}, which is {describe(x)}. Use --inputs.")
    shape = [d if isinstance(d, int) else lengths.get(str(d), _DEFAULT_SIZE) for d in x.shape]
    if not is_float(x):  # The number 1 is valid as an index, a count and a mask.
        return np.ones(shape, x.type.dtype.numpy())
    drawn = random.uniform(0.1, 0.9, shape) if positive else random.standard_normal(shape)
    return np.asarray(drawn, x.type.dtype.numpy())


def _first_to_differ(model: ir.Model, feeds: Arrays, wrt: list[str]) -> tuple[Culprit | None, int]:
    """Check each node alone on its real inputs. Returns the first to fail, and the count tried."""
    graph = model.graph
    values = _inner_values(model, feeds)
    variables = [x for x in (*graph.inputs, *graph.initializers.values()) if x.name in wrt]
    active, count = dependents(graph, variables), 0
    for node in graph:
        variable_inputs = [
            x
            for x in differentiable_inputs(node)
            if x in active and is_float_array(values.get(x.name))
        ]
        floats = [y for y in node.outputs if y in active and is_float_array(values.get(y.name))]
        active.difference_update(y for y in node.outputs if _is_integer(values.get(y.name)))
        arrays = all(isinstance(values.get(x.name), np.ndarray) for x in walk.operands(node))
        if not (variable_inputs and floats and arrays) or find_template(node) is zero:
            continue
        names = list(dict.fromkeys(str(x.name) for x in variable_inputs))
        alone = _single_node_model(model, node, values, names)
        rows = compare(alone, {n: values[n] for n in names}, {n: [n] for n in names})
        count += 1
        if wrong := next((row for row in rows if not row.ok), None):
            used = describe_templates([node]) if wrong.kind == "gradient" else ()
            return Culprit(
                operator_name(node), source(node).line, "", wrong.kind, wrong.error, used
            ), count
    return None, count


def _is_integer(x: Any) -> bool:
    return isinstance(x, np.ndarray) and not is_float_array(x)


def _inner_values(model: ir.Model, feeds: Arrays) -> dict[Any, Any]:
    exposed = model.clone()
    graph = exposed.graph
    inner = [y for node in graph for y in node.outputs if y.name and not y.is_graph_output()]
    graph.outputs.extend(inner)
    initializers = {
        n: x.const_value.numpy() for n, x in graph.initializers.items() if x.const_value
    }
    return {**initializers, **feeds, **runner(exposed)(feeds)}


def _single_node_model(
    model: ir.Model, node: ir.Node, values: Mapping[Any, Any], fed: list[str]
) -> ir.Model:
    """A model of one node, in which the operands that are not `fed` are constants."""

    def declare(name: str | None) -> ir.Value:
        array = values[name]
        return tensor(str(name), ir.DataType.from_numpy(array.dtype), array.shape)

    mapping = {x: declare(x.name) for x in walk.operands(node)}
    constants = [x for x in mapping.values() if x.name not in fed]
    for x in constants:
        x.const_value = ir.tensor(values[x.name], name=x.name)
    inputs = [x for x in mapping.values() if x.name in fed]
    copy = walk.copy_node(node, mapping, keep_names=True)
    outputs = [y for y in copy.outputs if is_float_array(values.get(y.name))]
    for y in outputs:
        y.type, y.shape = declare(y.name).type, declare(y.name).shape
    imports = dict(model.opset_imports)
    graph = ir.Graph(
        inputs, outputs, nodes=[copy], initializers=constants, opset_imports=imports, name="node"
    )
    functions = [function.clone() for function in model.functions.values()]
    return ir.Model(graph, ir_version=max(model.ir_version, IR_VERSION), functions=functions)
