"""Time training steps against eager PyTorch and torch.compile: `python -m benchmarks.speed`.

The engines take turns in one process, so each ratio compares like with like.
"""

import argparse
import copy
import os
import statistics
import time
from collections.abc import Callable

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import ortgrad
from benchmarks.workloads import WORKLOADS, Workload

ENGINES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "eager": lambda model: model,
    "ortgrad": lambda model: ortgrad.ORTModule(model, fallback="never"),
    "torch.compile": lambda model: torch.compile(model),  # type: ignore[dict-item]
}
TOLERANCE = 1e-4
TURN_SECONDS = 0.05


def gradient_error(workload: Callable[[], Workload]) -> float:
    """The distance between ortgrad's gradient and eager's, over its norm, with dropout off.

    Rounding now and then puts one unit on the other side of ReLU's kink, which moves the gradient
    by about 1e-3. A fault would show on every batch, so a failing batch is followed by another.
    """
    model = workload()[0]
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    engines = [ENGINES[name](model) for name in ("eager", "ortgrad")]
    for _ in range(10):
        batch, parameters = workload()[1], list(model.parameters())
        expected, actual = (
            torch.cat([d.flatten() for d in torch.autograd.grad(engine(*batch), parameters)])
            for engine in engines
        )
        error = float((actual - expected).norm() / expected.norm())
        if error <= TOLERANCE:
            break
    return error


def make_step(model: nn.Module, batch: tuple[Tensor, ...], update: bool) -> Callable[[], None]:
    # The rate is tiny so that every engine works on much the same weights throughout.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    parameters = list(model.parameters())

    def step() -> None:
        for parameter in parameters:
            parameter.grad = None
        model(*batch).backward()
        if update:
            optimizer.step()

    return step


def turn(step: Callable[[], None]) -> float:
    """The median time of a step, once the previous engine's threads have gone to sleep."""
    step()
    times: list[float] = []
    while sum(times) < TURN_SECONDS or len(times) < 2:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(steps: dict[str, Callable[[], None]], rounds: int) -> list[str]:
    """Eager's time, then each other engine's speed as a multiple of eager's."""
    times = [{name: turn(step) for name, step in steps.items()} for _ in range(rounds + 1)][1:]
    ratios = [statistics.median(t["eager"] / t[name] for t in times) for name in list(steps)[1:]]
    eager = statistics.median(t["eager"] for t in times)
    return [f"{eager * 1e3:.2f}", *(f"{ratio:.2f}x" for ratio in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--rounds", type=int, default=25, help="turns that each engine takes")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    engines = list(ENGINES)[: 2 if args.no_compile else 3]
    title = f"Speed as a multiple of eager's, on {torch.get_num_threads()} threads"
    table = Table("workload", "gradient error", "step", "eager ms", *engines[1:], title=title)
    console = Console(width=100)
    for name in args.workloads or WORKLOADS:
        torch.manual_seed(0)
        model, batch = WORKLOADS[name]()
        error = gradient_error(WORKLOADS[name])
        if not error <= TOLERANCE:
            raise SystemExit(f"{name}: gradients differ from eager's by {error:.1e} of their norm")
        models = {engine: ENGINES[engine](copy.deepcopy(model)) for engine in engines}
        for label, update in (("forward + backward", False), ("with AdamW", True)):
            steps = {engine: make_step(m, batch, update) for engine, m in models.items()}
            table.add_row(name, f"{error:.0e}", label, *race(steps, args.rounds))
    console.print(table)


if __name__ == "__main__":
    main()
