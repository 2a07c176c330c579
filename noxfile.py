"""`nox` runs lint, types and tests. The other sessions are long, and run by name."""

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_existing_virtualenvs = True

QUIET = {"ORT_DISABLE_TELEMETRY": "1"}
PARALLEL = ["-n", "auto", "--maxprocesses", "4", "--dist", "loadgroup"]


@nox.session
def lint(session: nox.Session) -> None:
    """Style, and the directions in which the package's folders may import."""
    session.install("ruff", "import-linter")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    session.install("-e", ".[cpu,demo]", "mypy")
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    session.install("-e", ".[cpu,test]")
    # Each worker has a core to itself. The tests of threading ask for their own threads.
    session.run("pytest", *PARALLEL, *session.posargs, env=QUIET | {"OMP_NUM_THREADS": "1"})


@nox.session
def sweeps(session: nox.Session) -> None:
    """PyTorch's op_db and module_db, and ONNX's node tests. Rewrites docs/operators.md."""
    session.install("-e", ".[cpu,test]")
    arguments = ["-m", "slow", *PARALLEL, "tests/sweeps", *session.posargs]
    session.run("pytest", *arguments, env=QUIET | {"OMP_NUM_THREADS": "1"})
    session.run("python", "-m", "tests.tables")


@nox.session
def models(session: nox.Session) -> None:
    """Published models from huggingface.co against eager. Rewrites docs/models.md."""
    session.install("-e", ".[cpu,test]")
    arguments = ["-m", "slow", "tests/integration/test_pretrained.py", *session.posargs]
    session.run("pytest", *arguments, env=QUIET)
    session.run("python", "-m", "tests.tables")


@nox.session
def memory(session: nox.Session) -> None:
    """Resident memory over a thousand steps and fifty models."""
    session.install("-e", ".[cpu,test]")
    session.run("pytest", "-m", "slow", "tests/integration/test_leaks.py", env=QUIET)


@nox.session(python="3.11")
def training_kernels(session: nox.Session) -> None:
    """Templates of the training build's own operators, against its forward kernels."""
    session.install("onnxruntime-training-cpu==1.19.2", "onnx", "onnx-shape-inference", "pytest")
    session.install("--no-deps", "-e", ".")
    session.run("pytest", "-m", "slow", "tests/gradients/test_training_kernels.py", env=QUIET)


@nox.session
def benchmark(session: nox.Session) -> None:
    session.install("-e", ".[cpu,demo]")
    session.run("python", "-m", "benchmarks.speed", *session.posargs, env=QUIET)
    session.run("python", "-m", "benchmarks.long_chain", env=QUIET)
