"""Record a release's interface and the files that it writes.

`release/` came from commit 77cec8e. Copy this folder into a checkout of that commit, and run:

    python -m tests.compatibility.write_release tests/compatibility/release
"""

import json
import pickle
import sys
from pathlib import Path

import onnxruntime
import torch
from safetensors.numpy import load_file, save_file

import ortgrad
from tests.compatibility.interface import describe
from tests.compatibility.model import MAX_GRAD_NORM, STEPS, batch, start, train


def write_wrapper(folder):
    net, optimizer = start()
    debug = ortgrad.DebugOptions(ortgrad.LogLevel.ERROR, onnx_prefix="kept")
    wrapper = ortgrad.ORTModule(net, debug, fallback="never", recompute=True)
    train(wrapper, optimizer, range(STEPS))
    torch.save(wrapper, folder / "wrapper.pt")
    checkpoint = {"model": wrapper.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(checkpoint, folder / "checkpoint.pt")


def write_train_step(folder):
    net, optimizer = start()
    step = ortgrad.TrainStep(net, optimizer, max_grad_norm=MAX_GRAD_NORM)
    for number in range(STEPS):
        step(*batch(number))
    (folder / "train_step.pickle").write_bytes(pickle.dumps((step, net)))


def write_training(folder):
    net, optimizer = start()
    ortgrad.export_training(net, batch(0), folder, optimizer=optimizer, max_grad_norm=MAX_GRAD_NORM)
    session = onnxruntime.InferenceSession(folder / "train.onnx")
    changing = [output.name.removesuffix(".next") for output in session.get_outputs()[1:]]
    state = load_file(folder / "state.safetensors")
    for x, labels in map(batch, range(STEPS)):
        _, *values = session.run(None, {"x": x.numpy(), "labels": labels.numpy()} | state)
        state.update(zip(changing, values, strict=True))
    save_file(state, folder / "trained.safetensors")


def write_gradients(folder):
    net = start()[0].eval()
    ortgrad.export_gradients(net, batch(0), folder / "gradients.onnx", wrt=["x", "head.weight"])


def write_interface(folder):
    def section(entries):
        if isinstance(entries, list):
            return json.dumps(entries, indent=0)
        lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        return "{\n" + ",\n".join(lines) + "\n}"

    parts = (f'"{name}": {section(entries)}' for name, entries in describe().items())
    (folder / "interface.json").write_text("{" + ",\n".join(parts) + "}\n")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir(exist_ok=True)
    for write in (write_interface, write_wrapper, write_train_step, write_gradients):
        write(target)
    write_training(target / "training")
