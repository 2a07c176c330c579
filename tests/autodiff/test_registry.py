import numpy as np
import pytest

import ortgrad
from ortgrad.autodiff.registry import has_template, templates
from tests.onnx_check import check_model, gradients, normal
from tests.text_models import operators, parse, text_model

X = normal(3)
FUNCTIONS = """
<domain: "local", opset_import: ["": 20]>
Scaled <by> (a) => (b) { k = Constant<value_float: float = @by>()  b = Mul(a, k) }
<domain: "local", opset_import: ["": 20, "local": 1]>
Outer (a) => (b) { s = Sin(a)  b = local.Scaled<by = 3.0>(s) }
<domain: "local", opset_import: ["": 20]>
Noisy (a) => (b) { r = RandomNormalLike(a)  b = Add(a, r) }
"""


def calling(nodes):
    return parse(f"g (float[3] x) => (float[3] y) {{ {nodes} }} {FUNCTIONS}")


def slope(model):
    return gradients(model, {"x": X}, {"y": np.ones_like(X)})["x.grad"]


def times(factor):
    return lambda op, node, dy: op.Mul(dy, factor)


@pytest.mark.parametrize(("opset", "expected"), [(11, 1), (13, 13), (17, 13), (18, 18), (21, 18)])
def test_since_chooses_by_the_models_opset(opset, expected):
    for since in (18, 1, 13):
        ortgrad.register_gradient("Neg", since=since)(times(since))
    assert set(slope(text_model("y = Neg(x)", {"x": X}, opset=opset))) == {expected}


def test_a_template_does_not_serve_older_opsets():
    ortgrad.register_gradient("Op", "local", since=2)(times(1))
    with pytest.raises(ortgrad.UnsupportedError, match="local::Op at opset 1"):
        ortgrad.differentiate(calling("y = local.Op(x)"))


def test_a_later_template_replaces_an_earlier_one():
    template = times(5)
    assert ortgrad.register_gradient("Neg", "ai.onnx")(template) is template
    assert ("", "Neg", 1, template) in templates()
    assert set(slope(text_model("y = Neg(x)", {"x": X}))) == {5}


def test_the_decorator_needs_a_name():
    with pytest.raises(TypeError, match="operator's name"):
        ortgrad.register_gradient(times(1))


def test_a_template_for_another_domain():
    @ortgrad.register_gradient("Inverse", "com.microsoft")
    def inverse(op, node, dy):
        flipped = op.Transpose(node.outputs[0])
        return op.Neg(op.MatMul(flipped, op.MatMul(dy, flipped)))

    feeds = {"x": normal(3, 3, dtype=float) + 4 * np.eye(3)}
    check_model(text_model("y = com.microsoft.Inverse(x)", feeds), feeds, order=2)


def test_local_functions_are_differentiated_through_their_bodies():
    assert not has_template("local", "Scaled")
    check_model(calling("a = local.Outer(x)  y = local.Scaled<by = 0.5>(a)"), {"x": X}, order=2)


def test_a_template_for_a_local_function():
    @ortgrad.register_gradient("Scaled", "local")
    def reversed_(op, node, dy):
        return op.Mul(dy, -node.attributes["by"].value)

    np.testing.assert_allclose(slope(calling("y = local.Outer(x)")), -3 * np.cos(X), rtol=1e-6)


LOOP = """n = Constant<value_int = 2>()
y = Loop(n, , x) <body = b (int64 i, bool go, float[3] h) => (bool more, float[3] g) {
    more = Identity(go)  %s }>"""


def test_local_functions_in_a_loop():
    model = calling(LOOP % "g = local.Outer(h)")
    check_model(model, {"x": X})
    ortgrad.register_gradient("Scaled", "local")(times(3))
    check_model(model, {"x": X})


def test_a_local_function_does_not_draw_again_in_backward():
    model = calling(LOOP % "p = local.Noisy(h)  g = Mul(p, p)")
    assert list(operators(ortgrad.differentiate(model).graph)).count("RandomNormalLike") == 1
    ortgrad.register_gradient("Noisy", "local")(times(1))
    with pytest.raises(ortgrad.UnsupportedError, match=r"local::Noisy.*draws at random"):
        ortgrad.differentiate(model)


@pytest.mark.parametrize("nodes", ["[mine] y = local.Op(x)", LOOP % "[mine] g = local.Op(h)"])
def test_a_missing_template_is_named(nodes):
    with pytest.raises(ortgrad.UnsupportedError) as caught:
        ortgrad.differentiate(calling(nodes))
    assert str(caught.value) == (
        "local::Op at node 'mine': no gradient is registered for local::Op at opset 1. "
        "Add one with @ortgrad.register_gradient('Op', domain='local')."
    )


def test_no_template_is_needed_off_the_gradients_path():
    model = parse("g (float[3] x, float[3] w) => (float[3] y) { a = local.Op(w)  y = Mul(x, a) }")
    assert ortgrad.differentiate(model, wrt="x").graph.output[-1].name == "x.grad"
