"""Python's operators work on values in a user's template, and onnx_ir is unchanged elsewhere."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
import torch

import ortgrad
import ortgrad.gradients
from ortgrad.autodiff import registry
from ortgrad.graph.loops import repeat
from tests.onnx_check import check_against, node_model, normal

X = normal(2, 3)


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_templates", copy.deepcopy(registry._templates))


def formula(op, node, dy):
    y = node.outputs[0]
    return dy * y * (1 - y)


def named_operators(op, node, dy):
    y = node.outputs[0]
    return op.Mul(op.Mul(dy, y), op.Sub(1, y))


def numbers_on_the_left(op, node, dy):
    y = 1 / (1 + op.Exp(0 - node.inputs[0]))
    return np.float32(0.5) * dy * (2 * y) * (1.0 - y)


def numbers_on_the_right(op, node, dy):
    y = node.outputs[0]
    return -dy * ((y + 2) * 4 - 8) / 4.0 * (y - 1)


def sizes_on_the_left(op, node, dy):
    size, y = op.size(dy, 1), node.outputs[0]
    return size * dy * y * (size - (size + y) + 1) * (1 / (size / (0 * y + 1)))


def sizes_on_the_right(op, node, dy):
    size, y = op.size(dy, 1), node.outputs[0]
    return dy * size * (y + size - size) * (1 - y) / (2 * size - size)


def in_branches(op, node, dy):
    """Each branch mixes its own values with outer ones. Only the second one runs."""
    y, wrong, right = node.outputs[0], op.subgraph(), op.subgraph()
    branches = {
        "then_branch": wrong.finish(2 * wrong.Abs(dy)),
        "else_branch": right.finish(dy * right.Abs(y) * (1 - y)),
    }
    return op.If(op.Less(op.ReduceMin(y, keepdims=0), 0), **branches)


def in_a_loop(op, node, dy):
    y = node.outputs[0]
    return repeat(op, op.const(2), [dy], lambda op, trip, dx: dx * op.Sqrt(y * (1 - y)))


@pytest.mark.parametrize("form", ["static", "symbolic"])
@pytest.mark.parametrize(
    "template",
    [
        formula,
        named_operators,
        numbers_on_the_left,
        numbers_on_the_right,
        sizes_on_the_left,
        sizes_on_the_right,
        in_branches,
        in_a_loop,
    ],
)
def test_a_users_template_gives_eagers_gradient(template, form):
    """The template is doubled, so that the built-in one could not pass in its place."""

    @ortgrad.register_gradient("Sigmoid")
    def doubled(op, node, dy):
        return template(op, node, dy + dy)

    def reference(x):
        y = torch.sigmoid(x)
        return 2 * y - y.detach()

    check_against(reference, *node_model("Sigmoid", X, form=form))


class UsersHandler:
    def Add(self, a, b):
        return "the user's sum"


def add_two_values():
    """The result of `+` on plain onnx_ir values, or the error's type and message."""
    try:
        return ir.Value(name="a") + ir.Value(name="b")
    except Exception as error:
        return type(error), str(error)


def installed_handler():
    handler = ir.set_value_magic_handler(None)
    ir.set_value_magic_handler(handler)
    return handler


@pytest.fixture(params=[None, UsersHandler()], ids=["no handler", "the user's handler"])
def handler(request):
    previous = ir.set_value_magic_handler(request.param)
    yield request.param
    ir.set_value_magic_handler(previous)


def differentiate_with(template):
    ortgrad.register_gradient("Sigmoid")(template)
    ortgrad.differentiate(node_model("Sigmoid", X)[0])


def test_the_handler_is_restored_after_a_sweep(handler):
    before = add_two_values()
    differentiate_with(formula)
    assert add_two_values() == before
    assert installed_handler() is handler


def test_the_handler_is_restored_after_a_template_raises(handler):
    def failing(op, node, dy):
        raise RuntimeError(f"no gradient for {(dy * 2).shape}")

    before = add_two_values()
    with pytest.raises(ortgrad.OrtgradError, match="no gradient for"):
        differentiate_with(failing)
    assert add_two_values() == before
    assert installed_handler() is handler


def test_another_thread_sees_no_change_during_a_sweep(handler):
    before, during = add_two_values(), []

    def template(op, node, dy):
        with ThreadPoolExecutor(1) as pool:
            during.append(pool.submit(add_two_values).result())
        return formula(op, node, dy)

    differentiate_with(template)
    assert during == [before]


def test_a_sweep_that_ends_in_another_thread_does_not_disturb_this_one(handler):
    other, _ = node_model("Tanh", X)

    def template(op, node, dy):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(ortgrad.differentiate, other).result()
        return formula(op, node, dy)

    differentiate_with(template)
    assert installed_handler() is handler


def test_a_handler_that_another_thread_sets_during_a_sweep_stays(handler):
    later = UsersHandler()

    def template(op, node, dy):
        dx = formula(op, node, dy)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(ir.set_value_magic_handler, later).result()
        return dx

    differentiate_with(template)
    assert installed_handler() is later
