"""Finding the block size of ONNX Runtime's NCHWc kernels on this processor."""

from __future__ import annotations

import functools

from ortgrad.errors import OrtgradError
from ortgrad.runtime.probes import run_once

DOMAIN = "com.microsoft.nchwc"


@functools.cache
def block_size() -> int:
    """How many channels make a block, or 0 where there are no such kernels."""
    # ReorderInput pads the channels to a whole block.
    probe = f"""<ir_version: 10, opset_import: ["": 20, "{DOMAIN}": 1]>
        g (float[1, 4, 1, 1] x) => (float[1, c, 1, 1] y) {{ y = {DOMAIN}.ReorderInput(x) }}"""
    try:
        ((channels,),) = run_once(probe, [[[[0]]] * 4])
    except OrtgradError:
        return 0
    return len(channels)
