"""Neural operators and a speech recogniser, wholly in ONNX Runtime."""

import copy

import onnxruntime
import pytest
import torch

import ortgrad
from benchmarks.signals import NeuralOperator, Recogniser, fields, speech
from tests.eager_check import assert_same, compare, pair

MODELS = {
    "1-D operator": (lambda: NeuralOperator(1, 8, 3, 1), fields, [(2, 16), (3, 23), (4, 30)]),
    "2-D operator": (
        lambda: NeuralOperator(2, 8, 2, 2),
        fields,
        [(2, 8, 10), (3, 9, 7), (4, 12, 23)],
    ),
    "recogniser": (
        lambda: Recogniser(20, 6, 8, 1, 5),
        speech,
        [(2, 200, 4, 5), (3, 333, 6, 5), (4, 290, 5, 5)],
    ),
}


@pytest.mark.parametrize(
    "name",
    ["1-D operator", *(pytest.param(name, marks=pytest.mark.slow) for name in list(MODELS)[1:])],
)
def test_three_shapes(name):
    build, batch, shapes = MODELS[name]
    wrapped, eager = pair(build())
    for shape in shapes:
        compare(wrapped, eager, *batch(*shape))
    assert [graph.pieces for graph in wrapped.report().graphs] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_on_standard_kernels(name, standard_kernels):
    test_three_shapes(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_as_lowered_for_cuda(name, cuda_detour):
    test_three_shapes(name)


@pytest.mark.parametrize("accumulate", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_train_step_updates_complex_weights(accumulate):
    model = SpectralLoss()
    eager, x = copy.deepcopy(model), torch.randn(2, 3, 6, dtype=torch.cfloat)
    ours, theirs = (torch.optim.AdamW(m.parameters(), amsgrad=True) for m in (model, eager))
    step = ortgrad.TrainStep(model, ours, max_grad_norm=0.5, accumulate=accumulate)
    for _ in range(3):
        theirs.zero_grad()
        for part in x[:accumulate]:
            (loss := eager(part)).div(accumulate).backward()
            assert_same(step(part), loss.detach())
        torch.nn.utils.clip_grad_norm_(eager.parameters(), 0.5)
        theirs.step()
    assert_same(model.state_dict(), eager.state_dict())
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"])


class SpectralLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.strided = torch.nn.Parameter(torch.randn(6, 3, dtype=torch.cfloat).T)
        self.dense = torch.nn.Parameter(torch.randn(6, dtype=torch.cfloat))
        self.gain = torch.nn.Parameter(torch.randn(6))

    def forward(self, x):
        return ((x * self.strided + self.dense).abs() * self.gain).sum()


def test_other_optimizers_and_files_refuse_complex_weights(tmp_path):
    model = SpectralLoss()
    with pytest.raises(ortgrad.UnsupportedError, match="must be real"):
        ortgrad.TrainStep(model, torch.optim.RMSprop(model.parameters()))
    with pytest.raises(ortgrad.UnsupportedError, match="must be real"):
        ortgrad.export_gradients(model, (torch.randn(3, 6),), tmp_path / "gradients.onnx")


@pytest.mark.slow
def test_a_file_holds_the_recogniser(tmp_path):
    build, batch, shapes = MODELS["recogniser"]
    model, path = build(), tmp_path / "gradients.onnx"
    axes = {
        "audio": {0: "n", 1: "t"},
        "samples": {0: "n"},
        "text": {0: "n", 1: "s"},
        "letters": {0: "n"},
    }
    ortgrad.export_gradients(model, batch(*shapes[0]), path, wrt=["audio"], dynamic_axes=axes)
    session, given = onnxruntime.InferenceSession(path), batch(*shapes[1])
    feeds = [*given, torch.ones(())]
    found = session.run(
        None, {x.name: t.numpy() for x, t in zip(session.get_inputs(), feeds, strict=False)}
    )
    loss = model(given[0].requires_grad_(), *given[1:])
    assert_same(
        list(map(torch.tensor, found)), [loss.detach(), *torch.autograd.grad(loss, given[0])]
    )
