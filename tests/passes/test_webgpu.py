"""Unusual inputs to the rewrites for WebGPU, computed by the CPU's kernels."""

import numpy as np
import onnx.parser
import pytest

import ortgrad
from tests.onnx_check import normal, run


def model_of(text, opset=20):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}')


def assert_same_results(model, **feeds):
    actual, expected = (run(m, feeds)["y"] for m in (ortgrad.for_webgpu(model), model))
    np.testing.assert_allclose(actual, expected, rtol=2e-6, strict=True)


@pytest.mark.parametrize("exponent", ["Cast<to = 11>", "Identity"])
@pytest.mark.parametrize("step", [-10, 3])
def test_one_minus_a_power_with_any_exponent(exponent, step):
    model = model_of(f"""(int64 step) => (float y) {{
        one = Constant<value = double {{1}}>()
        beta = Constant<value = double {{0.5}}>()
        count = {exponent}(step)
        power = Pow(beta, count)
        rest = Sub(one, power)
        y = Cast<to = 1>(rest)
    }}""")
    assert_same_results(model, step=np.array(step))


@pytest.mark.parametrize("call", ["Mod(a, b)", "Sign(a)"])
def test_unsigned_integers(call):
    model = model_of(f"(uint8[3] a, uint8[3] b) => (uint8[3] y) {{ y = {call} }}")
    assert_same_results(model, a=np.uint8([7, 0, 200]), b=np.uint8([2, 5, 7]))


@pytest.mark.parametrize("op_type", ["LogSoftmax", "Softmax"])
def test_an_older_opset_keeps_its_meaning(op_type):
    model = model_of(f"(float[2, 3, 4] x) => (float[2, 3, 4] y) {{ y = {op_type}(x) }}", 11)
    assert_same_results(model, x=normal(2, 3, 4).astype(np.float32))


def test_a_slice_beyond_the_integers_that_float32_holds():
    length = 2**24 + 8
    model = model_of(f"""(bool[{length}] x) => (bool[4] y) {{
        start = Constant<value = int64[1] {{-4}}>()
        end = Constant<value = int64[1] {{{length}}}>()
        axis = Constant<value = int64[1] {{0}}>()
        y = Slice(x, start, end, axis)
    }}""")
    assert_same_results(model, x=np.tile([False, True], length // 2))


@pytest.mark.parametrize("call", ["GatherND(x, i)", "ScatterND(x, i, u)"])
def test_index_tuples_are_checked(call):
    """WebGPU's kernels accept any index. The CPU's do not, so here they get a valid one."""
    result = "float[1]" if call.startswith("Gather") else "float[2, 3]"
    model = model_of(f"(float[2, 3] x, int64[1, 2] i, float[1] u) => ({result} y) {{ y = {call} }}")
    feeds = {"x": np.ones((2, 3), "f"), "u": np.zeros(1, "f")}
    assert_same_results(model, i=np.int64([[-2, 2]]), **feeds)
    rewritten = ortgrad.for_webgpu(model)
    rewritten.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([[0, 0]]), "valid"))
    next(node for node in rewritten.graph.node if node.op_type.endswith("ND")).input[1] = "valid"
    for index in ([2, 0], [0, -4]):
        with pytest.raises(Exception, match="indices in range"):
            run(rewritten, feeds | {"i": np.int64([index])})
