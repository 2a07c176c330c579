import random

import pytest

from ortgrad import gradients  # noqa: F401
from ortgrad.autodiff import registry
from ortgrad.capture.translator import TRANSLATIONS, aten
from ortgrad.errors import UnsupportedError
from tests.sweeps.journal import FALLS_BACK, IN_ORT, WRONG
from tests.sweeps.op_db import Settings, operators, outcome, sweep, write_summary


def assert_thresholds(outcomes, share=0.75):
    assert not {
        n: found for n, found in outcomes.items() if found.status not in (IN_ORT, FALLS_BACK)
    }
    assert sum(found.status == IN_ORT for found in outcomes.values()) >= share * len(outcomes)


@pytest.mark.slow
def test_every_operator():
    settings = Settings(cap=432)  # Only the max pools have more samples.
    outcomes = sweep(settings=settings)
    write_summary(outcomes, settings)
    assert_thresholds(outcomes, 0.9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [Settings(cap=8, seed=1, dtype="float64"), Settings(cap=4, seed=2, symbolic=True)],
    ids=["float64", "symbolic"],
)
def test_other_settings(settings):
    assert_thresholds(sweep(settings=settings))


def test_a_sample():
    assert_thresholds(sweep(random.Random(0).sample(sorted(operators()), 50), Settings(cap=4)))


@pytest.mark.parametrize("name", ["nn.functional.conv2d", "nn.functional.conv_transpose1d"])
def test_filters_whose_sizes_vary(name):
    assert outcome(name, Settings(cap=4, seed=2, symbolic=True)).status == IN_ORT


@pytest.mark.parametrize(
    ("name", "op_type", "template"),
    [
        ("exp", "Exp", lambda op, node, dy: op.Mul(op.Mul(dy, node.outputs[0]), 1.001)),
        ("mT", "Transpose", lambda op, node, dy: op.reshape_like(dy, node.inputs[0])),
    ],
)
def test_a_wrong_template_is_caught(name, op_type, template, monkeypatch):
    assert outcome(name).status == IN_ORT
    monkeypatch.setitem(registry._templates, ("", op_type), {1: template})
    assert outcome(name).status == WRONG


def test_the_samples_that_fall_back_are_told(monkeypatch):
    def only_rows(op, x, dim, half_to_float):
        if dim == 0:
            raise UnsupportedError("it is left out")
        return op.Softmax(x, axis=dim)

    monkeypatch.setitem(TRANSLATIONS, aten._softmax.default, only_rows)
    found = outcome("softmax")
    assert 0 < found.left < found.samples
    assert found.which == "those where argument 2 is 0"


def test_a_missing_template_counts_as_a_fallback(monkeypatch):
    monkeypatch.delitem(registry._templates, ("", "Exp"))
    assert outcome("exp").status == FALLS_BACK
