"""A file's nodes on generated kernels, against ONNX Runtime's own, for ONNX's test cases.

A file may have attributes and types that no translation from PyTorch gives the kernels.
"""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortgrad
from ortgrad.export.onnx_model import finishing, preparation
from ortgrad.kernels.cpu import OPERATORS
from ortgrad.targets.cpu import fusible
from ortgrad.training.backends import backend_for
from tests.sweeps.onnx_nodes import cases

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:The model runs on standard")]


def results(proto, feeds, kernels, folder):
    backend, names = backend_for("cpu", kernels), [y.name for y in proto.graph.output]
    run = backend.open(lambda: (ir.from_proto(proto), folder))
    values = {name: backend.put(np.require(x, requirements="C")) for name, x in feeds.items()}
    return [np.array(backend.get(y)) for y in run(values, names)]


def as_in_a_file(case):
    """With its integer settings as constants, and its gradients. None if it is not all floats."""
    model = ir.from_proto(case.model)
    model.opset_imports[""] = min(model.opset_imports[""], 22)  # ONNX Runtime lags behind ONNX.
    model.ir_version = min(model.ir_version, 10)
    data, wanted = (
        [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in arrays]
        for arrays in case.data_sets[0]
    )
    if not all(isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biuf" for x in data):
        return None
    graph, feeds = model.graph, {}
    for position, (x, array) in enumerate(zip(list(graph.inputs), data, strict=True)):
        if position and array.dtype == np.int64:
            graph.inputs.remove(x)
            x.const_value = ir.tensor(np.asarray(array), name=x.name)
            graph.register_initializer(x)
        else:
            feeds[x.name] = np.asarray(array)
    try:
        model, random = ortgrad.differentiate(model), np.random.default_rng(0)
    except ortgrad.OrtgradError:
        finishing.standardize(model := preparation.prepare(model))
    else:
        for y, array in zip(graph.outputs, wanted, strict=True):
            if any(x.name == f"{y.name}.grad" for x in model.graph.inputs):
                feeds[f"{y.name}.grad"] = np.asarray(random.normal(size=array.shape), array.dtype)
    return ir.to_proto(model), feeds


STANDARD = {schema.name for schema in onnx.defs.get_all_schemas()}


@pytest.mark.parametrize("operator", sorted({*OPERATORS, *fusible.RULES} & STANDARD))
def test_an_operator(operator, tmp_path):
    own = [x for x in cases().values() if [n.op_type for n in x.model.graph.node] == [operator]]
    compared = 0
    for case in own:
        try:
            expected = results(*(file := as_in_a_file(case)), "standard", tmp_path)
        except Exception:  # The case has types other than float, or no stock kernel.
            continue
        compared += 1
        for found, y in zip(results(*file, "generated", tmp_path), expected, strict=True):
            rounding = 2e-3 if y.dtype == np.float16 else 1e-4 * (y.dtype.kind == "f")
            largest = np.abs(y[np.isfinite(y)].astype(float)).max(initial=0)
            np.testing.assert_allclose(
                found, y, rounding, rounding * max(largest, 0.01), err_msg=case.name, strict=True
            )
    assert compared or not own
