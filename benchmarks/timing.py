"""Steps, and races between them. Engines take turns in one process, so noise hits all alike."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import ortgrad
from benchmarks.workloads import LossOutside

Step = Callable[[], object]
ENGINES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "eager": lambda model: model,
    "channels-last": lambda model: model.to(memory_format=torch.channels_last),  # type: ignore[call-overload]
    "ortgrad": lambda model: ortgrad.ORTModule(model, fallback="never"),
    "recompute": lambda model: ortgrad.ORTModule(model, fallback="never", recompute=True),
    "standard": lambda model: ortgrad.ORTModule(model, fallback="never", kernels="standard"),
    "torch.compile": lambda model: torch.compile(model),  # type: ignore[dict-item]
}
TURN_SECONDS = 0.05


def under(engine: str, model: nn.Module) -> nn.Module:
    if isinstance(model, LossOutside):
        return LossOutside(ENGINES[engine](model.model))
    return ENGINES[engine](model)


def adamw(model: nn.Module) -> torch.optim.AdamW:
    """The rate is tiny, so that every engine works on much the same weights throughout."""
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6)


def make_step(
    model: nn.Module,
    batch: tuple[Tensor, ...],
    update: bool = False,
    dtype: torch.dtype = torch.float32,
) -> Step:
    optimizer, parameters = adamw(model), list(model.parameters())
    forward = under_autocast(model, batch, dtype)

    def step() -> None:
        for parameter in parameters:
            parameter.grad = None
        forward(*batch).backward()
        if update:
            optimizer.step()

    return step


def under_autocast(
    function: Callable[..., Tensor], batch: tuple[Tensor, ...], dtype: torch.dtype
) -> Callable[..., Tensor]:
    if dtype == torch.float32:
        return function
    return torch.autocast(batch[0].device.type, dtype)(function)


def seconds(step: Step, device: torch.device) -> float:
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def turn(step: Step, device: torch.device) -> float:
    """The median time of a step, once the previous engine's threads have gone to sleep."""
    seconds(step, device)
    times: list[float] = []
    while sum(times) < TURN_SECONDS or (len(times) < 2 and sum(times) < 10 * TURN_SECONDS):
        times.append(seconds(step, device))
    return statistics.median(times)


def race(
    steps: dict[str, Step], rounds: int, device: torch.device, limit: float = 60
) -> tuple[float, dict[str, float]]:
    """The first engine's time, and each other's speed as a multiple of the first's.

    After `limit` seconds, five rounds are enough.
    """
    for step in steps.values():
        step()
    times: list[dict[str, float]] = []
    deadline = time.perf_counter() + limit
    while len(times) < rounds and (len(times) < 5 or time.perf_counter() < deadline):
        times.append({name: turn(step, device) for name, step in steps.items()})
    first, *others = steps
    ratios = {name: statistics.median(t[first] / t[name] for t in times) for name in others}
    return statistics.median(t[first] for t in times), ratios
