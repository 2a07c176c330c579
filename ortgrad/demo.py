"""Train a small CNN on handwritten digits, wholly in ONNX Runtime: `python -m ortgrad.demo`."""

from __future__ import annotations

import argparse
import os

import ortgrad
from ortgrad.errors import needs_torch

with needs_torch("The demo"):
    import torch
    from torch import Tensor, nn

BATCH = 64


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(),
        nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.25), nn.Linear(64 * 4 * 4, 10),
    )  # fmt: skip


def load_data() -> list[Tensor]:
    """Training images, held-out images, and the labels of each."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    parts = train_test_split(images, digits.target, stratify=digits.target, random_state=0)
    return [torch.from_numpy(part) for part in parts]


def train(epochs: int, device: str) -> float:
    """Train the model, and return its accuracy on held-out images."""
    from rich.progress import track

    torch.manual_seed(0)
    images, test_images, labels, test_labels = (part.to(device) for part in load_data())

    model = ortgrad.ORTModule(make_model().to(device), fallback="never")  # The one added line.

    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(images)).split(BATCH)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in track(batches, "Training on ONNX Runtime"):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    model.eval()
    with torch.no_grad():
        return (model(test_images).argmax(1) == test_labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m ortgrad.demo", description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", default="cpu", help='"cuda" needs the [gpu] extra')
    args = parser.parse_args()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        accuracy = train(args.epochs, args.device)
    except ModuleNotFoundError as error:
        raise SystemExit(
            f"{error}. Run `pip install rich scikit-learn` (the [demo] extra)."
        ) from None
    except ortgrad.OrtgradError as error:
        raise SystemExit(str(error)) from None
    print(f"Accuracy on held-out images: {accuracy:.1%}")


if __name__ == "__main__":
    main()
