"""`export_training` of an ONNX model, against the same model in PyTorch."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from torch import nn

import ortgrad
from tests.eager_check import assert_same
from tests.export.hosts import Training, eager_step, host

NORMED = """h = Gemm<transB=1>(x, w1)
    n = BatchNormalization(h, scale, shift, mean, variance)
    y = Gemm<transB=1>(n, w2, b2)"""


class Twin(nn.Module):
    """The model that `NORMED` describes, under the same names."""

    def __init__(self):
        super().__init__()
        for name, shape in {"w1": (4, 5), "scale": 4, "shift": 4, "w2": (3, 4), "b2": 3}.items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape)))
        self.register_buffer("mean", torch.randn(4))
        self.register_buffer("variance", torch.rand(4) + 1)

    def forward(self, x):
        normed = F.batch_norm(x @ self.w1.T, self.mean, self.variance, self.scale, self.shift)
        return F.linear(normed, self.w2, self.b2)


def as_model(twin, body=NORMED, outputs="float[N, 3] y", opset=15):
    header = f'<ir_version: 8, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} g(float[N, 5] x) => ({outputs}) {{ {body} }}")
    tensors = twin.state_dict().items()
    model.graph.initializer.extend(numpy_helper.from_array(x.numpy(), k) for k, x in tensors)
    return model


def exported(model, folder, **options):
    ortgrad.export_training(model, None, folder, **{"optimizer": "sgd", "loss": "mse"} | options)
    return Training(folder)


def _labels(n):
    return torch.cat([torch.tensor([-100]), torch.randint(3, (n - 1,))])


LOSSES = {
    "cross-entropy": (F.cross_entropy, _labels),
    "mse": (F.mse_loss, lambda n: torch.randn(n, 3)),
    "l1": (F.l1_loss, lambda n: torch.randn(n, 3)),
    "bce-with-logits": (F.binary_cross_entropy_with_logits, lambda n: torch.rand(n, 3)),
    "bce": (lambda y, t: F.binary_cross_entropy((y / 4).sigmoid(), t), lambda n: torch.rand(n, 3)),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_trains_as_in_pytorch(loss, tmp_path):
    twin, (function, targets) = Twin(), LOSSES[loss]
    squashed = (
        NORMED.replace("y =", "z =")
        + " c = Constant<value_float=4.0>() q = Div(z, c) y = Sigmoid(q)"
    )
    model = as_model(twin, squashed if loss == "bce" else NORMED)
    settings = {"lr": 0.01, "weight_decay": 0.1}
    files = exported(model, tmp_path, loss=loss, optimizer={"name": "AdamW", **settings})
    assert not {"mean", "variance"} & set(files.state)
    optimizer = torch.optim.AdamW(twin.parameters(), **settings)
    for size in (2, 7, 7, 4):
        x, target = torch.randn(size, 5), targets(size)
        expected = eager_step(lambda x, t: function(twin(x), t), optimizer, x, target)
        assert_same(files.step(x=x, target=target), expected)
    found = files.evaluate({"x": x, "target": target} | files.state)
    assert list(found) == ["loss", "y"]
    assert_same(torch.from_numpy(found["loss"]), function(twin(x), target))
    onnx.save(ortgrad.load_state(model, files.state), tmp_path / "trained.onnx")
    assert_same(
        *(torch.from_numpy(r["y"]) for r in (host(tmp_path / "trained.onnx")({"x": x}), found))
    )
    with pytest.raises(Exception, match="needs a target that fits"):
        files.evaluate({"x": x, "target": target[:1]} | files.state)


def test_groups_patterns_and_clipping(tmp_path):
    twin = Twin()
    groups = [
        {"name": "sgd", "lr": 0.1, "params": "b*"},
        {"name": "sgd", "lr": 0.02, "momentum": 0.9, "nesterov": True},
    ]
    model = as_model(twin, opset=11)
    files = exported(model, tmp_path, optimizer=groups, wrt=["w*", "b2"], max_grad_norm=1)
    rest = {"params": [twin.w1, twin.w2], "lr": 0.02, "momentum": 0.9, "nesterov": True}
    optimizer = torch.optim.SGD([{"params": [twin.b2], "lr": 0.1}, rest])
    for x, target in [(torch.randn(6, 5), torch.randn(6, 3)) for _ in range(4)]:
        loss = eager_step(
            lambda x, t: F.mse_loss(twin(x), t), optimizer, x, target, max_grad_norm=1
        )
        assert_same(files.step(x=x, target=target), loss)
    assert {name for name in files.state if "." not in name} == {"w1", "w2", "b2"}


def test_an_output_that_the_loss_ignores_is_not_computed_in_training(tmp_path):
    twin = Twin()
    body = f"{NORMED} side = Mul(h, gain) extra = Erf(side)"
    twin.gain = nn.Parameter(torch.ones(4))
    model = as_model(twin, body, "float[N, 3] y, float[N, 4] extra")
    with pytest.warns(UserWarning, match="'gain', which are not trained"):
        files = exported(model, tmp_path, of="y")
    assert "gain" not in files.state
    assert "Erf" not in {node.op_type for node in onnx.load(tmp_path / "train.onnx").graph.node}
    found = files.evaluate({"x": torch.ones(2, 5), "target": torch.ones(2, 3)} | files.state)
    assert list(found) == ["loss", "y", "extra"]


@pytest.mark.parametrize("axis", [1, -1])
def test_cross_entropy_over_more_axes(axis, tmp_path):
    twin = Twin()
    body = "a = Constant<value_ints=[2]>() u = Unsqueeze(x, a) y = Mul(u, b2)"
    model = as_model(twin, body, "float[N, 5, 3] y")
    with pytest.raises(ortgrad.OrtgradError, match="`class_axis`"):
        exported(model, tmp_path, loss="cross-entropy")
    files = exported(model, tmp_path, loss="cross-entropy", class_axis=axis)
    x, target = torch.randn(2, 5), torch.randint(3, (2, 3 if axis == 1 else 5))
    expected = F.cross_entropy((x[..., None] * twin.b2).movedim(axis, 1), target)
    assert_same(files.step(x=x, target=target), expected)
    with pytest.raises(Exception, match="needs targets among the classes"):
        files.step(x=x, target=target - 3)


def test_a_model_in_training_mode_with_its_own_loss(tmp_path):
    twin = Twin()
    body = """h = Gemm<transB=1>(x, w1)
        n, m, v = BatchNormalization<training_mode=1, momentum=0.8>(h, scale, shift, mean, variance)
        ratio = Constant<value_float=0.5>()
        on = Constant<value=bool {1}>()
        d = Dropout(n, ratio, on)
        loss = ReduceSumSquare<keepdims=0>(d)"""
    files, x = exported(as_model(twin, body, "float loss"), tmp_path, loss=None), torch.randn(9, 5)
    h = (x @ twin.w1.T).detach()
    expected = F.batch_norm(h, twin.mean, twin.variance, twin.scale, twin.shift).square().sum()
    assert_same(torch.from_numpy(files.evaluate({"x": x} | files.state)["loss"]), expected)
    assert len({float(files.train({"x": x} | files.state)["loss"]) for _ in range(3)}) > 1
    files.step(x=x)
    np.testing.assert_allclose(files.state["mean"], 0.8 * twin.mean + 0.2 * h.mean(0), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "mae"}, "no loss has that name. The nearest are 'mse'"),
        ({"loss": None}, "no loss itself"),
        ({"wrt": "w3"}, "'w3', which matches no weight. The choices are 'w1'"),
        ({"wrt": [1]}, "matches no weight"),
        ({"of": "z"}, "no value has that name"),
        ({"optimizer": "lion"}, "'lion'.*'sgd', 'adam', 'adamw'"),
        ({"optimizer": {"name": "adam", "momentum": 0.9}}, "adam has no option 'momentum'"),
        ({"optimizer": {"name": "adam", "betas": (0.9, 1)}}, "not a valid `betas`"),
        ({"optimizer": {"name": "adam", "betas": 0.9}}, "not a valid `betas`"),
        ({"optimizer": {"name": "sgd", "lr": -1}}, "not a valid `lr`"),
        ({"optimizer": {"name": "sgd", "nesterov": True}}, "needs a momentum"),
        ({"optimizer": [{"name": "sgd", "params": "w*"}]}, "No group .* has 'scale'"),
        ({"max_grad_norm": 0}, "positive"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(ortgrad.OrtgradError, match=message):
        exported(as_model(Twin()), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())
