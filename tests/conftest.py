import gc
import importlib.util
import os
import random
import signal
import sys
from collections import defaultdict

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["ORTMODULE_CACHE_DIR"] = ""
os.environ["KINETO_LOG_LEVEL"] = "6"  # Silences the profiler, which reads this only once.
signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore SIGINT.
gc.set_threshold(20_000)  # Compiling makes millions of objects, few of them in cycles.
pytest.register_assert_rewrite("tests.cuda.checks", "tests.cuda.detour")

_NEEDS = {
    "standins": "needs the stand-ins for CUDA: run `nox -s cuda`",
    "gpu": "needs a GPU: run `nox -s gpu`",
    "triton": "needs Triton: run `nox -s triton`",
    "training_build": "needs onnxruntime-training: run `nox -s training`",
}


def pytest_addoption(parser):
    parser.addoption("--through-cuda", action="store_true", help="see tests/cuda/detour.py")
    parser.addoption("--with-triton", action="store_true", help="and there, generate kernels")
    parser.addoption("--compile-for", default="", help="Triton's targets, such as 80,90")
    parser.addoption("--through-webgpu", action="store_true", help="see tests/webgpu/driver.py")


@pytest.fixture(autouse=True)
def _seeded():
    """A test draws the same numbers whichever tests ran before it."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def _short_collections():
    """Freeze what earlier tests and imports left alive, so the garbage collector skips it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _through_cuda(request):
    if request.config.getoption("--through-cuda") and not request.node.get_closest_marker("cpu"):
        request.getfixturevalue("cuda_detour")


@pytest.fixture(autouse=True)
def _short_trials(request, monkeypatch):
    """The interpreter takes milliseconds for each block."""
    if request.node.get_closest_marker("triton") or request.config.getoption("--with-triton"):
        monkeypatch.setattr("ortgrad.kernels.reference_graphs._SMALL", 2**11)


@pytest.fixture(autouse=True)
def _through_webgpu(request, monkeypatch):
    if request.config.getoption("--through-webgpu"):
        from tests.webgpu import driver

        monkeypatch.setattr("tests.onnx_check.run_gradients", driver.run_gradients)


@pytest.fixture
def cuda_detour(monkeypatch, request):
    from tests.cuda import detour

    detour.install(monkeypatch, request.config.getoption("--with-triton"))


@pytest.fixture
def standard_kernels(monkeypatch):
    """Every model on the CPU runs as with `kernels="standard"`."""
    from ortgrad.targets import choice

    monkeypatch.setattr(choice, "GeneratedCpu", lambda _: choice.StandardCpu())


@pytest.fixture(params=["generated", "standard"])
def either_kernels(request):
    if request.param == "standard":
        request.getfixturevalue("standard_kernels")


def pytest_configure(config):
    if capabilities := config.getoption("--compile-for"):
        from tests.cuda import interpreter

        interpreter.CAPABILITIES[:] = map(int, capabilities.split(","))
    for marker, reason in _NEEDS.items():
        config.addinivalue_line("markers", f"{marker}: {reason}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `sampled(count)`, each test has only so many quick cases, which a seed picks."""
    tests = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not item.get_closest_marker("slow"):
            tests[item.path.name, item.originalname].append(item)
    for name, cases in tests.items():
        random.Random(str(name)).shuffle(cases)
        for item in cases[cases[0].get_closest_marker("sampled").args[0] :]:
            item.add_marker(pytest.mark.slow)
        for item in cases:
            item.add_marker(pytest.mark.ordinary)


def _has(marker):
    from tests.cuda import standins

    if marker == "training_build":
        import onnxruntime

        return hasattr(onnxruntime.capi._pybind_state, "TrainingAgent")
    if marker == "triton":
        return importlib.util.find_spec("triton") is not None
    import torch

    return torch.cuda.is_available() and standins.are_loaded() == (marker == "standins")


def pytest_runtest_setup(item):
    for marker, reason in _NEEDS.items():
        if item.get_closest_marker(marker) and not _has(marker):
            pytest.skip(reason)


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--through-cuda"):
        from tests.cuda.detour import TALLY

        for outcome, count in TALLY.items():
            terminalreporter.write_line(f"{count} graphs {outcome}")
