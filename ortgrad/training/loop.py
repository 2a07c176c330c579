"""The epochs and steps of `ortgrad train`, which can stop and resume at any step."""

from __future__ import annotations

import functools
import json
import math
from pathlib import Path

import numpy as np

from ortgrad.errors import OrtgradError
from ortgrad.export.folder.state_files import digest, read_metadata
from ortgrad.training.data import Examples
from ortgrad.training.trainer import Trainer, discard_accumulated

_POSITION, _SETTINGS = "ortgrad.position", "ortgrad.settings"  # Keys of a checkpoint's metadata.


class Loop:
    """Steps through the examples. The seed and the position determine every batch.

    An epoch ends with an update, even if it has fewer batches left than `accumulate`.
    """

    def __init__(self, trainer: Trainer, examples: Examples, seed: int, shuffle: bool) -> None:
        self.trainer, self.examples, self._seed, self._shuffle = trainer, examples, seed, shuffle
        self.accumulate = trainer.batches_per_step
        self.steps_per_epoch = -(-examples.batches // self.accumulate)
        self.position = 0  # The number of steps so far, including skipped ones.
        self._settings = {
            "--data": digest(examples.arrays),
            "--batch-size": examples.size,
            "--accumulate": self.accumulate,
            "--seed": seed,
            "--shuffle": shuffle,
        }
        self._order = functools.lru_cache(1)(self._order_of)

    def step(self) -> list[float]:
        """Take the next step, and return the loss of each of its batches."""
        epoch, done = divmod(self.position, self.steps_per_epoch)
        first, size = done * self.accumulate, self.examples.size
        numbers = range(first, min(first + self.accumulate, self.examples.batches))
        *earlier, last = (self._order(epoch)[i * size : (i + 1) * size] for i in numbers)
        try:
            losses = [self.trainer.accumulate(self.examples.batch(rows)) for rows in earlier]
            losses.append(self.trainer.step(self.examples.batch(last), wait=False))
        except OrtgradError:
            # A resumed run repeats the whole step, and would count its first batches twice.
            discard_accumulated(self.trainer)
            raise
        self.position += 1
        return losses

    def save(self, path: Path) -> None:
        metadata = {_POSITION: str(self.position), _SETTINGS: json.dumps(self._settings)}
        self.trainer.save(path, metadata=metadata)

    def resume(self, path: Path) -> None:
        metadata = read_metadata(path)
        remedy = "To start a new run from its state, give it as --state."
        try:
            position, settings = int(metadata[_POSITION]), dict(json.loads(metadata[_SETTINGS]))
        except (KeyError, TypeError, ValueError):
            raise OrtgradError(f"`ortgrad train` did not write {path}. {remedy}") from None
        if changed := [key for key, x in self._settings.items() if settings.get(key) != x]:
            raise OrtgradError(
                f"{path} is from a run with another {' and '.join(changed)}. {remedy}"
            )
        self.trainer.load(path)
        self.position = position

    def _order_of(self, epoch: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self.examples.count)
        return np.random.default_rng([self._seed, epoch]).permutation(self.examples.count)


def mean_loss(trainer: Trainer, examples: Examples) -> float:
    """The loss in evaluation mode, with each batch weighted by its examples or its labels."""
    total = weight = 0.0
    for batch in examples.in_order():
        if count := examples.spec.terms(batch):
            total += count * float(trainer.evaluate(batch, "loss")["loss"])
            weight += count
    return total / weight if weight else math.nan
