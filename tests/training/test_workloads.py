"""Whole models from their folders, on generated kernels, against eager."""

import pytest
import torch
from torch import nn

import ortgrad
from benchmarks.workloads import WORKLOADS
from tests.eager_check import assert_same
from tests.export.hosts import eager_step

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning"),
]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_s_losses_equal_eager_s(name, tmp_path):
    model, args = WORKLOADS[name]()
    for layer in (layer for layer in model.modules() if isinstance(layer, nn.Dropout)):
        layer.p = 0.0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    ortgrad.export_training(model, args, tmp_path, optimizer=optimizer, max_grad_norm=1)
    trainer = ortgrad.Trainer(tmp_path)
    for size in (5, 2, 8, 3):
        batch = [x[:size] for x in args]
        found = trainer.step(dict(zip(trainer.inputs, batch, strict=True)))
        assert_same(torch.tensor(found), eager_step(model, optimizer, *batch, max_grad_norm=1))
