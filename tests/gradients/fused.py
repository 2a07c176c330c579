"""Checking one of ONNX Runtime's own operators, whose inputs are given by their names."""

import functools

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnxruntime.capi._pybind_state import get_all_operator_schema

import ortgrad
from tests.onnx_check import (
    OLD_RUNTIME,
    check_model,
    declare,
    gradients,
    make_model,
    run,
)

MICROSOFT = "com.microsoft"


def int32(values):
    return np.array(values, np.int32)


def kernel_cases(cases, quick=0):
    """Each case with static and with symbolic sizes. All but the first few are slow."""
    entries = [
        pytest.param(case, form, id=f"{name}-{form}", marks=[pytest.mark.slow] * slow)
        for i, (name, case) in enumerate(cases.items())
        for form in ("symbolic", "static")
        for slow in [i >= quick or form == "static"]
    ]
    return pytest.mark.parametrize(("case", "form"), entries)


@functools.cache
def _input_names(op_type, domain):
    if OLD_RUNTIME:
        pytest.skip("the bodies follow the fused kernels of ONNX Runtime 1.32")
    schemas = (s for s in get_all_operator_schema() if (s.domain, s.name) == (domain, op_type))
    return [entry.name for entry in next(schemas).inputs]


def _node(op_type, case, domain):
    feeds = {name: x for name, x in case.items() if isinstance(x, np.ndarray | np.generic)}
    attributes = {name: x for name, x in case.items() if name not in feeds}
    outputs = attributes.pop("outputs", 1)
    outputs = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    names = [name if name in feeds else "" for name in _input_names(op_type, domain)]
    assert set(feeds) <= set(names)
    while not names[-1]:
        names.pop()
    node = helper.make_node(op_type, names, outputs, domain=domain, **attributes)
    return node, {name: np.asarray(x) for name, x in feeds.items()}


def lone_node(op_type, case, domain=MICROSOFT):
    """A model of the node, which need not run, and its feeds."""
    node, feeds = _node(op_type, case, domain)
    given = [declare(name, x) for name, x in feeds.items()]
    made = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in node.output]
    imports = [helper.make_opsetid("", 20), helper.make_opsetid(domain, 1)]
    graph = helper.make_graph([node], "test", given, made)
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def check_fused(op_type, case, form, *, domain=MICROSOFT, where=None, **settings):
    """Check against the kernel. With `where`, only that part of the first output is checked."""
    node, feeds = _node(op_type, case, domain)
    nodes, outputs, constants = [node], [name for name in node.output if name], {}
    if where is not None:
        nodes.append(helper.make_node("Where", ["where", outputs[0], "zero"], ["kept"]))
        outputs, constants = ["kept"], {"where": where, "zero": np.float32(0)}
    model = make_model(nodes, feeds, outputs, constants=constants, symbolic=form == "symbolic")
    wrt = [name for name, x in feeds.items() if x.dtype.kind == "f" and x.size]
    check_model(model, feeds, **{"wrt": wrt} | settings)


def same_as(model, reference, feeds):
    """Return the first output and its gradients, after comparing them with any `reference`."""
    wrt = [name for name, x in feeds.items() if x.dtype.kind == "f"]
    first = ortgrad.differentiate(model, of="y0", wrt=wrt).graph.output[0]
    shape = [dim.dim_value for dim in first.type.tensor_type.shape.dim]
    cotangents = {"y0": np.random.default_rng(0).standard_normal(shape).astype("f")}
    found = gradients(model, feeds, cotangents, wrt)
    if reference is not None:
        expected = gradients(reference, feeds, cotangents, wrt) | run(reference, feeds)
        for name in ("y0", *(f"{name}.grad" for name in wrt)):
            np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5)
    return found
