import contextlib

import pytest

from ortgrad.runtime import cuda
from ortgrad.runtime.gpu import Gpu
from ortgrad.targets.cuda.trials import AGREES, Trials
from tests.cuda import interpreter, standins
from tests.cuda.checks import CUDA


@pytest.fixture(autouse=True)
def _arena_for_the_default_stream():
    """It goes to the first stream that asks, which would depend on the order of the tests."""
    if standins.are_loaded():
        cuda.shares_arena(CUDA, cuda.Settings.current(CUDA, ()).stream)


@pytest.fixture(autouse=True)
def _kernels_on_trust(monkeypatch):
    """No kernel runs on the stand-ins, so none can be tried, and any binary will do."""
    if standins.are_loaded():
        monkeypatch.setattr(Trials, "_verdict", lambda *_: AGREES)
        monkeypatch.setattr(Gpu, "compile", lambda _, source: interpreter.as_binary(source))


@pytest.fixture
def precision():
    """Sets a backend's `fp32_precision` for the test. monkeypatch cannot restore one."""
    with contextlib.ExitStack() as stack:

        def choose(backend, value):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = value

        yield choose
