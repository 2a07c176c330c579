"""Gradients pass through quantisation, and the values stay the model's."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from typer.testing import CliRunner

import ortgrad
from ortgrad.cli import app
from tests.onnx_check import check_against, gradients, make_model, normal, run
from tests.quantized_models import (
    CASES,
    build,
    cosine,
    distance,
    float_model,
    mostly_slow,
    quantized,
    sample,
    train,
)

STEP, ZERO = np.float32(0.01), np.uint8(100)
SCALES, ZEROS = np.float32([0.004, 0.01, 0.02]), np.uint8([200, 100, 0])
ADAM = {"name": "adam", "lr": 0.005}


def fake(x, scale=0.01, zero=100):
    return torch.fake_quantize_per_tensor_affine(x, scale, zero, 0, 255)


def by_channel(x, axis):
    given = torch.tensor(SCALES), torch.tensor(ZEROS).int()
    return torch.fake_quantize_per_channel_affine(x, *given, axis, 0, 255)


def between(middle, x=None, opset=20, **weights):
    """`middle` makes `r` from `q`, which is `x` quantised."""
    x = normal(2, 3, 4) * 1.013 if x is None else x
    text = f"""(float{list(x.shape)} x) => (float[] y) {{
        q = QuantizeLinear(x, s, z) {middle} y = DequantizeLinear(r, s, z)
    }}"""
    return build(text, opset, s=STEP, z=ZERO, **weights), {"x": x}


@pytest.mark.parametrize("opset", [11, 21])
def test_the_gradient_is_that_of_fake_quantisation(opset):
    check_against(fake, *between("r = Identity(q)", opset=opset))


@pytest.mark.parametrize("axis", [1, -2])
def test_a_range_for_each_channel(axis):
    text = f"""(float[n, 3, 4] x) => (float[n, 3, 4] y) {{
        q = QuantizeLinear<axis = {axis}>(x, s, z) y = DequantizeLinear<axis = {axis}>(q, s, z)
    }}"""
    model = build(text, s=SCALES, z=ZEROS)
    check_against(lambda x: by_channel(x, 1), model, {"x": normal(2, 3, 4) * 1.013})


def test_a_scale_that_is_asked_for_learns_as_in_pytorch():
    def learnable(x, scale):
        zero = torch.tensor([100.0])
        return torch._fake_quantize_learnable_per_tensor_affine(x, scale[None], zero, 0, 255)

    model, feeds = between("r = Identity(q)")
    model.graph.input.append(helper.make_tensor_value_info("s", TensorProto.FLOAT, []))
    check_against(learnable, model, feeds | {"s": np.array(STEP)}, tolerance=1e-4)


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [("INT4", -8, 7), ("UINT16", 0, 65535), ("INT8", -128, 127), ("FLOAT8E4M3FN", -448, 448)],
)
def test_each_type_has_its_range_and_blocks_their_scales(kind, low, high):
    scale = np.float32([[0.5, 2]])
    x = np.float32([[low - 2, low + 0.2, high - 0.2, high + 2]]) * scale.repeat(2, 1)
    zero = helper.make_tensor("", getattr(TensorProto, kind), [1, 2], [0, 0])
    nodes = [
        helper.make_node("Constant", [], ["z"], value=zero),
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], block_size=2),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], block_size=2),
    ]
    if kind.startswith("FLOAT"):  # The float types have no kernel for blockwise scales.
        x, scale = x / scale.repeat(2, 1), np.float32(1)
        nodes[0].attribute[0].t.CopyFrom(helper.make_tensor("", zero.data_type, [], [0]))
        for node in nodes[1:]:
            node.ClearField("attribute")
    model = make_model(nodes, {"x": x}, ["y"], constants={"s": np.asarray(scale)}, opset=21)
    found = gradients(model, {"x": x}, {"y": np.float32([[1, 2, 3, 4]])})
    assert found["x.grad"].tolist() == [[0, 2, 3, 0]]


@pytest.mark.parametrize(
    ("middle", "reference"),
    [
        ("t = Transpose(q) r = Flatten(t)", lambda x: x.permute(2, 1, 0).flatten(1)),
        ("r = MaxPool<kernel_shape = [2]>(q)", lambda x: torch.max_pool1d(x, 2, 1)),
        ("r = Gather<axis = 2>(q, picks)", lambda x: x[..., [3, 0, 3]]),
        ("a, b = Split<num_outputs = 2>(q) r = Concat<axis = 0>(b, a)", lambda x: x.flip(0)),
        ("r = Pad(q, pads, z)", lambda x: torch.nn.functional.pad(x, (1, 2))),
        pytest.param(
            "r = com.microsoft.QLinearWhere(odd, q, s, z, z, s, z, s, z)",
            lambda x: x * torch.tensor([0, 1, 0, 1]),
            marks=pytest.mark.cpu,
        ),
        ("i = Cast<to = 6>(q) r = Cast<to = 2>(i)", lambda x: x),
    ],
)
def test_operators_between_the_two_ends(middle, reference):
    constants = {"picks": np.int64([3, 0, 3]), "pads": np.int64([0, 0, 1, 0, 0, 2])}
    constants["odd"] = np.arange(4) % 2 == 1
    check_against(lambda x: reference(fake(x)), *between(middle, **constants))


def test_a_branch_dequantises_what_was_quantised_outside():
    text = """(float[2, 3] x) => (float[2, 3] y) {
        q = QuantizeLinear(x, s, z)
        y = If(c) <
            then_branch = a() => (float[2, 3] p) { p = DequantizeLinear(q, s, z) },
            else_branch = b() => (float[2, 3] r) { r = Neg(x) }>
    }"""
    check_against(fake, build(text, s=STEP, z=ZERO, c=True), {"x": normal(2, 3) * 1.013})


def test_an_integer_product_rounds_and_clips_its_result():
    w = np.random.default_rng(0).integers(-60, 60, (4, 3)).astype(np.int8)
    middle = "r = QLinearMatMul(q, s, z, w, ws, wz, s, z)"
    model, feeds = between(middle, w=w, ws=SCALES * 1.07, wz=np.zeros(3, np.int8))
    check_against(lambda x: fake(fake(x) @ torch.tensor(w * SCALES * 1.07)), model, feeds)


def test_dynamic_quantisation_has_no_range_and_its_scale_no_gradient():
    w = np.random.default_rng(0).integers(0, 256, (4, 3)).astype(np.uint8)
    text = """(float[n, 4] x) => (float[n, 3] y) {
        q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z, wz) f = Cast<to = 1>(i)
        both = Mul(s, ws) y = Mul(f, both)
    }"""
    model, dy = build(text, 11, w=w, ws=SCALES, wz=ZEROS), normal(5, 3)
    expected = dy @ ((w.astype("f") - ZEROS) * SCALES).T
    for x in (normal(5, 4), np.zeros((5, 4), np.float32)):
        found = gradients(model, {"x": x}, {"y": dy})
        np.testing.assert_allclose(found["x.grad"], expected, rtol=1e-5, atol=1e-6)
        np.testing.assert_array_equal(found["y"], run(model, {"x": x}, True)["y"])


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        ("r = BitwiseAnd(q, z)", "BitwiseAnd at node '/layer.1/BitwiseAnd'.*bits"),
        (
            """r = If(c) <then_branch = a() => (uint8[] p) { p = Identity(q) },
            else_branch = b() => (uint8[] t) { t = Identity(q) }>""",
            "If at node.*comes out of its body",
        ),
        ("l = SequenceConstruct(q) r = SequenceAt(l, i)", "SequenceAt at node.*in a sequence"),
        ("l = Optional(q) r = OptionalGetElement(l)", "OptionalGetElement at node.*optional"),
        ("w = Cast<to = 7>(q) v = BitwiseOr(w, i) r = Cast<to = 2>(v)", "BitwiseOr at node.*bits"),
        (
            """w = Cast<to = 7>(q)
            v = If(c) <then_branch = a() => (int64[] p) { p = Identity(w) },
            else_branch = b() => (int64[] t) { t = Identity(w) }> r = Cast<to = 2>(v)""",
            "If at node.*comes out of its body",
        ),
        ("v = com.microsoft.Unknown(q) r = Identity(v)", "Unknown at node.*takes a quantised"),
    ],
)
def test_where_no_gradient_can_follow_the_node_is_named(middle, reason):
    with pytest.raises(ortgrad.UnsupportedError, match=reason):
        ortgrad.differentiate(between(middle, c=True, i=np.int64(0))[0])


def test_a_bit_cast_of_a_quantised_value_is_refused():
    model, _ = between("b = BitCast<to = 3>(q) r = BitCast<to = 2>(b)", opset=26)
    with pytest.raises(ortgrad.UnsupportedError, match=r"BitCast at node.*bits"):
        ortgrad.differentiate(model)


@pytest.mark.parametrize(
    ("kind", "form"),
    mostly_slow(
        [*CASES, ("lstm", "dynamic"), ("attention", "dynamic")],
        ("mlp", "qlinear"),
        ("cnn", "dynamic"),
    ),
)
def test_what_the_quantisers_write_has_the_float_model_s_gradient(kind, form):
    model, feeds = quantized(kind, form), sample(float_model(kind))
    y = run(model, feeds)["y"]
    feeds["y.grad"] = normal(*y.shape)
    expected = run(ortgrad.differentiate(float_model(kind)), feeds)["x.grad"]
    result = ortgrad.differentiate(model)
    plain, optimized = run(result, feeds), run(result, feeds, optimize=True)
    # Rounding makes ties in a max pool, and turns the sign before a ReLU.
    assert distance(plain["x.grad"], expected) < (0.3 if kind == "cnn" else 0.12)
    assert cosine(optimized["x.grad"], plain["x.grad"]) > 0.999
    if kind != "cnn":  # Opset 20's average pool adds in another order, which breaks ties.
        np.testing.assert_array_equal(plain["y"], y)


@pytest.mark.parametrize("form", ["dynamic", "fused dynamic", "qdq by channel", "nbits"])
def test_training_names_the_quantised_weights_and_leaves_their_scales(form, tmp_path):
    model = quantized("mlp", form)
    if form.startswith("qdq"):  # In QDQ form, no float weight is left to train.
        with pytest.raises(ortgrad.OrtgradError, match=r"'w1_quantized'.*add_lora"):
            ortgrad.export_training(model, None, tmp_path, optimizer=ADAM, loss="mse")
        return
    with pytest.warns(UserWarning, match=r"'w1_(quantized|Q4)'.*add_lora"):
        ortgrad.export_training(model, None, tmp_path, optimizer=ADAM, loss="mse")
    losses, state = train(tmp_path, sample(model) | {"target": normal(6, 8)}, 20)
    assert "b1" in state
    assert not [name for name in state if name.endswith("_scale")]
    assert losses[-1] < losses[0] * 0.95


def test_float_weights_behind_a_quantiser_train(tmp_path):
    model = quantized("mlp", "qdq of float weights")
    with pytest.warns(UserWarning, match="'b3_quantized'"):
        ortgrad.export_training(model, None, tmp_path, optimizer=ADAM, loss="mse")
    losses, state = train(tmp_path, sample(model) | {"target": normal(6, 8) / 4}, 20)
    assert {"w1", "w2", "w3"} < set(state)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("form", mostly_slow([("dynamic",), ("qlinear by channel",)], ("dynamic",)))
def test_the_check_command_compares_with_the_model_without_rounding(form, tmp_path):
    onnx.save(quantized("mlp", form), tmp_path / "m.onnx")
    done = CliRunner().invoke(app, ["check", str(tmp_path / "m.onnx")])
    assert done.exit_code == 0, done.output
    assert "rounding was left out" in done.output
