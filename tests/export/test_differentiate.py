"""The contract of `differentiate`."""

import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

import ortgrad
from tests.onnx_check import check_model, gradients, ints, make_model, node_model, normal, run

X, DY = normal(2, 3), normal(2, 3, seed=1)
W = np.float32([1, 2, 3])


def parse(graph, opset=20, ir_version=10):
    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}, "other": 1]>'
    return onnx.parser.parse_model(header + graph)


def example(opset=20):
    return parse(
        """g(float[N, 3] x, int64[1] picks) => (float[N, 3] y, float[N, 1] z, int64[2] shape)
        <float[3] w = {1, 2, 3}> {
            h = Mul(x, w)
            y = Sin(h)
            z = Gather<axis=1>(x, picks)
            shape = Shape(x)
        }""",
        opset,
    )


FEEDS = {"x": X, "picks": ints(2)}


def names(values):
    return [value.name for value in values]


@pytest.mark.parametrize("opset", [9, 20])
@pytest.mark.parametrize("wrt", [None, ["w", "h"]])
def test_the_argument_is_unchanged_and_its_type_is_returned(opset, wrt):
    proto, model = example(opset), ir.from_proto(example(opset))
    before, uses = ir.to_proto(model), len(model.graph.initializers["w"].uses())
    from_proto, from_model = (ortgrad.differentiate(given, wrt=wrt) for given in (proto, model))
    assert proto == example(opset)
    assert ir.to_proto(model) == before
    assert len(model.graph.initializers["w"].uses()) == uses
    assert isinstance(from_proto, onnx.ModelProto)
    assert isinstance(from_model, ir.Model)
    assert ir.to_proto(from_model) == from_proto


def test_defaults_are_the_float_inputs_and_outputs():
    model = example()
    graph = ortgrad.differentiate(model).graph
    assert names(graph.input) == ["x", "picks", "y.grad", "z.grad"]
    assert names(graph.output) == ["y", "z", "shape", "x.grad"]
    assert graph.input[:2] == model.graph.input[:]
    assert graph.output[:3] == model.graph.output[:]
    assert graph.output[3].type == model.graph.input[0].type
    check_model(model, FEEDS)


def test_an_initializer_that_is_also_an_input_is_no_default():
    model = example()
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [3]))
    assert names(ortgrad.differentiate(model).graph.output)[3:] == ["x.grad"]


def test_initializers_and_inner_values():
    found = gradients(example(), FEEDS, {"y": DY}, ["w", "h", "x"])
    dh = DY * np.cos(X * W)
    assert list(found)[3:] == ["w.grad", "h.grad", "x.grad"]
    for name, expected in {"h": dh, "w": (dh * X).sum(0), "x": dh * W}.items():
        np.testing.assert_allclose(found[f"{name}.grad"], expected, rtol=1e-5)


def test_an_inner_value_in_of():
    np.testing.assert_allclose(gradients(example(), FEEDS, {"h": DY})["x.grad"], DY * W)


def test_the_result_of_an_inlined_body_in_wrt():
    model = parse(
        """g(float[2, 3] x, float[3] w) => (float[2, 3] y) {
            h = RMSNormalization(x, w)
            y = Mul(h, w)
        }""",
        23,
    )
    found = gradients(model, {"x": X, "w": W}, {"y": DY}, ["h", "x"])
    np.testing.assert_allclose(found["h.grad"], DY * W)


def test_what_has_no_effect_gets_zeros():
    with pytest.warns(UserWarning, match="No gradient reaches 'w'"):
        found = gradients(example(), FEEDS, {"z": DY[:, :1]}, ["w"])
    np.testing.assert_array_equal(found["w.grad"], np.zeros(3, np.float32), strict=True)


def test_one_name_or_a_repeated_one():
    once = ortgrad.differentiate(example(), of="y", wrt="w")
    assert once == ortgrad.differentiate(example(), of=["y", "y"], wrt=("w", "w"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wrt": ["pick"]}, "`wrt` has 'pick'.*nearest are 'picks'"),
        ({"of": ["loss"]}, "`of` has 'loss', but no value has that name"),
        ({"wrt": ["picks"]}, "'picks', which is int64"),
        ({"of": ["shape"]}, "'shape', which is int64"),
        ({"wrt": []}, "nothing to differentiate.*`wrt`"),
        ({"of": ["h"], "wrt": ["h"]}, "'h.grad' would stand for two values"),
    ],
)
def test_bad_names(settings, message):
    with pytest.raises(ortgrad.OrtgradError, match=message):
        ortgrad.differentiate(example(), **settings)


def test_a_clash_with_a_name_in_the_model():
    with pytest.raises(ortgrad.OrtgradError, match=r"'y\.grad' would stand for two values"):
        ortgrad.differentiate(ortgrad.differentiate(example()), of="y", wrt="w")


def test_a_clash_with_a_name_in_a_subgraph():
    model = parse(
        """g(float[3] x, bool c) => (float[3] y) {
            y = If(c) <
                then_branch = a() => (float[3] "x.grad") { "x.grad" = Neg(x) },
                else_branch = b() => (float[3] same) { same = Identity(x) }
            >
        }"""
    )
    with pytest.raises(ortgrad.OrtgradError, match=r"'x\.grad' would stand for two values"):
        ortgrad.differentiate(model, of="y", wrt="x")


def test_a_path_is_not_a_model():
    with pytest.raises(TypeError, match=r"onnx\.load"):
        ortgrad.differentiate("model.onnx")


def test_unsorted_nodes_and_a_cycle():
    model = parse("g(float[2, 3] x) => (float[2, 3] y) { y = Sin(h) h = Exp(x) }")
    found = gradients(model, {"x": X}, {"y": DY})
    np.testing.assert_allclose(found["x.grad"], DY * np.cos(np.exp(X)) * np.exp(X), rtol=1e-5)
    model.graph.node[1].input[0] = "y"
    with pytest.raises(ortgrad.OrtgradError, match="cycle"):
        ortgrad.differentiate(model)


def test_an_unknown_operator_is_refused_only_on_the_gradient_path():
    model = parse("g(float a, float b) => (float y) { [odd] h = other.Odd(a) y = Add(h, b) }")
    with pytest.raises(ortgrad.UnsupportedError, match=r"other::Odd at node 'odd'.*register_grad"):
        ortgrad.differentiate(model)
    assert names(ortgrad.differentiate(model, wrt="b").graph.output) == ["y", "b.grad"]


def test_a_setting_in_wrt_is_refused():
    model, _ = node_model("Resize", normal(1, 1, 2, 2), None, np.float32([1, 1, 2, 2]))
    with pytest.raises(ortgrad.UnsupportedError, match=r"Resize.*Leave 'x2' out of `wrt`"):
        ortgrad.differentiate(model)


IMAGE = normal(1, 2, 3, 4)
SCALES = np.float32([1, 1, 1.5, 2.5])


@pytest.mark.parametrize(
    ("opset", "op_type", "inputs", "settings"),
    [
        (7, "Add", [X, W], {}),
        (7, "Dropout", [X], {"ratio": 0.3}),
        (9, "Clip", [X], {"min": -0.6, "max": 0.9}),
        (9, "Pad", [X], {"pads": [0, 1, 2, 0], "value": 1.5}),
        (9, "Slice", [X], {"starts": [1], "ends": [3], "axes": [1]}),
        (9, "TopK", [X], {"k": 2, "outputs": 2}),
        (9, "Upsample", [IMAGE, SCALES], {"mode": "nearest"}),
        (9, "Upsample", [IMAGE, SCALES], {"mode": "linear"}),
        (9, "Scatter", [W, ints(2), W[:1]], {}),
        (10, "Resize", [IMAGE, SCALES / np.float32([1, 1, 2, 4])], {"mode": "linear"}),
        (11, "Softmax", [IMAGE], {}),
        (11, "LogSoftmax", [IMAGE], {"axis": 2}),
        (11, "Squeeze", [IMAGE], {"axes": [0]}),
        (11, "Unsqueeze", [X], {"axes": [-1, 0]}),
        (11, "Split", [X], {"axis": 1, "split": [1, 2], "outputs": 2}),
        (11, "ReduceSum", [IMAGE], {"axes": [1], "keepdims": 0}),
        (11, "Resize", [IMAGE, np.float32([]), SCALES], {"mode": "linear"}),
        (11, "MeanVarianceNormalization", [IMAGE], {}),
        (13, "Split", [X], {"outputs": 2}),
        (13, "ReduceMax", [IMAGE], {"axes": [-1]}),
        (16, "GridSample", [IMAGE, normal(1, 2, 2, 2) / 2], {"mode": "bilinear"}),
    ],
    ids=lambda value: str(value) if isinstance(value, int | str) else "",
)
def test_an_old_opset_keeps_its_meaning(opset, op_type, inputs, settings):
    model, feeds = node_model(op_type, *inputs, opset=opset, **settings)
    check_model(model, feeds, wrt=["x0"])
    assert ir.from_proto(ortgrad.differentiate(model, wrt="x0")).opset_imports == {"": 20}


C = np.float32([0.5, 2])


@pytest.mark.parametrize(
    ("op_type", "inputs", "settings"),
    [
        ("MatMul", [W, normal(3, 2)], {}),
        ("MatMul", [IMAGE, normal(4, 5)], {}),
        ("Conv", [IMAGE, normal(2, 2, 2, 2)], {}),
        ("MaxPool", [IMAGE], {"kernel_shape": [2, 2]}),
        ("Concat", [X, DY], {"axis": 1}),
        ("LayerNormalization", [X, W], {}),
        ("BatchNormalization", [IMAGE, C, C, C, C], {}),
        ("BatchNormalization", [X.T, C, C, C, C], {}),
        ("GlobalAveragePool", [IMAGE], {}),
        ("Mul", [W, X], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_input_of_unknown_rank(op_type, inputs, settings):
    model, feeds = node_model(op_type, *inputs, **settings)
    y = run(model, feeds)["y0"]
    cotangents, wrt = {"y0": normal(*y.shape)}, list(feeds)[:2]
    expected = gradients(model, feeds, cotangents, wrt)
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.ClearField("shape")
    found = run(ortgrad.differentiate(model, wrt=wrt), feeds | {"y0.grad": cotangents["y0"]})
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-5, strict=True)


def test_a_newer_opset_is_kept():
    assert ir.from_proto(ortgrad.differentiate(example(23))).opset_imports[""] == 23


def test_what_cannot_be_converted_is_refused():
    model, _ = node_model("Resize", IMAGE, np.float32([1, 1, 0.7, 0.7]), opset=10)
    with pytest.raises(ortgrad.UnsupportedError, match=r"Resize.*opset 11 or later"):
        ortgrad.differentiate(model, wrt="x0")


def test_old_training_mode_is_refused_even_off_the_gradient_path():
    model = parse(
        """g(float[2, 3] x, float[3] s, float b) => (float[2, 3] y, float z) {
            y, mean, variance, saved_mean, saved_variance = BatchNormalization(x, s, s, s, s)
            z = Sin(b)
        }""",
        11,
    )
    with pytest.raises(ortgrad.UnsupportedError, match=r"BatchNormalization.*opset 14"):
        ortgrad.differentiate(model, wrt="b")


def test_a_discarded_softmax_row_has_a_zero_gradient():
    model = parse(
        """g(float[2, 3] x, float[2, 3] mask) => (float[2, 3] y) <float zero = {0}> {
            scores = Add(x, mask)
            weights = Softmax(scores)
            lost = IsNaN(weights)
            y = Where(lost, zero, weights)
        }"""
    )
    mask = np.float32([[0, -np.inf, 0], [-np.inf] * 3])
    check_model(model, {"x": X, "mask": mask}, wrt=["x"])
    found = gradients(model, {"x": X, "mask": mask}, {"y": DY}, ["x", "weights"])
    np.testing.assert_array_equal(found["weights.grad"], DY * [[1], [0]])


@pytest.mark.parametrize("half", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_half_precision_runs_where_the_model_does(half):
    nodes = [
        helper.make_node("Cast", ["x"], ["narrow"], to=half),
        helper.make_node("Gather", ["narrow", "picks"], ["picked"]),
        helper.make_node("Concat", ["picked", "narrow"], ["joined"], axis=0),
        helper.make_node("Cast", ["joined"], ["y"], to=TensorProto.FLOAT),
    ]
    feeds = {"x": W, "picks": ints(2, 2)}
    result = ortgrad.differentiate(make_model(nodes, feeds, ["y"]))
    found = run(result, feeds | {"y.grad": np.float32([1, 2, 4, 8, 16])})
    assert found["x.grad"].tolist() == [4, 8, 19]


def test_eight_bit_cotangents_can_be_summed():
    model = parse(
        """g(float[3] x) => (float[3] y) {
            narrow = Cast<to=17>(x)
            a = Cast<to=1>(narrow)
            b = Cast<to=1>(narrow)
            y = Add(a, b)
        }"""
    )
    assert gradients(model, {"x": W}, {"y": W})["x.grad"].tolist() == [2, 4, 6]


def test_neither_pytorch_nor_the_runtime_is_imported(tmp_path):
    onnx.save(example(), tmp_path / "model.onnx")
    script = (
        "import sys, onnx, ortgrad; ortgrad.differentiate(onnx.load(sys.argv[1]));"
        "print(sorted({'torch', 'onnxruntime'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    assert subprocess.run(command, check=True, capture_output=True, text=True).stdout == "[]\n"
