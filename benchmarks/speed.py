"""Time training steps against eager PyTorch and torch.compile: `python -m benchmarks.speed`."""

import argparse
import copy
import functools
import json
import os
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import ortgrad
from benchmarks.catalogue import ALL, DEFAULTS, check_names
from benchmarks.peak import fma_peak
from benchmarks.timing import adamw, make_step, race, turn, under, under_autocast
from ortgrad.capture.complexes import as_pairs

TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def placed(name: str, device: torch.device) -> tuple[nn.Module, tuple[Tensor, ...]]:
    model, batch = ALL[name]()
    return model.to(device), tuple(x.to(device) for x in batch)


def turn_dropout_off(model: nn.Module) -> None:
    """Attention layers may keep their rate as a number, and pass it to a function."""
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        for name, value in vars(layer).items():
            if "dropout" in name and isinstance(value, float):
                setattr(layer, name, 0.0)


def gradient(model: nn.Module, batch: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
    parameters = [p for p in model.parameters() if p.requires_grad]
    loss = under_autocast(model, batch, dtype)(*batch)
    return torch.cat(
        [as_pairs(d).flatten() for d in torch.autograd.grad(loss, parameters)]
    ).double()


def distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def checked_error(name: str, device: torch.device, dtype: torch.dtype) -> float:
    """The distance between ortgrad's gradient and eager's, over its norm, with dropout off.

    Rounding now and then puts a unit on the other side of ReLU's kink, which moves the gradient by
    1e-3 or more. A fault would show on every batch, so a failing batch is followed by another. In a
    deep network every batch has such units, and float64 shows how far they move eager's own.
    """
    model, batch = placed(name, device)
    turn_dropout_off(model)
    wrapped = under("ortgrad", model)
    for _ in range(10):
        expected, actual = gradient(model, batch, dtype), gradient(wrapped, batch, dtype)
        error = distance(actual, expected)
        if error <= TOLERANCE[dtype]:
            return error
        wide = tuple(x.double() if x.is_floating_point() else x for x in batch)
        truth = gradient(copy.deepcopy(model).double(), wide, torch.float32)
        if distance(actual, truth) < 2 * distance(expected, truth):
            return error
        batch = placed(name, device)[1]
    raise SystemExit(f"{name}: gradients differ from eager's by {error:.1e} of their norm")


def products(model: nn.Module, batch: tuple[Tensor, ...]) -> int:
    """The operations in a step's products and convolutions. Fused kernels would hide theirs."""
    fused = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    torch.backends.mkldnn.enabled = torch.backends.cudnn.enabled = False
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        copy.deepcopy(model)(*batch).backward()
    torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled = fused
    return counter.get_total_flops()


def peak(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second: the cores' limit, or a GPU's best in a large product."""
    if device.type == "cpu":
        return fma_peak()
    size = 8192
    x = torch.randn(size, size, device=device)
    layer = nn.Linear(size, size, bias=False, device=device).requires_grad_(False)
    calls = [under_autocast(under(key, layer), (x,), dtype) for key in ("eager", "ortgrad")]
    best = min(turn(functools.partial(call, x), device) for call in calls for _ in range(5))
    return 2 * size**3 / best


def measure(name: str, engines: list[str], args: argparse.Namespace) -> dict[str, Any]:
    device, dtype = torch.device(args.device), getattr(torch, args.dtype)
    torch.manual_seed(0)
    error = checked_error(name, device, dtype)
    model, batch = placed(name, device)
    models = {engine: under(engine, copy.deepcopy(model)) for engine in engines}
    result: dict[str, Any] = {"error": error, "products": products(model, batch)}
    for label, update in (("forward + backward", False), ("with AdamW", True)):
        steps = {engine: make_step(m, batch, update, dtype) for engine, m in models.items()}
        if update:
            whole = under_autocast(ortgrad.TrainStep(model, adamw(model)), batch, dtype)
            steps["TrainStep"] = functools.partial(whole, *batch)
        result[label] = race(steps, args.rounds, device)
    return result


def show(results: dict[str, Any], engines: list[str], top: float, device: str) -> None:
    where = f"{torch.get_num_threads()} threads" if device == "cpu" else device
    table = Table(
        *("workload", "error", "step", "eager ms", *engines, "share of peak"),
        title=f"Speed as a multiple of eager's, on {where}. The peak is {top / 1e9:.0f} GFLOP/s",
    )
    for name, result in results.items():
        for label in ("forward + backward", "with AdamW"):
            eager, ratios = result[label]
            cells = [f"{ratios[engine]:.2f}" if engine in ratios else "" for engine in engines]
            share = f"{result['products'] * ratios['ortgrad'] / eager / top:.0%}"
            table.add_row(
                name, f"{result['error']:.0e}", label, f"{eager * 1e3:.2f}", *cells, share
            )
    Console(width=120).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(ALL)}")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=25, help="turns that each engine takes")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--recompute", action="store_true", help="also time recompute=True")
    parser.add_argument("--standard", action="store_true", help='also time kernels="standard"')
    parser.add_argument("--channels-last", action="store_true", help="also time eager that way")
    parser.add_argument("--json", type=Path, help="write the figures here, for benchmarks.plot")
    args = parser.parse_args()
    check_names(parser, args.workloads)
    device = torch.device(args.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    engines = [
        "ortgrad",
        *["recompute"] * args.recompute,
        *["standard"] * args.standard,
        *["channels-last"] * args.channels_last,
        *["torch.compile"] * (not args.no_compile),
    ]
    names = args.workloads or DEFAULTS[device.type]
    results = {name: measure(name, ["eager", *engines], args) for name in names}
    show(results, [*engines, "TrainStep"], peak(device, getattr(torch, args.dtype)), args.device)
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
