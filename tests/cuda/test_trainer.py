"""`Trainer` on CUDA."""

import numpy as np
import pytest

import ortgrad
from tests.cuda import standins
from tests.training.folders import CLASSIFIER, WITH_DROPOUT, examples, export, parse


@pytest.mark.standins
@pytest.mark.filterwarnings("ignore:A batch was skipped")  # No kernel runs.
def test_the_state_stays_on_the_device(tmp_path):
    model = parse(CLASSIFIER, w1=(5, 2048), w2=(2048, 3), b2=(3,))
    ortgrad.export_training(model, None, tmp_path, optimizer="adamw", loss="mse")
    trainer, batch = ortgrad.Trainer(tmp_path, "cuda"), examples() | {"target": np.ones((8, 3))}
    for _ in range(2):
        with standins.logged() as calls:
            trainer.step(batch)
            trainer.evaluate(batch)
    copies = [x for x in calls if x.name in ("cudaMemcpy", "cudaMemcpyAsync")]
    crossing = [x.size for x in copies if x.direction in (standins.TO_DEVICE, standins.TO_HOST)]
    assert batch["x"].nbytes <= max(crossing) < 2048 * 3 * 4


@pytest.mark.gpu
def test_it_follows_the_cpu(tmp_path):
    export(tmp_path, WITH_DROPOUT)
    both = [ortgrad.Trainer(tmp_path, device) for device in ("cpu", "cuda")]
    for seed in range(10):
        expected, found = (trainer.step(examples(seed=seed)) for trainer in both)
        assert found == pytest.approx(expected, rel=1e-4)
