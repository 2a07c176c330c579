"""`ortgrad.check`: that it passes what is right, fails what is wrong, and leaves no trace."""

import copy
import dataclasses
import inspect
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortgrad
from ortgrad.capture import translator
from ortgrad.capture.translations import random as random_translations
from ortgrad.engine import derivation
from tests.eager_check import Lambda, rand


def agreed(module, *args, **kwargs):
    module = module if isinstance(module, nn.Module) else Lambda(module)
    result = ortgrad.check(ortgrad.ORTModule(module, fallback="never"), *args, **kwargs)
    assert result, result
    return {str(row): row for row in result.rows}


def cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.3),
        nn.Linear(36, 2),
    )  # fmt: skip


def plant_sigmoid(factor):
    @ortgrad.register_gradient("Sigmoid")
    def nearly(op, node, dy):
        y = node.outputs[0]
        return op.Mul(op.Mul(dy, factor), op.Mul(y, op.Sub(1, y)))


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(x).sigmoid()


GATE_LINE = f"{__file__}:{inspect.getsourcelines(Gate.forward)[1] + 1}"


def test_it_compares_outputs_gradients_and_buffers():
    rows = agreed(cnn(), rand(6, 2, 5, 5))
    wanted = {"output", "buffer 1.running_var", "gradient of 5.bias", "gradient of argument input"}
    assert wanted <= rows.keys()
    assert rows["gradient of 0.bias"].note == "zero but for rounding"


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: F.dropout(x.permute(2, 0, 1), 0.4) + torch.randn(4, 1, 1),
        lambda: lambda x: F.dropout1d(F.dropout(x, 0.001), 0.5) * F.dropout(x, 0.5),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3, batch_first=True),
        lambda: nn.LSTM(4, 3, num_layers=2, dropout=0.5, batch_first=True),
        lambda: lambda x: checkpoint(lambda y: F.dropout(y.sin()), x, use_reentrant=False),
    ],
    ids=["strided", "mixed", "attention", "recurrent", "checkpoint"],
)
def test_dropout_gets_the_same_masks(make):
    rows = agreed(make(), rand(3, 5, 4))
    assert all(row.error < 5e-5 for row in rows.values())


def test_dropout_in_place_follows_the_order_of_memory():
    module = nn.Sequential(nn.Conv2d(2, 4, 1), nn.AlphaDropout(), nn.Dropout(inplace=True))
    agreed(module, rand(2, 2, 3, 3).to(memory_format=torch.channels_last))


def test_a_wrong_dropout_is_caught(monkeypatch):
    monkeypatch.setattr(
        random_translations, "scale_where", lambda op, x, k, scale: op.Where(k, x, 0)
    )
    culprit = ortgrad.check(cnn(), rand(6, 2, 5, 5)).culprit
    assert (culprit.operator, culprit.module, culprit.differs) == ("dropout", "4", "output")


@pytest.mark.parametrize("factor", [-1, 1.001])
def test_a_wrong_template_is_named(factor):
    plant_sigmoid(factor)
    result = ortgrad.check(nn.Sequential(nn.Tanh(), Gate(), Gate()), rand(3, 4))
    assert not result
    assert dataclasses.astuple(result.culprit)[:4] == ("sigmoid", GATE_LINE, "1", "gradient")
    assert [row.kind for row in result.rows if row.ok] == ["output"]
    for shown in (str(result), result._repr_html_()):
        assert all(word in shown for word in ("nearly", "Sigmoid", GATE_LINE, "DIFFERS"))
    assert "<table>" in result._repr_html_()


def test_a_wrong_template_is_found_behind_breaks_and_checkpoints():
    plant_sigmoid(2)
    gate = Gate()

    def function(x):
        x = x.cos() if x.sum() > 0 else x.sin()
        with torch.no_grad():
            scale = x.sigmoid()
        return checkpoint(gate, x * scale, use_reentrant=False)

    with pytest.warns(ortgrad.FallbackWarning, match="breaks"):
        result = ortgrad.check(Lambda(function), rand(3, 4))
    assert result.culprit.line == GATE_LINE
    assert "In PyTorch on both sides" in str(result)


@pytest.mark.parametrize(
    ("op_type", "function", "operator"),
    [
        ("Transpose", lambda x: x.sin().t().cumsum(0), "t"),
        ("Relu", lambda x: F.relu(x.sin(), inplace=True), "relu"),
    ],
)
def test_views_and_edits_are_blamed_themselves(op_type, function, operator):
    ortgrad.register_gradient(op_type)(lambda op, node, dy: dy)
    result = ortgrad.check(Lambda(function), rand(4, 4))
    assert result.culprit.operator == operator
    assert not result.notes


def test_a_fault_at_ties_alone_is_caught():
    @ortgrad.register_gradient("Max")
    def to_every_tie(op, node, dy):
        return [op.Where(op.Equal(x, node.outputs[0]), dy, 0) for x in node.inputs]

    x = rand(3, 4)
    assert ortgrad.check(Lambda(torch.maximum), x, rand(3, 4))
    assert not ortgrad.check(Lambda(torch.maximum), x, x.detach().clone())


def test_a_wrong_output_is_caught_beside_a_mask_s_huge_values(monkeypatch):
    monkeypatch.setitem(
        translator.TRANSLATIONS, torch.ops.aten.sin.default, lambda op, x: op.Cos(x)
    )
    mask = torch.tensor([True, False, True, True])
    result = ortgrad.check(Lambda(lambda x: x.sin().masked_fill(mask, -1e9)), torch.randn(3, 4))
    assert (result.culprit.operator, result.culprit.differs) == ("sin", "output")


def test_a_fault_that_spans_operators_is_narrowed_down(monkeypatch):
    simplify = derivation.simplify

    def faulty(graph, **settings):
        for node in graph:
            if (
                node.op_type == "Tanh"
                and getattr(node.inputs[0].producer(), "op_type", "") == "Sin"
            ):
                node.op_type = "Sigmoid"
        simplify(graph, **settings)

    monkeypatch.setattr(derivation, "simplify", faulty)
    monkeypatch.setenv("ORTMODULE_CACHE_DIR", "")
    result = ortgrad.check(Lambda(lambda x: x.exp().sin().tanh().cos().neg() * 2), rand(4))
    assert result.culprit.operator == "tanh"
    assert "only together" in str(result)


def test_a_branch_on_is_compiling_is_reported_as_such():
    result = ortgrad.check(
        Lambda(lambda x: x * (2 if torch.compiler.is_compiling() else 3)), rand(4)
    )
    assert not result and result.culprit is None
    assert "is_compiling" in str(result)


def test_a_unit_that_rounding_moves_across_a_kink_is_no_fault():
    layer, x = nn.Linear(4096, 256), torch.randn(1, 4096)
    with torch.no_grad():
        layer.bias -= layer(x)[0] * (torch.arange(256) < 32)
    function = lambda x: F.relu((layer.weight * x).sum(1) + layer.bias)  # noqa: E731
    rows = agreed(function, x)
    assert any(row.error > 0.01 and "rounding" in row.note for row in rows.values())


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_tolerance_follows_the_precision(dtype):
    agreed(Gate().to(dtype), rand(3, 4, dtype=dtype))
    plant_sigmoid(1 + 1e-7 if dtype == torch.float64 else 1.3)
    assert not ortgrad.check(Gate().to(dtype), rand(3, 4, dtype=dtype))


def test_autocast_inside_forward():
    net = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))

    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return net(x).float()

    agreed(function, rand(8, 16))


@dataclasses.dataclass
class Memory:
    past: list


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.calls, self.average = cnn(), 0, torch.zeros(2)

    def forward(self, x, *, memory):
        self.calls += 1
        y = self.net(x.mul_(2)) * self.calls * random.randint(1, 99)
        self.average = self.average + y.detach().mean(0)
        self.penalty = y.square().sum()
        memory.past.append(y)
        return {"memory": memory, "count": self.calls}


def test_everything_is_left_as_it_was():
    module, x, memory = Restless(), torch.randn(6, 2, 5, 5), Memory([])
    weight, accumulated = module.net[0].weight, []
    pending = module.net(x.clone()).sum()
    weight.grad = grad = torch.ones_like(weight)
    weight.register_post_accumulate_grad_hook(accumulated.append)
    before = copy.deepcopy((module.state_dict(), x, module.average, torch.get_rng_state()))
    generators = random.getstate(), np.random.get_state()[1].tolist()
    rows = agreed(module, x, memory=memory)
    assert {"state average", "state penalty", "state argument x"} <= rows.keys()
    after = module.state_dict(), x, module.average, torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert generators == (random.getstate(), np.random.get_state()[1].tolist())
    assert (module.calls, memory.past, accumulated) == (0, [], [])
    assert not hasattr(module, "penalty")
    assert weight.grad is grad and grad.eq(1).all() and module.net[0].bias.grad is None
    pending.backward()
    assert len(accumulated) == 1


SHARED = nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def test_a_global_module_is_compared_and_put_back_through_a_reentrant_checkpoint():
    module = Lambda(lambda x: checkpoint(SHARED, x, use_reentrant=True))
    rows = agreed(module, rand(5, 4))
    assert "gradient of function.SHARED.0.weight" in rows
    assert SHARED[0].weight.grad is None


def test_an_error_is_eager_s_own_and_leaves_no_trace():
    module = cnn()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        ortgrad.check(module, rand(6, 2, 7, 7))
    assert module[1].num_batches_tracked == 0


def test_a_nested_wrapper_runs_eagerly_in_the_reference():
    plant_sigmoid(2)
    module, x = nn.Sequential(ortgrad.ORTModule(Gate())), rand(3, 4)
    module(x)
    assert not ortgrad.check(module, x)


def test_an_argument_s_history_is_not_entered():
    source = rand(3, 4)
    x = source.exp()
    assert "gradient of argument x" in agreed(Gate(), x)
    assert source.grad is None
    x.sum().backward()


def test_it_says_when_no_gradient_was_compared():
    with torch.no_grad():
        assert "No gradient was compared" in str(ortgrad.check(Gate(), torch.randn(3, 4)))


def test_bad_modules():
    with pytest.raises(TypeError, match="Module, not"):
        ortgrad.check(torch.sin, rand(3))
    with pytest.raises(ortgrad.OrtgradError, match="lazy"):
        ortgrad.check(nn.LazyLinear(3), rand(3))
