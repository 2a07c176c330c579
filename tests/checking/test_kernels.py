"""That `ortgrad.check` names a generated kernel that is wrong."""

import inspect

import pytest
import torch
from torch import nn

import ortgrad
from ortgrad.kernels.codegen import pointwise
from ortgrad.kernels.schedules.matmul import gemm
from ortgrad.runtime import bridge

pytestmark = pytest.mark.skipif(bool(bridge.obstacle()), reason="needs generated kernels")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 9), nn.Linear(9, 5)

    def forward(self, x):
        x = self.first(x.exp()).softmax(-1)
        x = self.last(x).tanh()
        return x.cumsum(0).sigmoid()


def line(offset):
    return f"{__file__}:{inspect.getsourcelines(Model.forward)[1] + offset}"


def wrap(**options):
    torch.manual_seed(0)
    return ortgrad.ORTModule(Model(), fallback="never", **options)


def test_a_wrong_formula_is_named_with_its_kernel(monkeypatch):
    monkeypatch.setitem(pointwise.FORMULAS, "Tanh", lambda x: pointwise.tanh(x) * 1.01)
    result = ortgrad.check(wrap(), torch.randn(7, 6))
    culprit, found = result.culprit, result.culprit.kernel
    assert (culprit.operator, culprit.line, culprit.differs) == ("tanh", line(2), "output")
    assert (found.graph, found.kind, found.nodes[-1]) == ("forward", "Product", "Tanh")
    for words in ("Product kernel of the forward graph", found.source, 'kernels="standard"'):
        assert words in str(result)
    assert ortgrad.check(wrap(kernels="standard"), torch.randn(7, 6))


def test_a_wrong_formula_in_backward_is_named(monkeypatch):
    monkeypatch.setitem(pointwise.FORMULAS, "SigmoidGrad", lambda dy, y: dy * y)
    culprit = ortgrad.check(wrap(), torch.randn(7, 6)).culprit
    assert (culprit.line, culprit.differs, culprit.templates) == (line(3), "gradient", ())
    assert (culprit.kernel.graph, culprit.kernel.nodes[-1]) == ("backward", "SigmoidGrad")


def test_a_fault_that_needs_two_operators_in_one_kernel_is_named(monkeypatch):
    write = gemm.Product.write

    def faulty(self, k, members, needed):
        if any(node.op_type == "Tanh" for member in members for node in member.fused_nodes):
            self.result = self.result._replace(alpha=1.1)
        write(self, k, members, needed)

    monkeypatch.setattr(gemm.Product, "write", faulty)
    for alone in (nn.Linear(6, 5), nn.Tanh()):
        assert ortgrad.check(ortgrad.ORTModule(alone, fallback="never"), torch.randn(7, 6))
    found = ortgrad.check(wrap(), torch.randn(7, 6)).culprit.kernel
    assert (found.graph, found.kind, found.operators) == ("forward", "Product", ("linear", "tanh"))
    assert line(2) in found.source


def test_a_fault_that_needs_varying_sizes_is_named(monkeypatch):
    def faulty(x):
        varies = any(not y.shape.is_static() for y in x.k.outputs)
        return pointwise.tanh(x) * (1.1 if varies else 1.0)

    monkeypatch.setitem(pointwise.FORMULAS, "Tanh", faulty)
    model = wrap()
    assert ortgrad.check(model, torch.randn(7, 6))
    assert ortgrad.check(model, torch.randn(8, 6)).culprit.kernel.nodes[-1] == "Tanh"


@pytest.mark.usefixtures("private_registry")
def test_a_wrong_template_is_not_blamed_on_a_kernel():
    ortgrad.register_gradient("Sigmoid")(lambda op, node, dy: op.Mul(dy, 0.25))
    result = ortgrad.check(wrap(), torch.randn(7, 6))
    assert (result.culprit.operator, result.culprit.kernel) == ("sigmoid", None)
    assert 'kernels="standard"' not in str(result)
