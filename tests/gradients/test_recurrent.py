import numpy as np
import onnx.parser
import pytest
import torch
from onnx import helper

import ortgrad
from tests.onnx_check import (
    check_model,
    check_node,
    declare,
    gradients,
    make_model,
    needs_sound_kernel,
    node_model,
    normal,
    run,
)
from tests.text_models import operators

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
CELLS = [
    ("LSTM", {}),
    ("GRU", {"linear_before_reset": 1}),
    ("GRU", {}),
    ("RNN", {}),
]
HIDDEN = 2


def operands(kind, *, steps=3, batch=3, directions=1, lengths=None, peepholes=False):
    rows = GATES[kind] * HIDDEN
    shapes = [(steps, batch, 4), (directions, rows, 4), (directions, rows, HIDDEN)]
    shapes += [(directions, 2 * rows), *[(directions, batch, HIDDEN)] * (1 + (kind == "LSTM"))]
    shapes += [(directions, 3 * HIDDEN)] * peepholes
    arrays = [normal(*shape, seed=seed) * 0.5 for seed, shape in enumerate(shapes)]
    return [*arrays[:4], lengths and np.array(lengths, np.int32), *arrays[4:]]


def check(kind, arrays, forms=("static",), order=1, **settings):
    settings = {"outputs": 3 if kind == "LSTM" else 2, "hidden_size": HIDDEN, **settings}
    check_node(kind, *arrays, forms=forms, order=order, **settings)


@pytest.mark.parametrize(("kind", "settings"), CELLS)
@pytest.mark.sampled(2)
def test_standard_cells(kind, settings):
    check(kind, operands(kind), ["static", "symbolic"], order=2, **settings)
    check(kind, operands(kind, steps=1, batch=1)[:3], opset=11, outputs=1, **settings)
    check(kind, operands(kind, batch=16), **settings)
    check(kind, operands(kind), direction="reverse", opset=22, **settings)


@pytest.mark.parametrize(("kind", "settings"), CELLS)
def test_lengths(kind, settings):
    if kind == "RNN":
        needs_sound_kernel("leave the state of an RNN's empty sequence unwritten")
    arrays = operands(kind, steps=4, directions=2, lengths=[3, 0, 1])
    check(kind, arrays, ["runtime"], direction="bidirectional", **settings)


def test_second_derivative_with_lengths():
    check("RNN", operands("RNN", lengths=[3, 2, 1]), order=2, direction="reverse")


@pytest.mark.parametrize(("kind", "settings"), CELLS)
def test_clip(kind, settings):
    check(kind, operands(kind, lengths=[2, 3, 1]), clip=0.6, step=3e-4, **settings)


def test_peepholes():
    check("LSTM", operands("LSTM", peepholes=True), ["symbolic"], order=2)


def test_coupled_gates():
    check("LSTM", operands("LSTM", peepholes=True), input_forget=1)


@pytest.mark.parametrize(
    ("kind", "names", "alpha", "beta"),
    [
        ("LSTM", "HardSigmoid Elu Softsign Sigmoid ScaledTanh Affine",
         [0.3, 0.8, 0.9, 0.7], [0.4, 1.2, 0.1]),
        ("LSTM", "HardSigmoid LeakyRelu Softplus Sigmoid Tanh Elu", None, None),
        ("GRU", "Sigmoid ThresholdedRelu HardSigmoid LeakyRelu", [0.1, 0.3, 0.2], [0.4]),
        ("RNN", "Relu Tanh", None, None),
        ("RNN", "Tanh LeakyRelu", [0.5, 0.2], [0.0, 0.0]),
    ],
)  # fmt: skip
def test_activations(kind, names, alpha, beta):
    if kind == "RNN" and alpha:
        needs_sound_kernel("hand an RNN's parameters out by direction")
    settings = {"activations": names.split(), "activation_alpha": alpha, "activation_beta": beta}
    check(kind, operands(kind, directions=2), direction="bidirectional", step=3e-4, **settings)


def test_an_ambiguous_default_is_refused():
    settings = {"hidden_size": HIDDEN, "activations": ["Sigmoid", "ThresholdedRelu"]}
    model, _ = node_model("GRU", *operands("GRU"), **settings)
    with pytest.raises(ortgrad.UnsupportedError, match=r"GRU.*ThresholdedRelu.*activation_alpha"):
        ortgrad.differentiate(model)


def test_only_the_last_state_is_named():
    feeds = dict(zip("xwr", operands("LSTM"), strict=False))
    node = helper.make_node("LSTM", list(feeds), ["", "", "c"], hidden_size=HIDDEN)
    check_model(make_model([node], feeds, ["c"]), feeds)


def test_padding_is_never_read():
    arrays = operands("LSTM", lengths=[3, 1, 2])
    model, feeds = node_model("LSTM", *arrays, hidden_size=HIDDEN)
    cotangents = {"y0": normal(3, 1, 3, HIDDEN)}
    expected = gradients(model, feeds, cotangents)
    feeds["x0"][1:, 1] = np.nan
    np.testing.assert_equal(gradients(model, feeds, cotangents), expected)


@pytest.mark.parametrize("kind", GATES)
def test_size_does_not_grow_with_the_sequence(kind):
    models = [node_model(kind, *operands(kind, steps=n), hidden_size=HIDDEN)[0] for n in (7, 70)]
    short, long = (sorted(operators(ortgrad.differentiate(model).graph)) for model in models)
    assert short == long


def unchecked_model(nodes, feeds, outputs):
    """For nodes that stock ONNX Runtime cannot run."""
    declared = ([declare(*entry) for entry in group.items()] for group in (feeds, outputs))
    imports = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "test", *declared)
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


@pytest.mark.parametrize("kind", GATES)
def test_stacked_layers_match_pytorch(kind):
    """In float64 and batch first, neither of which ONNX Runtime's own kernels run."""
    if kind == "LSTM":
        needs_sound_kernel("fuse a Transpose into a float64 MatMul, and then find no kernel")
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(4, 3, 2, bidirectional=True, batch_first=True).double()
    x = torch.randn(2, 5, 4, dtype=torch.float64, requires_grad=True)
    order = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}[kind]

    def arranged(take, layer, *names):
        def one(name):
            return take(getattr(module, name)).unflatten(0, (-1, 3))[order].flatten(0, 1)

        sides = [torch.cat([one(f"{n}_l{layer}{s}") for n in names]) for s in ("", "_reverse")]
        return torch.stack(sides)

    def arrays(take):
        found = {"x0": take(x)}
        for i in range(2):
            found[f"w{i}"], found[f"r{i}"] = (arranged(take, i, f"weight_{s}h") for s in "ih")
            found[f"b{i}"] = arranged(take, i, "bias_ih", "bias_hh")
        return {name: tensor.numpy() for name, tensor in found.items()}

    y = module(x)[0]
    dy = torch.randn_like(y)
    y.backward(dy)
    settings = {"hidden_size": 3, "direction": "bidirectional", "layout": 1}
    settings |= {"linear_before_reset": 1} if kind == "GRU" else {}
    nodes = [helper.make_node("Constant", [], ["shape"], value_ints=[2, 5, 6])]
    for i in range(2):
        nodes.append(helper.make_node(kind, [f"{n}{i}" for n in "xwrb"], [f"y{i}"], **settings))
        nodes.append(helper.make_node("Reshape", [f"y{i}", "shape"], [f"x{i + 1}"]))
    feeds = arrays(torch.detach)
    found = gradients(unchecked_model(nodes, feeds, {"x2": dy.numpy()}), feeds, {"x2": dy.numpy()})
    np.testing.assert_allclose(found["x2"], y.detach(), atol=1e-12)
    for name, expected in arrays(lambda tensor: tensor.grad).items():
        np.testing.assert_allclose(found[f"{name}.grad"], expected, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(("kind", "settings"), [*CELLS[:3], ("LSTM", {"peepholes": True})])
def test_operators_of_the_training_build(kind, settings):
    settings = {"hidden_size": HIDDEN, **settings}
    arrays = operands(kind, peepholes=settings.pop("peepholes", False))
    count = 3 if kind == "LSTM" else 2
    standard, feeds = node_model(kind, *arrays, outputs=count, **settings)
    outputs = run(standard, feeds)
    cotangents = {name: normal(*y.shape, seed=9) for name, y in outputs.items()}
    outputs |= {"cells": outputs["y0"]} if kind == "LSTM" else {}
    outputs["gates"] = np.tile(outputs["y0"], GATES[kind])
    names = standard.graph.node[0].input
    node = helper.make_node(f"{kind}Training", names, outputs, domain="com.microsoft", **settings)
    found = gradients(unchecked_model([node], feeds, outputs), feeds, cotangents)
    for name, expected in gradients(standard, feeds, cotangents).items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-5, atol=1e-6, err_msg=name)
    gates = np.split(found["gates"], GATES[kind], axis=-1)
    if kind == "LSTM":
        expected = gates[1] * np.tanh(found["cells"])
    else:
        before = np.concatenate([feeds["x5"][None], found["y0"][:-1]])
        expected = gates[0] * before + (1 - gates[0]) * gates[2]
    np.testing.assert_allclose(found["y0"], expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(4, 2, 3, 1), (4, 2, 3, 2)])
def test_a_layer_whose_input_has_a_rank_that_an_if_chose(shape):
    """PyTorch exports `squeeze` as an If, and only the branch that runs has the needed rank."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 16]>
        g (float[4, 2, 3, k] x, float[1, 8, 3] w, float[1, 8, 2] r) => (float[4, 1, 2, 2] y)
        <int64[1] last = {3}, int64[1] one = {1}> {
            k = Shape<start = 3>(x)
            single = Equal(k, one)
            h = If(single) <
                then_branch = a () => (p) { p = Squeeze(x, last) },
                else_branch = b () => (q) { q = Identity(x) }>
            y = If(single) <
                then_branch = c () => (u) { u = LSTM<hidden_size = 2>(h, w, r) },
                else_branch = d () => (v) {
                    total = ReduceSum<keepdims = 0>(h, last)
                    v = LSTM<hidden_size = 2>(total, w, r)
                }>
        }""")
    check_model(model, {"x": normal(*shape), "w": normal(1, 8, 3), "r": normal(1, 8, 2)})
