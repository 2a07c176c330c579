import copy

import pytest

import ortgrad.gradients  # noqa: F401
from ortgrad.autodiff import registry


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    """Undo each test's registrations when it ends."""
    for table in ("_templates", "_differentiable_inputs"):
        monkeypatch.setattr(registry, table, copy.deepcopy(getattr(registry, table)))
