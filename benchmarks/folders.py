"""`Trainer`'s whole step of AdamW beside the documented host loop, on the same exported folder.

python -m benchmarks.folders [WORKLOAD ...]
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from safetensors.numpy import load_file

import ortgrad
from benchmarks.timing import Step, adamw, race
from benchmarks.workloads import WORKLOADS


def host_step(folder: Path, batch: dict[str, np.ndarray]) -> Step:
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Engines take turns.
    train = onnxruntime.InferenceSession(folder / "train.onnx", options)
    state = load_file(folder / "state.safetensors")
    changing = [output.name.removesuffix(".next") for output in train.get_outputs()[1:]]
    return lambda: state.update(zip(changing, train.run(None, batch | state)[1:], strict=True))


def measure(name: str, folder: Path) -> str:
    model, args = WORKLOADS[name]()
    ortgrad.export_training(model, args, folder, optimizer=adamw(model))
    standard = ortgrad.Trainer(folder, kernels="standard")
    began = time.perf_counter()
    generated = ortgrad.Trainer(folder)
    opening = time.perf_counter() - began
    batch = dict(zip(standard.inputs, (x.numpy() for x in args), strict=True))
    steps = {"host": host_step(folder, batch)}
    steps |= {
        "standard": partial(standard.step, batch),
        "generated": partial(generated.step, batch),
    }
    seconds, speeds = race(steps, 9, torch.device("cpu"), limit=10)
    cells = f"{seconds * 1e3:.1f} ms", *(f"{x:.2f}" for x in speeds.values()), f"{opening:.0f} s"
    return f"| {' | '.join([name, *cells])} |"


if __name__ == "__main__":
    print("| workload | host loop | standard | generated | to generate |")
    for workload in sys.argv[1:] or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(workload, Path(scratch)), flush=True)
