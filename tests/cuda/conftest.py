import contextlib

import pytest

from ortgrad.runtime.session import Session
from tests.cuda import interpreter, standins


@pytest.fixture(autouse=True)
def _kernels_on_trust(monkeypatch):
    if standins.are_loaded():
        interpreter.trust_kernels(monkeypatch)


@pytest.fixture
def graphs(monkeypatch):
    """The graph of each session that opens."""
    seen, original = [], Session.__init__

    def recording(self, graph, *rest):
        seen.extend([graph] * (graph not in seen))
        original(self, graph, *rest)

    monkeypatch.setattr(Session, "__init__", recording)
    return seen


@pytest.fixture
def precision():
    """Sets a backend's `fp32_precision` for the test. monkeypatch cannot restore one."""
    with contextlib.ExitStack() as stack:

        def choose(backend, value):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = value

        yield choose
