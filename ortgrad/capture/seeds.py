"""The seeds of dropout's masks, from the default generator of the tensor's device."""

from __future__ import annotations

import functools
import threading

import numpy as np
import torch

from ortgrad.ops.dropout import SEED_WORDS

_STEP = 4  # A CUDA generator's offset is a multiple of this.
# Seeds per upload to the GPU, and int32 words per seed with padding for alignment.
_TABLE, _ROW = 256, 4
seeding = threading.RLock()  # Held while we read or replace a generator's state.


def next_seed(device: torch.device) -> torch.Tensor:
    """The next seed. On a GPU it is derived from the generator's state, with no kernel launch."""
    if device.type == "cpu":
        return torch.randint(-(2**31), 2**31, [SEED_WORDS], dtype=torch.int32, device=device)
    seed, offset = _advance(device)
    number, row = divmod(offset // _STEP, _TABLE)
    stream = torch.cuda.current_stream(device).cuda_stream
    return _table(seed, number, device, stream)[row, :SEED_WORDS]


def next_host_seed(device: torch.device) -> int:
    """The next seed as a 60-bit Python integer, for one of PyTorch's kernels."""
    if device.type == "cpu":
        return int(torch.randint(2**60, (), device=device))
    return int(np.random.SeedSequence(_advance(device)).generate_state(1, np.uint64)[0]) >> 4


def _advance(device: torch.device) -> tuple[int, int]:
    """Return the seed and offset of a GPU's generator, and advance the offset."""
    generator = torch.cuda.default_generators[device.index]
    with seeding:
        offset = generator.get_offset()
        generator.set_offset(offset + _STEP)
        return generator.initial_seed(), offset


@functools.lru_cache(16)
def _table(seed: int, number: int, device: torch.device, stream: int) -> torch.Tensor:
    """A table of seeds on the GPU. Each stream uploads its own, since the copy is asynchronous."""
    words = np.random.SeedSequence([seed, number]).generate_state(_TABLE * _ROW).view(np.int32)
    with torch.inference_mode(False):  # A later call may save it for backward.
        return torch.from_numpy(words).view(_TABLE, _ROW).to(device, non_blocking=True)
