"""`nox` runs lint, types and tests. The other sessions are long or need more, and run by name."""

import platform
import shutil
import sys

import nox

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_existing_virtualenvs = True

QUIET = {"ORT_DISABLE_TELEMETRY": "1"}
PARALLEL = ["-n", "auto", "--maxprocesses", "4", "--dist", "loadgroup"]
# Each worker has a core to itself. The tests of threading ask for their own threads.
WORKERS = QUIET | {"OMP_NUM_THREADS": "1"}
GRADIENT_TESTS = ["tests/gradients", "tests/capture", "tests/module/test_mixed_precision.py"]
# Those that Triton's interpreter gets through in minutes.
TRITON_TESTS = [f"tests/capture/test_{name}.py" for name in ("indexing", "norms", "reductions")]
ENGINE_TESTS = [*GRADIENT_TESTS[:2], "tests/module", "tests/passes", "tests/runtime"]
TRITON = "triton==3.7.*"  # As the CUDA build of torch 2.13 asks.
PROJECT = nox.project.load_toml("pyproject.toml")["project"]


def oldest(package: str) -> str:
    """The lowest release that pyproject.toml admits."""
    extras = PROJECT["optional-dependencies"]
    declared = [*PROJECT["dependencies"], *extras["cpu"], *extras["gpu"]]
    floor = next(entry for entry in declared if entry.startswith(f"{package}>="))
    return floor.replace(">=", "==")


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
    session.install("-e", ".[cpu,test,webgpu]")
    session.run("pytest", *PARALLEL, *session.posargs, env=WORKERS)


@nox.session
def cases(session: nox.Session) -> None:
    """Every case of the tests that `tests` only samples."""
    session.install("-e", ".[cpu,test]")
    session.run("pytest", "-m", "ordinary", *PARALLEL, *session.posargs, env=WORKERS)


@nox.session
def sweeps(session: nox.Session) -> None:
    """PyTorch's op_db and module_db, and ONNX's node tests. Rewrites docs/operators.md."""
    session.install("-e", ".[cpu,test]")
    arguments = ["-m", "slow", *PARALLEL, "tests/sweeps", "tests/test_private_names.py"]
    arguments += ["tests/capture", "tests/passes", "tests/module/test_signal_models.py"]
    arguments += session.posargs
    session.run("pytest", *arguments, env=WORKERS)
    session.run("python", "-m", "tests.tables")


@nox.session
def programs(session: nox.Session) -> None:
    """Random programs against eager: a thousand wrapped, and 300 as files."""
    session.install("-e", ".[cpu,test]")
    arguments = ["-m", "slow", *PARALLEL, "tests/programs", *session.posargs]
    session.run("pytest", *arguments, env=WORKERS)


@nox.session
def kernels(session: nox.Session) -> None:
    """Every generated kernel in each type and vector width, with static and varying sizes."""
    session.install("-e", ".[cpu,test]")
    session.run("pytest", "-m", "", *PARALLEL, "tests/kernels", *session.posargs, env=WORKERS)


@nox.session
def models(session: nox.Session) -> None:
    """Published models, and tiny ones of more kinds, against eager. Rewrites docs/models.md."""
    session.install("-e", ".[cpu,test]")
    arguments = ["-m", "slow", "tests/integration/test_pretrained.py"]
    arguments += ["tests/integration/test_architectures.py", *session.posargs]
    session.run("pytest", *arguments, env=QUIET)
    session.run("python", "-m", "tests.tables")


@nox.session
def files(session: nox.Session) -> None:
    """Exported files: training in a bare venv, MiniLM, Grad-CAM, and a model of over 2 GB."""
    session.install("-e", ".[cpu,test]", "pillow", "skl2onnx")
    paths = ["tests/examples/test_digits.py", "tests/integration/test_published_files.py"]
    session.run("pytest", "-m", "slow", "-s", *paths, "tests/cli", "tests/export", env=QUIET)
    session.run("pytest", "-m", "slow", "tests/training", "tests/compatibility", env=QUIET)


@nox.session
def lora(session: nox.Session) -> None:
    """Quantised MiniLM's gradients and training, and the recipe of docs/lora.md on SmolLM2."""
    session.install("-e", ".[cpu,test]", "onnxruntime-genai")
    paths = ["tests/integration/test_published_forms.py", "tests/integration/test_lora_recipe.py"]
    paths += ["tests/gradients/test_straight_through.py", "tests/export/test_lora.py"]
    paths += ["tests/passes/test_unpacking.py"]
    session.run("pytest", "-m", "slow", "-s", *paths, *session.posargs, env=QUIET)


@nox.session
def published(session: nox.Session) -> None:
    """Fused operators, and training on shipped files: MiniLM, Silero, PP-OCR, Magika, SmolLM2."""
    session.install("-e", ".[cpu,test]", "onnxruntime-genai", "pillow", "skl2onnx")
    paths = ["tests/integration/test_shipped_models.py", "tests/export/test_scikit_learn.py"]
    paths += ["tests/integration/test_published_forms.py"]
    paths += ["tests/gradients/test_fused_attention.py", "tests/gradients/test_fused_layers.py"]
    session.run("pytest", "-m", "slow", "-s", *paths, *session.posargs, env=QUIET)


@nox.session(reuse_venv=False)
def no_torch(session: nox.Session) -> None:
    """Every command on an ONNX file, in a new venv that has only the [onnx] extra."""
    session.install(".[onnx]", "pytest")
    session.run("python", "-c", "import importlib.util as u; assert not u.find_spec('torch')")
    session.run("pytest", "-m", "", "tests/cli/test_without_torch.py", env=QUIET)


@nox.session
def optimizers(session: nox.Session) -> None:
    """50 steps of every traced optimizer, in TrainStep and in files, and the long loops."""
    session.install("-e", ".[cpu,test]")
    paths = ["tests/optim", "tests/module/test_train_loop.py"]
    session.run("pytest", "-m", "", *PARALLEL, *paths, *session.posargs, env=WORKERS)


@nox.session
def webgpu(session: nox.Session) -> None:
    """Training on WebGPU: on a GPU, or on the driver that SWIFTSHADER names."""
    session.install("-e", ".[cpu,test,webgpu]")
    present = "from tests.webgpu import driver; driver.require()"
    session.run("python", "-c", present, env=QUIET)  # The tests would only skip.
    session.run("pytest", "-m", "", "-s", "tests/webgpu", *session.posargs, env=QUIET)


@nox.session
def browser(session: nox.Session) -> None:
    """Train examples/browser in headless Chromium, on the CPU and WebGPU. It needs npm too."""
    session.install("-e", ".[cpu,demo]", "playwright", "pytest")
    session.run("pytest", "-m", "slow", "-s", "tests/examples/test_browser.py", env=QUIET)


@nox.session
def memory(session: nox.Session) -> None:
    """Resident memory over a thousand steps and fifty models."""
    session.install("-e", ".[cpu,test]")
    session.run("pytest", "-m", "slow", "tests/integration/test_leaks.py", env=QUIET)


def on_standins(session: nox.Session, *packages: str) -> dict[str, str]:
    """Install the CUDA builds of PyTorch and ONNX Runtime, with stand-ins for NVIDIA's wheels."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("gcc"):
        session.skip("The stand-ins need Linux on x86-64, and gcc.")
    for_torch = ["filelock", "fsspec", "jinja2", "networkx", "setuptools"]
    tools = ["onnxruntime-gpu", "pytest-xdist", TRITON]
    session.install(*PROJECT["dependencies"], *for_torch, *tools, *packages)
    session.install("--no-deps", "--no-compile", "torch===2.13.0", "-e", ".")  # Not 2.13.0+cpu.
    folder = str((session.cache_dir / "standins").resolve())
    session.run("python", "-m", "tests.cuda.standins", folder)
    return WORKERS | {"LD_LIBRARY_PATH": folder}


@nox.session
def cuda_steps(session: nox.Session) -> None:
    """The quick part of `cuda` and of `triton`."""
    chosen = ["-m", "(standins or triton) and not slow", "tests/cuda", "tests/kernels"]
    session.run("pytest", *PARALLEL, *chosen, *session.posargs, env=on_standins(session))


@nox.session
def cuda(session: nox.Session) -> None:
    """The CUDA path on stand-in libraries, with no GPU: also DistilBERT and every template."""
    env = on_standins(session, "expecttest", "hypothesis", "transformers")
    session.run("pytest", *PARALLEL, "-m", "standins", "tests/cuda", env=env)
    session.run("pytest", *PARALLEL, "--through-cuda", *GRADIENT_TESTS, env=env)
    session.run("pytest", *PARALLEL, "--through-cuda", "--with-triton", *TRITON_TESTS, env=env)


@nox.session
def triton(session: nox.Session) -> None:
    """Every Triton kernel in the interpreter, and compiled for sm_80 and sm_90. It needs no GPU."""
    session.install("-e", ".[cpu,test]", TRITON)
    chosen = ["-m", "triton", "--compile-for", "80,90", "tests/cuda", "tests/kernels"]
    session.run("pytest", *PARALLEL, *chosen, *session.posargs, env=WORKERS)
    session.run("pytest", *PARALLEL, "-m", "not triton", "tests/cuda/test_library.py", env=WORKERS)


@nox.session(python="3.11")
@nox.parametrize(
    "release",
    [oldest("onnxruntime-gpu"), *(f"onnxruntime-gpu==1.{n}.*" for n in (24, 25, 26, 27))],
    ids=["oldest", "1.24", "1.25", "1.26", "1.27"],
)
def cuda_versions(session: nox.Session, release: str) -> None:
    """The workloads on the stand-ins with older ONNX Runtimes. Up to 1.26 they are for CUDA 12."""
    paths = [f"tests/cuda/test_{name}.py" for name in ("flags", "memory", "session", "steps")]
    chosen = ["-m", "standins", "-k", "not distilbert and not types_under", *paths]
    session.run("pytest", *PARALLEL, *chosen, *session.posargs, env=on_standins(session, release))


@nox.session
def gpu(session: nox.Session) -> None:
    """On a real GPU: the Triton kernels, whole models, and the gradient tests with and without."""
    absent = "There is no NVIDIA GPU here, so nothing was tested. `nox -s cuda` needs none."
    if not shutil.which("nvidia-smi"):
        session.error(absent)
    session.install("-e", ".[gpu,test]")
    sees = "import torch; print(torch.cuda.is_available())"
    if not session.run("python", "-c", sees, silent=True).strip().endswith("True"):
        session.error(f"PyTorch cannot use CUDA. {absent}")
    session.run("python", "-m", "benchmarks.triton_kernels", "--no-compile", env=QUIET)
    session.run("pytest", "-m", "gpu", "tests/cuda", *session.posargs, env=QUIET)
    for kernels in (["--with-triton"], []):
        arguments = ["--through-cuda", *kernels, *GRADIENT_TESTS, *session.posargs]
        session.run("pytest", *arguments, env=QUIET)


@nox.session(python="3.11")
def training(session: nox.Session) -> None:
    """The gradient tests on onnxruntime-training, and its fused kernels in the backward graph."""
    session.install("-e", ".[test]", "onnxruntime-training-cpu==1.19.2")
    session.run("pytest", *PARALLEL, *(session.posargs or ENGINE_TESTS), env=WORKERS)
    session.run("pytest", "-m", "slow", "tests/gradients/test_training_kernels.py", env=QUIET)
    session.run("python", "-m", "benchmarks.fused_kernels", env=QUIET)


@nox.session(python="3.11")
@nox.parametrize(
    "edge",
    [oldest("torch"), "torch", oldest("onnxruntime")],
    ids=["oldest-torch", "newest-torch", "oldest-onnxruntime"],
)
def versions(session: nox.Session, edge: str) -> None:
    """The engine's tests at each edge of the declared versions."""
    session.install("--upgrade", edge)
    session.install("-e", ".[cpu,test]")
    session.run("pytest", *PARALLEL, *(session.posargs or ENGINE_TESTS), env=WORKERS)


@nox.session
def docs(session: nox.Session) -> None:
    """The manual's samples, and the site in site/."""
    session.install("-e", ".[cpu,test,docs]")
    session.run("pytest", "-m", "", "tests/test_docs.py", env=QUIET)
    arguments = ["-qWE", "-c", "docs", "-d", session.create_tmp(), ".", "site"]
    session.run("sphinx-build", *arguments, env=QUIET)


@nox.session
def notebooks(session: nox.Session) -> None:
    """Execute examples/. With `-- --store`, keep the new outputs."""
    session.install("-e", ".[cpu,notebooks]")
    session.run("python", "-m", "tests.notebooks", *session.posargs, env=QUIET)


@nox.session
def benchmark(session: nox.Session) -> None:
    """Speed, memory and first steps, beside eager and torch.compile. It wants a quiet machine."""
    session.install("-e", ".[cpu]", "matplotlib", "peft", "transformers")
    session.run("python", "-m", "benchmarks.speed", *session.posargs, env=QUIET)
    for measure in ("memory", "first-step"):
        session.run("python", "-m", "benchmarks.footprint", measure, env=QUIET)
    for script in ("trainer", "long_chain", "folders"):
        session.run("python", "-m", f"benchmarks.{script}", env=QUIET)
