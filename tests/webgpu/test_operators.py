"""The forms that operators take for WebGPU, against the CPU's kernels for the operators."""

import numpy as np
import onnx.parser
import onnx_ir as ir
import pytest

from ortgrad.graph import inference
from ortgrad.targets.webgpu.target import WebGpu
from ortgrad.training import seeded_random
from tests.onnx_check import ints, node_model, normal, run
from tests.webgpu import driver

pytestmark = pytest.mark.filterwarnings("error:WebGPU has no kernel")

EDGES = np.float32([-np.inf, -2.5, -1.5, -0.6, 0, 0.4, 0.5, 1.5, 2.5, np.inf, np.nan])
WHOLE, FLAGS = ints([-7, 7, 6], [0, -6, 2**25 + 1]), np.array([[True, False, True], [False] * 3])
IMAGE = normal(2, 2, 5, 6).round()  # With ties.
CASES = [
    *((name, [EDGES], {}) for name in ("IsNaN", "IsInf", "Round")),
    ("IsInf", [EDGES], {"detect_negative": 0}),
    *((name, [EDGES[1:-2]], {}) for name in ("Sign", "Softsign", "Selu", "Celu", "Size")),
    ("LogSoftmax", [normal(2, 3, 4) * 60], {"axis": 1}),
    *((name, [normal(2, 3), normal(3), normal(1)], {}) for name in ("Sum", "Mean")),
    *((name, [FLAGS, np.array([False, True, True])], {}) for name in ("Or", "Xor")),
    *(("Mod", [WHOLE, ints(3, -3, -3)], {"fmod": fmod}) for fmod in (0, 1)),
    *((name, [WHOLE], {}) for name in ("Abs", "Neg", "Sign", "Transpose", "ReduceMax", "Identity")),
    *((name, [FLAGS], {}) for name in ("Transpose", "Identity", "Shape")),
    ("Conv", [abs(normal(8, 6, 2, 2)), abs(normal(8, 6, 2, 2))], {"pads": [1] * 4}),
    ("Concat", [FLAGS, FLAGS], {"axis": 1}),
    ("Slice", [WHOLE, ints(-1, 1), ints(-9, 2), ints(1, 0), ints(-2, 1)], {}),
    ("MaxPool", [IMAGE], {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "outputs": 2}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1, "outputs": 2}),
]


def rewritten_on_cpu(loaded, feeds):
    WebGpu().lower(loaded.graph)
    return run(ir.to_proto(loaded), feeds)


on_both = pytest.mark.parametrize(
    "runner", [rewritten_on_cpu, pytest.param(driver.run, marks=pytest.mark.slow)]
)


@on_both
@pytest.mark.parametrize(("op_type", "inputs", "settings"), CASES, ids=[case[0] for case in CASES])
def test_an_operator(runner, op_type, inputs, settings):
    form = "static" if op_type == "Slice" else "runtime"
    model, feeds = node_model(op_type, *inputs, form=form, **settings)
    if op_type == "Slice":  # Its data is fed, and its bounds are not.
        model.graph.input.append(onnx.helper.make_tensor_value_info("x0", 7, WHOLE.shape))
        del model.graph.initializer[0]
        feeds = {"x0": WHOLE}
    found = runner(ir.from_proto(model), feeds)
    for name, expected in run(model, feeds).items():
        exact = expected.dtype.kind != "f"
        np.testing.assert_allclose(found[name], expected, rtol=0 if exact else 1e-5, strict=True)


@on_both
@pytest.mark.parametrize("beta", [0.9, 0.999, 0.999999])
def test_a_bias_correction_keeps_its_precision_in_float32(runner, beta):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        g (int64 step) => (float y) {{
            one = Constant<value = double {{1}}>()
            beta = Constant<value = double {{{beta}}}>()
            count = Cast<to = 11>(step)
            power = Pow(beta, count)
            rest = Sub(one, power)
            y = Cast<to = 1>(rest)
        }}""")
    for step in (1, 2, 140, 160, 10**6):
        assert runner(ir.from_proto(model), {"step": np.array(step)})["y"] == pytest.approx(
            1 - beta**step, rel=2e-6
        )


@on_both
def test_random_draws_are_uniform_and_unrelated(runner):
    def drawn(*key):
        model = ir.from_onnx_text("""
            <ir_version: 10, opset_import: ["": 20]>
            g (float[n] x) => (float[n] y) { y = RandomUniformLike(x) }""")
        inference.infer_graph(model.graph)
        seeded_random.seed_draws(model.graph)
        return runner(model, {"x": np.zeros(count, "f"), seeded_random.KEYS: np.int32([key])})["y"]

    count = 2**16
    first = drawn(5, -9)
    assert 0 < first.min() < first.max() < 1
    neighbours = [np.roll(first, gap) for gap in (1, 2, 64, 256, 4096)]
    for other in (*neighbours, drawn(6, -9), drawn(5, -8)):
        cells, _, _ = np.histogram2d(first, other, 16, [[0, 1]] * 2)
        assert 170 < np.sum((cells - 256) ** 2 / 256) < 350  # Chi-square, of 255 degrees.


@pytest.mark.slow
def test_a_kernel_that_is_wrong_is_left_to_the_cpu():
    scales = np.float32([1, 2, 1.5, 1])
    model, feeds = node_model("Resize", normal(2, 3, 2, 4), None, scales, mode="linear")
    driver.require()
    with pytest.warns(UserWarning, match="1 Resize"):
        found = driver.run(ir.from_proto(model), feeds)
    np.testing.assert_array_equal(found["y0"], run(model, feeds)["y0"])
