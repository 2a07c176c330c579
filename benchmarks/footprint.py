"""Memory and the first step's time, each in a new process: `python -m benchmarks.footprint`.

It reads Linux's /proc.
"""

import argparse
import ctypes
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

from benchmarks.catalogue import ALL, check_names
from benchmarks.timing import ENGINES, make_step, turn, under
from benchmarks.workloads import Classifier

CPU = torch.device("cpu")


def resident(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) / 1024


def saved_mebibytes(model: nn.Module, batch: tuple[Tensor, ...]) -> float:
    """What a forward pass keeps for the backward pass, weights aside."""
    sizes = {}

    def note(x: Tensor) -> Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(*batch)
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights) / 2**20


def memory(name: str, engine: str) -> dict[str, float]:
    """The most that four steps add to a process that has loaded its libraries and the model."""
    tiny = Classifier(nn.Conv1d(1, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(2, 2))
    make_step(under(engine, tiny), (torch.ones(1, 1, 1), torch.zeros(1).long()))()
    model, batch = ALL[name]()
    model = under(engine, model)
    step = make_step(model, batch)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident("VmRSS")
    for _ in range(4):
        step()
    grown = resident("VmHWM") - before
    return {"peak": grown, "ms": turn(step, CPU) * 1e3, "saved": saved_mebibytes(model, batch)}


def first_step(name: str, engine: str) -> dict[str, float]:
    """From wrapping the model, with the imports that it brings, to the first gradients."""
    model, batch = ALL[name]()
    start = time.perf_counter()
    under(engine, model)(*batch).backward()
    return {"seconds": time.perf_counter() - start}


MEASURES = {"memory": memory, "first-step": first_step}


def apart(measure: str, name: str, engine: str, caches: str) -> dict[str, float]:
    folders = {
        "ORTMODULE_CACHE_DIR": f"{caches}/ours",
        "TORCHINDUCTOR_CACHE_DIR": f"{caches}/theirs",
    }
    command = [sys.executable, "-m", "benchmarks.footprint", measure, name, "--engine", engine]
    env = {**os.environ, **folders, "TMPDIR": caches, "ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("workloads", nargs="*", default=["gpt", "resnet", "distilbert"])
    parser.add_argument("--engine", choices=ENGINES, help="measure this one alone, in this process")
    args = parser.parse_args()
    check_names(parser, args.workloads)
    if args.engine:
        print(json.dumps(MEASURES[args.measure](args.workloads[0], args.engine)))
        return
    if args.measure == "memory":
        engines, runs = ["eager", "ortgrad", "recompute"], 1
        table = Table("workload", "engine", "peak MiB", "step ms", "saved MiB")
    else:
        engines, runs = ["ortgrad", "torch.compile"], 2
        table = Table("workload", "engine", "seconds, cache empty", "seconds, cache full")
    for name in args.workloads:
        for engine in engines:
            with tempfile.TemporaryDirectory() as caches:
                results = [apart(args.measure, name, engine, caches) for _ in range(runs)]
            table.add_row(
                name, engine, *(f"{x:.1f}" for result in results for x in result.values())
            )
    Console().print(table)


if __name__ == "__main__":
    main()
