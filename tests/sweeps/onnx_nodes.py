"""`differentiate` on the node test models that the onnx package generates.

`python -m tests.sweeps.onnx_nodes [pattern]` lists the cases, of those whose names match, that
do not agree with finite differences.
"""

import contextlib
import functools
import re
import sys
import warnings
import zlib
from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx_ir import DataType

import ortgrad
from tests.onnx_check import is_valid, run
from tests.sweeps.differences import NotSmooth, disagreement, find_probes, finite, is_finite

# Outcomes of the cases that count, and of those that do not.
COUNTED = AGREES, REFUSED, WRONG, CRASHES, UNCHECKED = (
    "agrees", "refused", "wrong", "crashes", "unchecked",
)  # fmt: skip
NOT_RUN, NOT_DIFFERENTIABLE = "not run by ONNX Runtime", "no float tensor in or out"

HALF = {DataType.FLOAT16, DataType.BFLOAT16}
REAL = {DataType.FLOAT, DataType.DOUBLE, *HALF}
# Float inputs that ONNX declares not differentiable: indices, counts, ratios of sizes, boxes.
SETTINGS = {"OneHot": (0, 1), "Resize": (1, 2), "RoiAlign": (1,), "Upsample": (1,)}
RANDOM = {"Bernoulli": float, "Dropout": int, "RandomUniformLike": float}


class Outcome(NamedTuple):
    operator: str
    status: str
    detail: str = ""


@functools.cache
def cases():
    """Every case by name. A function body's case is named after its node's, with a suffix."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return {case.name: case for case in collect_testcases()}


def sweep(names=None):
    """The outcome of each case."""
    return {name: outcome(name) for name in (cases() if names is None else names)}


def outcome(name):
    node = cases()[name.partition("_expanded")[0]].model.graph.node[0]
    operator = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
    return Outcome(operator, *_check(cases()[name]))


def summary(outcomes):
    """The counts of the cases that count, in all and for each operator."""
    operators = {}
    for found in outcomes.values():
        if found.status in COUNTED:
            operators.setdefault(found.operator, Counter())[found.status] += 1
    return {
        "onnx": onnx.__version__,
        "onnxruntime": onnxruntime.__version__,
        "total": dict(sorted(Counter(found.status for found in outcomes.values()).items())),
        "operators": {name: dict(sorted(operators[name].items())) for name in sorted(operators)},
    }


def _check(case):
    model, feeds = _runnable(case)
    graph = model.graph
    wrt = [x.name for x in graph.inputs if _is_real(x) and not _is_setting(x)]
    of = [y.name for y in graph.outputs if _is_real(y)]
    if not wrt or not of:
        return (NOT_DIFFERENTIABLE,)
    if (own := _load(model, of, feeds)) is None:
        return (NOT_RUN,)

    types = {value.name: value.dtype for value in (*graph.inputs, *graph.outputs)}
    rng = np.random.default_rng(zlib.crc32(case.name.encode()))
    forward, working = _reference(model, of, feeds, own)

    def held(name, x):
        return _for_numpy(np.asarray(x).astype(types[name].numpy()))

    def settle(name, x):
        return held(name, x).astype(working or feeds[name].dtype)

    try:
        point, centre, probes = find_probes(forward, feeds, wrt, rng, settle)
    except NotSmooth:
        return UNCHECKED, "no smooth point was found"
    point |= {name: held(name, point[name]) for name in wrt}
    cotangents = {
        y: held(y, rng.standard_normal(v.shape) * is_finite(v)) for y, v in centre.items()
    }
    reshaped = any(y.shape != centre[y.name].shape for y in graph.outputs if y.name in of)
    for y in graph.outputs:  # With its ties gone, Unique has more to return.
        if reshaped:
            y.shape = y.shape and ir.Shape([None] * len(y.shape))

    try:
        original = ir.to_proto(model)
        result = ortgrad.differentiate(original, of=of, wrt=wrt)
        if is_valid(original):
            onnx.checker.check_model(result, full_check=True)
        seeds = {f"{y}.grad": dy for y, dy in cotangents.items()}
        actual = _function(result, [*of, *(f"{x}.grad" for x in wrt)])(point | seeds)
    except ortgrad.UnsupportedError as error:
        named = any(node.op_type in str(error) for node in graph.all_nodes())
        return REFUSED if named else CRASHES, str(error)
    except Exception as error:
        return CRASHES, repr(error)

    precision = max((float(kind.eps) for kind in _types_in(graph) & HALF), default=0.0)
    values = own(point)
    for name, y in values.items():
        if not _same(actual[name], y, 1e-4 + 4 * precision):
            return WRONG, f"the output {name} has changed"
    # Where float32 itself loses the outputs, as near a variance of zero, it loses their slope too.
    noise = (
        0 if precision else sum(np.linalg.norm(finite(values[y]) - finite(centre[y])) for y in of)
    )
    for probe in probes:
        gradient = actual[f"{probe.name}.grad"]
        if why := disagreement(probe, centre, cotangents, gradient, precision, noise):
            return WRONG, why
    return (AGREES,)


def _same(a, b, tolerance):
    if a.shape != b.shape or (is_finite(a) != is_finite(b)).any():
        return False
    return np.allclose(finite(a), finite(b), tolerance, tolerance)


def _load(model, of, feeds):
    """The model as a function. Kernels lag behind ONNX, so it steps back to an opset that runs."""
    given = model.opset_imports.get("", 0)
    for version in (given, *range(given - 1, 19, -1)):
        model.opset_imports[""] = version or 20
        proto = ir.to_proto(model)
        if version == given or is_valid(proto):
            with contextlib.suppress(Exception):
                function = _function(proto, of)
                function(feeds)
                return function
    return None


def _reference(model, of, feeds, own):
    """What differences are taken of, and in which type: the widest that has kernels."""
    has_settings = any(_is_setting(x) for x in model.graph.inputs)
    choices = [(HALF, DataType.FLOAT, None)]
    if not has_settings and not _is_random(model.graph):
        choices.insert(0, (REAL, DataType.DOUBLE, np.float64))
    for narrow, wide, working in choices:
        real = {x.name for x in model.graph.inputs if working and _is_real(x)}
        with contextlib.suppress(Exception):
            function = _function(_widened(model, narrow, wide), of)
            function(feeds | {name: feeds[name].astype(working) for name in real})
            return _guarded(function), working
    return _guarded(own), None


def _is_random(graph):
    return any(node.op_type in RANDOM for node in graph.all_nodes())


def _is_real(value):
    return type(value.type) is ir.TensorType and value.dtype in REAL


def _is_setting(value):
    return any(use.idx in SETTINGS.get(use.node.op_type, ()) for use in value.uses())


def _runnable(case):
    """The case's model and feeds, with its randomness seeded.

    An input that NumPy cannot hand over, such as one of 4-bit integers, becomes an initializer.
    """
    model, feeds = ir.from_proto(case.model), {}
    model.ir_version = min(max(model.ir_version, 4), 13)
    for value, data in zip(list(model.graph.inputs), case.data_sets[0][0], strict=False):
        if isinstance(data, onnx.TensorProto):
            data = numpy_helper.to_array(data)
        if type(value.type) is not ir.TensorType:
            feeds[value.name] = data
        elif _is_real(value) or value.dtype.numpy().isbuiltin == 1:
            feeds[value.name] = _for_numpy(np.asarray(data))
        else:
            value.const_value = ir.tensor(np.asarray(data), name=value.name)
            model.graph.inputs.remove(value)
            model.graph.register_initializer(value)
    for node in model.graph.all_nodes():
        if (kind := RANDOM.get(node.op_type)) and model.opset_imports[""] >= 12:
            node.attributes.add(ir.convenience.convert_attribute("seed", kind(1)))
    return model, feeds


def _for_numpy(x):
    return x.astype(np.float32) if x.dtype.name in ("float16", "bfloat16") else x


def _function(proto, outputs):
    """Run a model for some of its outputs. Half precision comes and goes as float32."""
    model = ir.from_proto(proto)
    graph = model.graph
    kept = [y for y in graph.outputs if y.name in outputs]
    graph.outputs.clear()
    for y in kept:
        if y.dtype in HALF:
            cast = ir.node("Cast", [y], {"to": 1}, outputs=[ir.val(y.name, DataType.FLOAT)])
            y.name = f"{y.name}.half"
            graph.append(cast)
            y = cast.outputs[0]
        graph.outputs.append(y)
    for i, x in enumerate(list(graph.inputs)):
        if _is_real(x) and x.dtype in HALF:
            graph.inputs[i] = wide = ir.val(x.name, DataType.FLOAT, x.shape)
            cast = ir.node("Cast", [wide], {"to": int(x.dtype)}, outputs=[ir.val(f"{x.name}.half")])
            x.replace_all_uses_with(cast.outputs[0])
            graph.insert_before(graph[0], cast)
    proto = ir.to_proto(model)
    if _is_random(graph):
        return functools.partial(run, proto)  # Only a new session repeats the draw.
    return run(proto, None)


def _guarded(forward):
    """An input outside the operator's domain is no place to take a derivative."""

    def call(feeds):
        try:
            return forward(feeds)
        except Exception as error:
            raise NotSmooth from error

    return call


def _type_attributes(graph):
    for node in graph.all_nodes():
        for name in ("to", "dtype", "output_dtype", "softmax_precision", "stash_type"):
            if name in node.attributes:
                yield node, name


def _types_in(graph):
    named = (node.attributes[name].value for node, name in _type_attributes(graph))
    return {*map(DataType, named), *(value.dtype for value in (*graph.inputs, *graph.outputs))}


def _widened(given, narrow, wide):
    """The same model with the type `wide` wherever it has one of `narrow`."""
    model = given.clone()
    graphs = list(model.graphs())
    for value in (v for g in graphs for v in (*g.inputs, *(y for n in g for y in n.outputs))):
        if _is_real(value) and value.dtype in narrow:
            value.type = ir.TensorType(wide)
    for node, name in _type_attributes(model.graph):
        if node.attributes[name].value in narrow:
            node.attributes.add(ir.AttrInt64(name, wide))
    for node in model.graph.all_nodes():
        if (held := node.attributes.get("value")) and held.value.dtype in narrow:
            node.attributes.add(
                ir.AttrTensor("value", ir.tensor(held.value.numpy().astype(wide.numpy())))
            )
    return ir.to_proto(model)


if __name__ == "__main__":
    results = sweep([name for name in cases() if re.search("".join(sys.argv[1:]), name)])
    for name, found in results.items():
        if found.status in COUNTED and found.status != AGREES:
            print(name, found.status, found.detail)
    print(summary(results)["total"])
