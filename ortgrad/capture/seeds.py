"""The seeds of dropout's masks, from the default generator of the tensor's device."""

from __future__ import annotations

import functools
import threading

import numpy as np
import torch

from ortgrad.ops.dropout import SEED_WORDS

_STEP = 4  # A CUDA generator's offset is a multiple of this.
_TABLE, _ROW = 256, 4  # Seeds in one upload, and the int32 in a row that keeps each aligned.
_advancing = threading.Lock()


def next_seed(device: torch.device) -> torch.Tensor:
    """On a GPU it follows from the generator's state, which the host reads with no launch."""
    if device.type == "cpu":
        return torch.randint(-(2**31), 2**31, [SEED_WORDS], dtype=torch.int32, device=device)
    generator = torch.cuda.default_generators[device.index]
    with _advancing:
        offset = generator.get_offset()
        generator.set_offset(offset + _STEP)
    number, row = divmod(offset // _STEP, _TABLE)
    stream = torch.cuda.current_stream(device).cuda_stream
    return _table(generator.initial_seed(), number, device, stream)[row, :SEED_WORDS]


@functools.lru_cache(16)
def _table(seed: int, number: int, device: torch.device, stream: int) -> torch.Tensor:
    """Each stream has its own, since it may not have arrived for any other."""
    words = np.random.SeedSequence([seed, number]).generate_state(_TABLE * _ROW).view(np.int32)
    with torch.inference_mode(False):  # A later call may save it for backward.
        return torch.from_numpy(words).view(_TABLE, _ROW).to(device, non_blocking=True)
