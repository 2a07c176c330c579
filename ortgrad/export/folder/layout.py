"""The file names, tensor names and format numbers of a training folder."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx_ir import Value

from ortgrad.errors import OrtgradError

State = dict[str, np.ndarray]

TRAIN, EVAL, STATE_FILE, FROZEN = "train.onnx", "eval.onnx", "state.safetensors", "frozen.data"
FORMAT = "ortgrad.format"
# Format 2 adds float32 master weights, a loss scale, accumulation and the file `FROZEN`.
FORMATS = ("1", "2")

NEXT = ".next"  # The suffix of an output that holds the new value of an input.
OPTIMIZER = "optimizer."  # The prefix of every name in the state that is not the model's.
STEP, RATE = f"{OPTIMIZER}step", f"{OPTIMIZER}lr"
LAG = "lag"  # How many steps a weight is behind the weight with the most.
LOSS_SCALE, GOOD_BATCHES = f"{OPTIMIZER}loss_scale", f"{OPTIMIZER}good_batches"
ACCUMULATE, ACCUMULATED = f"{OPTIMIZER}accumulate", f"{OPTIMIZER}accumulated"
GRADIENT_SUM = ".gradient_sum"
# These name inner values of `TRAIN`: each weight's gradient, and whether this run updates. The
# update reads nothing else that depends on the batch.
GRADIENT, UPDATES = ".gradient", f"{OPTIMIZER}updates"

ROLE = "ortgrad.role"  # The metadata key that says what an input is for.
STATE_ROLE = "state"
TOKENS, MASK, NEXT_TOKENS = "tokens", "mask", "next tokens"  # Roles of a language model's inputs.

TARGET = "target"  # The input that a built-in loss adds.
IGNORED = -100  # A label that cross-entropy leaves out, as in PyTorch.


def rate_name(group: int, groups: int) -> str:
    return RATE + (f".{group}" if groups > 1 else "")


def role(value: Value) -> str | None:
    return value.metadata_props.get(ROLE)


def check_format(metadata: Mapping[str, str], subject: object) -> None:
    if (number := metadata.get(FORMAT, FORMATS[0])) not in FORMATS:
        raise OrtgradError(
            f"{subject} is in format {number}, but this ortgrad reads only formats "
            f"{' and '.join(FORMATS)}. A newer release wrote it: upgrade ortgrad."
        )
