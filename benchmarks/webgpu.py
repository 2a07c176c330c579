"""Time `Trainer` on WebGPU beside the CPU: `python -m benchmarks.webgpu`.

A step is forward, backward and AdamW, with the batch's upload and the wait for the loss. Dropout is
off, so that the losses can be compared.
"""

import argparse
import functools
import inspect
import platform
import tempfile

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import ortgrad
from benchmarks.speed import turn_dropout_off
from benchmarks.timing import race
from benchmarks.workloads import WORKLOADS
from ortgrad.runtime import webgpu

DEFAULTS = ["mlp_wide", "gpt", "resnet", "pointnet"]


def measure(name: str, steps: int, rounds: int) -> list[str]:
    torch.manual_seed(0)
    model, example = WORKLOADS[name]()
    turn_dropout_off(model)
    names = inspect.signature(model.forward).parameters
    batch = {key: x.numpy() for key, x in zip(names, example, strict=True)}
    with tempfile.TemporaryDirectory() as folder:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        ortgrad.export_training(model, example, folder, optimizer=optimizer)
        trainers = {device: ortgrad.Trainer(folder, device) for device in ("cpu", "webgpu")}
    expected, found = ([t.step(batch) for _ in range(steps)] for t in trainers.values())
    error = np.abs(np.divide(found, expected) - 1).max()
    turns = {device: functools.partial(t.step, batch) for device, t in trainers.items()}
    seconds, speeds = race(turns, rounds, torch.device("cpu"))  # type: ignore[arg-type]
    speed = speeds["webgpu"]
    return [f"{1e3 * seconds:.1f}", f"{1e3 * seconds / speed:.1f}", f"{speed:.3g}x", f"{error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=DEFAULTS, help=", ".join(WORKLOADS))
    parser.add_argument("--steps", type=int, default=20, help="how many losses to compare")
    parser.add_argument("--rounds", type=int, default=9, help="how many turns to time")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    try:
        hardware = webgpu.adapter().device
    except ortgrad.OrtgradError as error:
        parser.exit(1, f"{error}\n")
    gpu = " ".join([hardware.vendor, *hardware.metadata.values()])
    gpu = gpu if hardware.type.name == "GPU" else "a software driver, not a GPU"
    columns = "workload", "CPU, ms", "WebGPU, ms", "speed", "losses differ by"
    table = Table(*columns, title=f"{platform.machine()} CPU, and WebGPU on {gpu}")
    for name in options.workloads:
        table.add_row(name, *measure(name, options.steps, options.rounds))
    Console().print(table)


if __name__ == "__main__":
    main()
