"""`add_lora` and `merge_lora`, on float models and on what ONNX Runtime's quantisers write."""

import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper
from typer.testing import CliRunner

import ortgrad
from ortgrad.cli import app
from tests.onnx_check import normal
from tests.quantized_models import (
    CASES,
    build,
    distance,
    float_model,
    mostly_slow,
    quantize,
    quantized,
    result,
    sample,
    train,
)


def arrays(model):
    return {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}


def nodes(model):
    return [(node.name, node.op_type, node.input, node.output) for node in model.graph.node]


def adapted(model):
    return [name.removesuffix(".lora_A") for name in arrays(model) if name.endswith(".lora_A")]


def tuned(model, size=0.1):
    """Change the model's adapters, as training would."""
    state = {n: normal(*x.shape) * size for n, x in arrays(model).items() if n.endswith(".lora_B")}
    return ortgrad.load_state(model, state)


def merged(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The quantised weights")
        return ortgrad.merge_lora(model)


def as_it_is(a, b):
    return b @ a


def turned(a, b):
    return (b @ a).T


IMAGE, ROWS, TOKENS = "float[n, 4, 5, 5]", "float[3, 6]", "float[n, 3, 6]"
# A layer, the type of x, the shape of w, its outputs and inputs, and how the update lies in w.
LAYERS = {
    "matmul": ("MatMul(x, w)", TOKENS, (6, 4), (4, 6), turned),
    "weight first": ("MatMul(w, x)", TOKENS, (4, 3), (4, 3), as_it_is),
    "gemm": ("Gemm<transB = 1>(x, w)", ROWS, (4, 6), (4, 6), as_it_is),
    "odd gemm": ("Gemm<transA = 1, alpha = 0.5>(x, w)", ROWS, (3, 4), (4, 3), turned),
    "conv": ("Conv<strides = [2, 1]>(x, w)", IMAGE, (3, 4, 2, 3), (3, 24), as_it_is),
    "groups": ("Conv<group = 4>(x, w)", IMAGE, (4, 1, 3, 3), (4, 9), as_it_is),
    "deconv": ("ConvTranspose(x, w)", IMAGE, (4, 2, 2, 2), (8, 4), turned),
    "fused": ("com.microsoft.FusedMatMul<transB = 1>(x, w)", TOKENS, (4, 6), (4, 6), as_it_is),
    "fused conv": (
        'com.microsoft.FusedConv<activation = "Relu">(x, w)', IMAGE, (3, 4, 1, 1), (3, 4), as_it_is,
    ),
    "attention": (
        "com.microsoft.Attention<num_heads = 2>(x, w, b)", TOKENS, (6, 18), (18, 6), turned,
    ),
}  # fmt: skip


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("opset", [11, 21])
def test_an_adapter_adds_its_scaled_product_to_the_weight(layer, opset):
    node, kind, shape, (gives, takes), lay = LAYERS[layer]
    text = f"({kind} x) => (float[] y) {{ y = {node} }}"
    base = build(text, opset, w=shape, b=(18,))
    before, feeds = base.SerializeToString(), sample(base)
    model = ortgrad.add_lora(base, rank=2, alpha=6)
    assert base.SerializeToString() == before
    np.testing.assert_allclose(result(model, feeds), result(base, feeds), atol=1e-6)
    model = tuned(model)
    a, b = (arrays(model)[f"w.lora_{part}"] for part in "AB")
    assert (a.shape, b.shape) == ((2, takes), (gives, 2))
    w = arrays(base)["w"] + 3 * lay(a, b).reshape(shape)
    expected = result(ortgrad.load_state(base, {"w": w}), feeds)
    np.testing.assert_allclose(result(model, feeds), expected, atol=1e-5)
    with warnings.catch_warnings(action="error"):
        whole = ortgrad.merge_lora(model)
    assert nodes(whole) == nodes(base)
    assert whole.opset_import == base.opset_import
    assert arrays(whole).keys() == arrays(base).keys()
    np.testing.assert_allclose(arrays(whole)["w"], w, atol=1e-6)


QUICK = [("mlp", "dynamic"), ("mlp", "nbits"), ("cnn", "qlinear by channel")]
MORE = [("lstm", "dynamic"), ("attention", "dynamic"), ("attention", "fused dynamic")]


@pytest.mark.parametrize(("kind", "form"), mostly_slow(CASES + MORE, *QUICK))
def test_a_quantised_model_keeps_its_values_and_merges_as_it_was_tuned(kind, form):
    base, feeds = quantized(kind, form), sample(float_model(kind))
    with warnings.catch_warnings(action="error"):
        model = ortgrad.add_lora(base, rank=2)
    assert len(adapted(model)) == len(adapted(ortgrad.add_lora(float_model(kind), rank=2)))
    onnx.checker.check_model(model, full_check=True)
    assert model.ByteSize() < base.ByteSize() + 12_000
    model, start = tuned(model, 0.2), result(model, feeds)
    # A tie may round the other way, and ONNX Runtime's integer Softmax and LSTM are approximate.
    assert distance(start, result(base, feeds)) < 0.02
    with pytest.warns(UserWarning, match="are now floats"):
        whole = ortgrad.merge_lora(model)
    assert not [name for name in arrays(whole) if "lora_" in name]
    onnx.checker.check_model(whole, full_check=True)
    expected = result(model, feeds, optimize=False)
    assert distance(start, expected) > 0.05
    assert distance(result(whole, feeds, optimize=False), expected) < 2e-3
    assert distance(result(whole, feeds), expected) < 0.01


@pytest.mark.parametrize("form", ["qdq", "qlinear", "nbits", "qdq in 4 bits", "dynamic"])
def test_an_update_far_below_a_step_of_the_grid_survives_merging(form):
    """In a default session too, whose optimizer tries to quantise the weight again."""
    text = "(float[n, 64] x) => (float[n, 32] y) { y = Gemm<transB = 1>(x, w) }"
    if not form.startswith(("qdq", "qlinear")) or "4" in form:
        text = "(float[n, 32] x) => (float[n, 64] y) { y = MatMul(x, w) }"
    base = quantize(build(text, w=(32, 64)), form)
    model, feeds = ortgrad.add_lora(base, rank=2), sample(base, size=400)
    start, model = result(model, feeds, optimize=False), tuned(model, 0.004)
    change = result(model, feeds, optimize=False) - start
    assert distance(result(merged(model), feeds) - start, change) < 0.1


@pytest.mark.parametrize(
    ("kind", "form"),
    mostly_slow(CASES + MORE, *QUICK[1:]),
)
def test_only_the_adapters_train(kind, form, tmp_path):
    model = ortgrad.add_lora(quantized(kind, form), rank=4)
    feeds = sample(model)
    target = result(tuned(model, 0.2), feeds)
    with warnings.catch_warnings(action="error"):
        optimizer = {"name": "adam", "lr": 0.01}
        ortgrad.export_training(model, None, tmp_path, optimizer=optimizer, loss="mse")
    losses, state = train(tmp_path, feeds | {"target": target}, 40)
    assert all(".lora_" in name or name.startswith("optimizer.") for name in state)
    assert losses[-1] < losses[0] / 4
    for source in (model, onnx.load(tmp_path / "eval.onnx")):
        whole = merged(ortgrad.load_state(source, state, outputs=["y"]))
        assert np.mean((result(whole, feeds) - target) ** 2) < losses[0] / 4


def test_scales_for_each_channel_in_an_old_opset():
    base = quantized("cnn", "qlinear by channel", 11)
    model, feeds = ortgrad.add_lora(base), sample(base)
    assert distance(result(model, feeds), result(base, feeds)) < 0.02
    assert distance(result(merged(tuned(model)), feeds), result(tuned(model), feeds)) < 0.01


def test_an_adapter_that_has_not_trained_leaves_its_weight_quantised():
    base = quantized("mlp", "nbits")
    with warnings.catch_warnings(action="error"):
        whole = ortgrad.merge_lora(ortgrad.add_lora(base))
    assert nodes(whole) == nodes(base)


def test_half_precision_has_float_adapters_and_warns_of_what_merging_loses():
    text = "(float16[n, 6] x) => (float16[n, 4] y) { y = MatMul(x, w) }"
    model = ortgrad.add_lora(build(text, w=normal(6, 4, dtype=np.float16)), rank=2)
    assert arrays(model)["w.lora_A"].dtype == np.float32
    with warnings.catch_warnings(action="error"):
        whole = ortgrad.merge_lora(tuned(model))
    feeds = sample(model)
    assert distance(result(whole, feeds), result(tuned(model), feeds)) < 2e-3
    with pytest.warns(UserWarning, match=r"rounded away up to \d+% of the update to 'w'"):
        ortgrad.merge_lora(tuned(model, 1e-4))


TIED = """(float[n, 6] x) => (float[n, 6] y) {
    e = Gather(w, ids) a = Add(x, e) b = MatMul(a, v) c = MatMul(b, v)
    t = Transpose(w) y = MatMul(c, t)
}"""


def test_shared_weights():
    base = build(TIED, w=(6, 6), v=(6, 6), ids=np.int64([2]))
    model, feeds = tuned(ortgrad.add_lora(base, rank=2)), sample(base)
    assert adapted(model) == ["v", "w"]
    whole = ortgrad.merge_lora(model)
    np.testing.assert_allclose(result(whole, feeds), result(model, feeds), atol=1e-6)
    np.testing.assert_array_equal(arrays(whole)["w"], arrays(base)["w"])  # Gather still reads `w`.
    assert set(arrays(whole)) == {"w", "v", "ids", "w.merged"}


def test_a_layer_in_a_branch_with_its_weight_in_a_constant(tmp_path):
    base = build(
        """(float[n, 2] x) => (float[n, 2] y) { y = If(c) <
            then_branch = a() => (float[n, 2] p) {
                w = Constant<value = float[2, 2] {1, 2, 3, 4}>() p = MatMul(x, w) },
            else_branch = b() => (float[n, 2] q) { q = Neg(x) }>
        }""",
        c=True,
    )
    model, feeds = ortgrad.add_lora(ir.from_proto(base), rank=2), sample(base)
    optimizer = {"name": "adam", "lr": 0.1}
    ortgrad.export_training(model, None, tmp_path, optimizer=optimizer, loss="mse")
    losses, state = train(tmp_path, feeds | {"target": feeds["x"]}, 60)
    whole = ir.to_proto(ortgrad.merge_lora(ortgrad.load_state(model, state)))
    assert np.mean((result(whole, feeds) - feeds["x"]) ** 2) < losses[0] / 20


@pytest.mark.parametrize(
    ("targets", "expected"),
    [("w1", ["w1"]), (["w[23]"], ["w2", "w3"]), ("*/Gemm", ["w3"]), ("layer.3", ["w2"])],
)
def test_targets_name_weights_or_nodes(targets, expected):
    assert adapted(ortgrad.add_lora(float_model("mlp"), targets=targets)) == expected


def test_a_match_that_takes_no_adapter_is_named():
    text = "(float[n, 6] x) => (float[] y) { e = Gather(wt, i) a = MatMul(e, w) y = MatMul(a, w3) }"
    base = build(text, wt=(5, 6), w=(6, 6), w3=(2, 6, 6), i=np.int64([2]))
    with pytest.warns(UserWarning, match="matches 'w3', 'wt', of which"):
        assert adapted(ortgrad.add_lora(base, rank=2, targets="w*")) == ["w"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rank": 0}, "`rank` must be"),
        ({"rank": 2.5}, "`rank` must be"),
        ({"rank": 10**9}, "no layer has over 320"),
        ({"alpha": float("nan")}, "`alpha` must be"),
        ({"targets": "w4"}, "'w4', which matches.*'w1'"),
        ({"targets": "b1"}, "'b1', which matches the weight of no"),
        ({"targets": []}, "`targets` is empty"),
        ({"targets": None}, "takes names"),
    ],
)
def test_bad_arguments(settings, message):
    with pytest.raises(ortgrad.OrtgradError, match=message):
        ortgrad.add_lora(float_model("mlp"), **settings)


def test_adapters_can_be_added_in_turns_but_not_twice():
    once = ortgrad.add_lora(float_model("cnn"), targets="w1")
    assert adapted(ortgrad.add_lora(once, rank=2, targets="w3")) == ["w1", "w3"]
    with pytest.raises(ortgrad.OrtgradError, match="'w1' already has an adapter"):
        ortgrad.add_lora(once)


def test_what_cannot_be_merged():
    with pytest.raises(ortgrad.OrtgradError, match="no adapters"):
        ortgrad.merge_lora(float_model("mlp"))
    model = ortgrad.add_lora(float_model("mlp"))
    with pytest.raises(ortgrad.OrtgradError, match="'w1' is not finite"):
        ortgrad.merge_lora(tuned(model, np.nan))
    next(node for node in model.graph.node if node.output == ["a"]).op_type = "Sub"
    with pytest.raises(ortgrad.OrtgradError, match="'w1' is not as `add_lora` made it"):
        ortgrad.merge_lora(model)


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = quantized("mlp", "nbits")
    onnx.save(base, "m.onnx")
    done = CliRunner().invoke(app, ["add-lora", "m.onnx", "--rank", "2", "--targets", "w1*"])
    assert "m.lora.onnx, with 1 adapter of 160 parameters" in done.output
    model = tuned(onnx.load("m.lora.onnx"))
    onnx.save(model, "t.onnx")
    done = CliRunner().invoke(app, ["merge-lora", "t.onnx"])
    assert "Warning: The quantised weights 'w1_Q4' are now floats" in done.output
    feeds = sample(base)
    assert distance(result(onnx.load("t.merged.onnx"), feeds), result(model, feeds)) < 1e-5
    done = CliRunner().invoke(app, ["merge-lora", "t.onnx", "-o", "t.onnx"])
    assert (done.exit_code, onnx.load("t.onnx")) == (1, model)
