"""Finding which CPU kernels of the installed ONNX Runtime are wrong. `repairs.py` replaces them."""

from __future__ import annotations

import functools

import numpy as np

from ortgrad.runtime.probes import run_once

_PROBE = """<ir_version: 10, opset_import: ["": 20]>
g (float[64] far, float[64] ones, float[64] inf, float[64] nan)
    => (float[64] LayerNormalization, float[64] Sqrt, float[64] Erf) {
    LayerNormalization = LayerNormalization(far, ones)
    Sqrt = Sqrt(inf)
    Erf = Erf(nan)
}"""


@functools.cache
def defective_kernels() -> frozenset[str]:
    """The operators that give wrong results on a probe."""
    signs = np.array([-1, 1] * 32, np.float32)
    ones, inf, nan = (np.full_like(signs, fill) for fill in (1, np.inf, np.nan))
    expected = {"LayerNormalization": signs, "Sqrt": inf, "Erf": nan}
    results = run_once(_PROBE, *(x.tolist() for x in (signs + 8191, ones, inf, nan)))
    pairs = zip(expected.items(), results, strict=True)
    return frozenset(
        name for (name, right), y in pairs if not np.allclose(y, right, atol=1e-2, equal_nan=True)
    )
