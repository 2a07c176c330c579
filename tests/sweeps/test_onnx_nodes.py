import json
import random
from collections import Counter
from pathlib import Path

import pytest

from ortgrad import gradients  # noqa: F401
from ortgrad.autodiff import registry
from tests.sweeps.onnx_nodes import AGREES, COUNTED, REFUSED, WRONG, cases, outcome, summary, sweep

SUMMARY = Path(__file__).parents[2] / "docs" / "sweeps" / "onnx_nodes.json"


def faults(outcomes):
    bad = set(COUNTED) - {AGREES, REFUSED}
    return {name: found for name, found in outcomes.items() if found.status in bad}


@pytest.mark.slow
def test_every_case():
    outcomes = sweep()
    SUMMARY.write_text(json.dumps(summary(outcomes), indent=1) + "\n")
    assert not faults(outcomes)
    counts = Counter(found.status for found in outcomes.values())
    assert counts[AGREES] >= 0.97 * (counts[AGREES] + counts[REFUSED])
    assert counts[AGREES] > len(outcomes) / 2, "too few cases ran to prove anything"


def test_a_sample():
    outcomes = sweep(random.Random(0).sample(sorted(cases()), 60))
    assert not faults(outcomes)
    assert sum(found.status == AGREES for found in outcomes.values()) > 30


def off_by_three_percent(op, node, dy):
    return op.Mul(op.Mul(dy, node.outputs[0]), 1.03)


@pytest.mark.parametrize(
    ("name", "op_type", "template"),
    [
        ("test_exp", "Exp", off_by_three_percent),
        ("test_relu", "Relu", lambda op, node, dy: dy),
        ("test_sub", "Sub", lambda op, node, dy: (dy, dy)),
        ("test_mul", "Mul", lambda op, node, dy: op.Mul(dy, node.inputs[1])),
        ("test_max_float16", "Max", lambda op, node, dy: (dy, dy)),
        ("test_maxpool_2d_default", "MaxPool", lambda op, node, dy: None),
    ],
)
def test_a_wrong_template_is_caught(name, op_type, template, monkeypatch):
    assert outcome(name).status == AGREES
    monkeypatch.setitem(registry._templates, ("", op_type), {1: template})
    assert outcome(name).status == WRONG


def test_a_missing_template_counts_as_refused(monkeypatch):
    monkeypatch.delitem(registry._templates, ("", "Exp"))
    assert outcome("test_exp").status == REFUSED
