"""Write the training files of a small CNN, and the digits to train it on, into a folder."""

import sys
from pathlib import Path

import onnx
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import ortgrad
from ortgrad.demo import load_data, make_model


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = make_model()

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.net(images)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def main(folder: Path) -> None:
    torch.manual_seed(0)
    data = dict(zip(("images", "test_images", "labels", "test_labels"), load_data(), strict=True))
    model = Digits()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    batch = data["images"][:64], data["labels"][:64]
    ortgrad.export_training(model, batch, folder, optimizer=optimizer)
    for name in ("train", "eval"):  # For the browser example.
        adapted = ortgrad.for_webgpu(onnx.load(folder / f"{name}.onnx"))
        onnx.save(adapted, folder / f"{name}.webgpu.onnx")
    save_file(data, folder / "digits.safetensors")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(f"{__doc__}\nUsage: python export_digits.py FOLDER")
    main(Path(sys.argv[1]))
