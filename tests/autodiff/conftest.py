import copy

import pytest

import ortgrad.gradients  # noqa: F401
from ortgrad.autodiff import registry


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    """What a test registers is gone after it."""
    for table in ("_templates", "_differentiable_inputs"):
        monkeypatch.setattr(registry, table, copy.deepcopy(getattr(registry, table)))
