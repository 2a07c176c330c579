"""Which weights of an ONNX model train, wherever it keeps them, and what the user is told."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ortgrad
from tests.export.hosts import Training
from tests.export.test_differentiate import DY, W, X, parse
from tests.onnx_check import gradients, run

LR = 0.1


def exported(model, folder, **settings):
    optimizer = {"name": "sgd", "lr": LR}
    ortgrad.export_training(model, None, folder, optimizer=optimizer, loss="mse", **settings)
    return Training(folder)


def trained_names(files):
    return {name for name in files.state if not name.startswith("optimizer.")}


def after_a_step(w):
    """Of the model `y = x * w`."""
    return w - LR * (2 * (X * w - DY) * X).sum(0) / X.size


IN_A_CONSTANT = "w = Constant<value = float[3] {1, 2, 3}>()"
HOMES = {
    "constant": f"{IN_A_CONSTANT} y = Mul(x, w)",
    "list": "w = Constant<value_floats = [1.0, 2.0, 3.0]>() y = Mul(x, w)",
    "branch": """y = If(c) <
        then_branch = a() => (float[2, 3] p) <float[3] w = {1, 2, 3}> { p = Mul(x, w) },
        else_branch = b() => (float[2, 3] w) { w = Neg(x) }>""",
    "result of a branch": f"""v = If(c) <
        then_branch = a() => (float[3] w) {{ {IN_A_CONSTANT} }},
        else_branch = b() => (float[3] q) {{ q = ReduceMax<axes = [0], keepdims = 0>(x) }}>
        y = Mul(x, v)""",
    "loop": f"""one = Constant<value = int64 {{1}}>()
        y = Loop(one, c, x) <
            body = a(int64 i, bool go, float[2, 3] h) => (bool on, float[2, 3] p) {{
            {IN_A_CONSTANT} p = Mul(h, w) on = Identity(go) }}>""",
}


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("wrt", [None, "w", "w*"])
def test_a_weight_trains_and_loads_back_wherever_it_is_stored(home, wrt, tmp_path):
    model = parse(f"g(float[2, 3] x, bool c) => (float[2, 3] y) {{ {HOMES[home]} }}", 13)
    before, feeds = model.SerializeToString(), {"x": X, "c": np.array(True)}
    files = exported(model, tmp_path, wrt=wrt)
    assert trained_names(files) == {"w"}
    files.step(**feeds, target=DY)
    tuned = ortgrad.load_state(model, files.state)
    onnx.checker.check_model(tuned, full_check=True)
    expected = X * after_a_step(W)
    np.testing.assert_allclose(run(tuned, feeds)["y"], expected, rtol=1e-5)
    found = files.evaluate(feeds | files.state | {"target": DY})["y"]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    found = gradients(model, feeds, {"y": DY}, ["w"])["w.grad"]
    np.testing.assert_allclose(found, (X * DY).sum(0), rtol=1e-5)
    assert model.SerializeToString() == before


def test_two_branches_may_each_have_a_weight_of_one_name(tmp_path):
    model = parse(
        """g(float[2, 3] x, bool c) => (float[2, 3] y) { y = If(c) <
            then_branch = a() => (float[2, 3] p) <float[3] w = {1, 2, 3}> { p = Mul(x, w) },
            else_branch = b() => (float[2, 3] q) <float[3] w = {2, 4, 6}> { q = Mul(x, w) }>
        }"""
    )
    files = exported(model, tmp_path)
    assert trained_names(files) == {"w", "w@2"}
    files.step(x=X, c=np.array(False), target=DY)
    tuned = ortgrad.load_state(model, files.state)
    for taken, w in ((True, W), (False, after_a_step(2 * W))):
        np.testing.assert_allclose(run(tuned, {"x": X, "c": np.array(taken)})["y"], X * w, 1e-5)


def test_literal_constants_get_a_warning_and_are_not_trained(tmp_path):
    model = parse(
        """g(float[2, 3] x) => (float[2, 3] y) {
            mask = Constant<value = float[3] {0, 1, 1}>()
            two = Constant<value = float[1] {2}>()
            h = MatMul(x, w) masked = Mul(h, mask) y = Pow(masked, two)
        }"""
    )
    model.graph.initializer.append(numpy_helper.from_array(np.eye(3, dtype="f"), "w"))
    with pytest.warns(UserWarning, match="matches 'mask', which are not trained"):
        assert trained_names(exported(model, tmp_path / "default")) == {"w"}
    assert trained_names(exported(model, tmp_path / "named", wrt=["w", "m*"])) == {"w", "mask"}


FLAT = """g(float[2, 3] x) => (float[2, 3] y, float[3] other)
    <float[3] w = {1, 2, 3}, float[3] rounded = {1, 2, 3}, float[3] aside = {1, 2, 3}> {
    whole = Round(rounded) h = Mul(x, w) y = Add(h, whole) other = Neg(aside)
}"""


def test_a_weight_without_a_gradient_is_named(tmp_path):
    with pytest.warns(UserWarning, match="No gradient reaches 'rounded', 'aside':") as told:
        ortgrad.differentiate(parse(FLAT), of="y", wrt=["w", "rounded", "aside"])
    assert told[0].filename == __file__
    with pytest.warns(UserWarning) as told:
        exported(parse(FLAT), tmp_path, of="y")
    text = " ".join(str(warning.message) for warning in told)
    assert [name for name in ("'w'", "'rounded'", "'aside'") if name not in text] == ["'w'"]


def test_a_weight_that_cast_like_also_reads_trains_without_a_warning(tmp_path):
    model = parse(
        """g(float[2, 3] x) => (float[2, 3] y) <float[3] w = {1, 2, 3}, float half = {0.5}> {
            same = CastLike(x, w) h = Mul(same, w) y = Mul(h, half)
        }"""
    )
    with warnings.catch_warnings(action="error"):
        assert trained_names(exported(model, tmp_path)) == {"w"}


def test_errors_name_only_what_the_model_has():
    model = parse(
        """g(float[] x, float[] w, bool c) => (float[] y) { y = If(c) <
            then_branch = a() => (float[] p) { inner = Sin(x) p = MatMul(inner, w) },
            else_branch = b() => (float[] q) { q = Neg(x) }>
        }"""
    )
    with pytest.raises(ortgrad.UnsupportedError, match="rank of 'w' is unknown"):
        ortgrad.differentiate(model)
    model = parse(
        """g(float[2, 3] x, bool[2, 3] c) => (float[2, 3] y) {
            weights = Softmax(x) y = Where(c, x, weights)
        }"""
    )
    with pytest.raises(ortgrad.OrtgradError, match=r"nearest are 'weights'\.$"):
        ortgrad.differentiate(model, wrt="g")
