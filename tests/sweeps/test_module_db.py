import random
from collections import Counter

import pytest
from torch import nn

from ortgrad.capture.translations.norms import batch_norm
from ortgrad.capture.translator import TRANSLATIONS, aten
from ortgrad.ops.routing import straight_through
from tests.eager_check import rand
from tests.sweeps.journal import CRASHES, FALLS_BACK, IN_ORT, WRONG
from tests.sweeps.module_db import FULL, MODULES, compare, sweep, write_summary
from tests.sweeps.op_db import Settings


def assert_share_in_ort(outcomes, share):
    assert not {name: found for name, found in outcomes.items() if found.status in (WRONG, CRASHES)}
    assert Counter(found.status for found in outcomes.values())[IN_ORT] >= share * len(outcomes)


@pytest.mark.slow
def test_every_module():
    outcomes = sweep()
    write_summary(outcomes, FULL)
    assert_share_in_ort(outcomes, 0.9)


def test_a_sample():
    assert_share_in_ort(sweep(random.Random(0).sample(sorted(MODULES), 40), Settings(cap=1)), 0.85)


def wrong_value(op, x, *rest):
    return op.Mul(batch_norm(op, x, *rest), 1.001)


def wrong_gradient(op, x, *rest):
    return batch_norm(op, straight_through(op, x, op.Mul(x, 1.001)), *rest)


def wrong_buffers(op, x, *rest):
    return batch_norm(op, x, *rest[:5], 0.11, *rest[6:])


@pytest.mark.parametrize(
    ("translate", "status"),
    [
        (batch_norm, IN_ORT),
        (wrong_value, WRONG),
        (wrong_gradient, WRONG),
        (wrong_buffers, WRONG),
        (None, FALLS_BACK),
    ],
)
def test_a_faulty_translation_is_caught(translate, status, monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, aten.batch_norm.default, translate)
    assert compare([(nn.BatchNorm1d(3), ((rand(4, 3),), {}))])[0] == status
