"""Train what export_digits.py wrote, with only onnxruntime, numpy and safetensors."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from safetensors.numpy import load_file, save_file

EPOCHS, BATCH = 10, 64

if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
    sys.exit(f"{__doc__}\nUsage: python train_without_pytorch.py FOLDER")
folder = Path(sys.argv[1])
onnxruntime.set_seed(0)  # For dropout.
train = onnxruntime.InferenceSession(folder / "train.onnx")
evaluate = onnxruntime.InferenceSession(folder / "eval.onnx")
state, data = load_file(folder / "state.safetensors"), load_file(folder / "digits.safetensors")
changing = [output.name.removesuffix(".next") for output in train.get_outputs()[1:]]
random, first_rate = np.random.default_rng(0), float(state["optimizer.lr"])

for epoch in range(EPOCHS):
    state["optimizer.lr"].fill(first_rate * (1 - epoch / EPOCHS))
    order = random.permutation(len(data["labels"]))
    for picks in np.split(order, range(BATCH, len(order), BATCH)):
        batch = {"images": data["images"][picks], "labels": data["labels"][picks]}
        loss, *values = train.run(None, batch | state)
        state.update(zip(changing, values, strict=True))
    print(f"Epoch {epoch + 1}: loss {loss:.4f}")

held_out = {"images": data["test_images"], "labels": data["test_labels"]}
(logits,) = evaluate.run(["logits"], held_out | state)
print(f"Accuracy on held-out images: {np.mean(logits.argmax(1) == held_out['labels']):.1%}")
save_file(state, folder / "trained.safetensors")
