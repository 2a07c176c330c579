import contextlib

import pytest

from ortgrad.runtime.gpu import Gpu
from ortgrad.runtime.session import Session
from ortgrad.targets.cuda.trials import AGREES, Trials
from tests.cuda import interpreter, standins


@pytest.fixture(autouse=True)
def _kernels_on_trust(monkeypatch):
    """No kernel runs on the stand-ins, so none can be tried, and any binary will do."""
    if standins.are_loaded():
        monkeypatch.setattr(Trials, "_verdict", lambda *_: AGREES)
        monkeypatch.setattr(Gpu, "compile", lambda _, source: interpreter.as_binary(source))


@pytest.fixture
def models(monkeypatch):
    """The graph of each session that opens."""
    seen, original = [], Session.__init__

    def recording(self, graph, *rest):
        seen.append(graph.model)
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
