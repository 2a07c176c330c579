import pytest

import ortgrad.gradients  # noqa: F401
from ortgrad.autodiff import registry


@pytest.fixture(autouse=True)
def own_templates(monkeypatch):
    """Let a test plant a template without leaving it behind."""
    copy = {key: dict(versions) for key, versions in registry._templates.items()}
    monkeypatch.setattr(registry, "_templates", copy)
