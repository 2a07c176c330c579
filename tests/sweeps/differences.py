"""Finite differences for a model of which nothing is known, kinks and ties included.

A probe is chosen by the model's values alone, before any gradient is seen.
"""

from typing import NamedTuple

import numpy as np

STEP = 2**-8
TOLERANCE = 2e-3
ATTEMPTS = 12
# Outputs are sampled at one step and at this many. Even spacing would miss a sawtooth.
FAR = 29 / 16


class Probe(NamedTuple):
    """The outputs' change for a step in one input, along which they are smooth."""

    name: str
    step: np.ndarray
    change: dict[str, np.ndarray]


class NotSmooth(Exception):
    """No point near the inputs could be found at which the model has a derivative."""


def scale(x):
    """How far each element may move: in proportion where it is small, so as to keep its sign."""
    size = np.abs(np.nan_to_num(x.astype(float), nan=0, posinf=0, neginf=0))
    typical = np.median(size[size > 0]) if size.any() else 1.0
    return np.where(np.isfinite(x), np.clip(size + typical / 8, None, 1 + size / 256), 0)


def find_probes(forward, feeds, wrt, rng, settle):
    """A point near `feeds`, the outputs there, and probes for each input in `wrt`.

    `settle(name, x)` rounds an input to what the model's real type can hold.
    """
    for attempt in range(ATTEMPTS):
        point = feeds | {name: settle(name, _jitter(feeds[name], attempt, rng)) for name in wrt}
        try:
            centre = forward(point)
            if attempt < ATTEMPTS / 2 and any(np.isnan(y).any() for y in centre.values()):
                continue
            probes = [_probe(forward, point, centre, name, rng) for name in wrt for _ in range(2)]
        except NotSmooth:
            continue
        return point, centre, probes
    raise NotSmooth


def _jitter(x, attempt, rng):
    """Move off ties and kinks. An infinity, as in a mask, stays unless it gives NaN."""
    if attempt >= 2:
        x = np.where(is_finite(x), x, rng.uniform(0.5, 1.5, x.shape)).astype(x.dtype)
    # A ratio of 0 can only grow, and an argument of Acos of 1 only shrink.
    low, high = [(-1, 1), (0.2, 1), (-1, -0.2)][attempt % 3]
    return np.asarray(x + scale(x) * rng.uniform(low, high, x.shape) * (attempt + 1) / 16, x.dtype)


def _probe(forward, point, centre, name, rng):
    """A step of every element crosses some kink of a large input: then fewer are moved."""
    x = point[name]
    for count, length in ((x.size, STEP), (64, STEP), (16, STEP / 4), (4, STEP / 4)):
        chosen = rng.permutation(x.size).reshape(x.shape) < count
        step = (
            chosen * scale(x) * length * rng.choice([-1, 1], x.shape) * rng.uniform(0.5, 1, x.shape)
        )
        # Whole units in the last place, so that the five points are just where they should be.
        unit = 16 * np.spacing(np.where(np.isfinite(x), 2 * np.abs(x), 1).astype(x.dtype)).astype(
            float
        )
        step = np.round(step / unit) * unit
        ys = {
            k: forward(point | {name: np.asarray(x + k * step, x.dtype)})
            for k in (-FAR, -1, 1, FAR)
        }
        if all(y[key].shape == centre[key].shape for y in ys.values() for key in centre):
            change = {key: _change(*(y[key] for y in (centre, *ys.values()))) for key in centre}
            if all(value is not None for value in change.values()):
                return Probe(name, step, change)
    raise NotSmooth


def _change(centre, *others):
    """The change over one step, to fourth order, or None if five points show a kink."""
    kept = is_finite(centre)
    if any((is_finite(y) != kept).any() for y in others):
        return None
    far_low, low, high, far_high = (finite(y) - finite(centre) for y in others)
    cubic = ((far_high - far_low) / FAR - (high - low)) / (2 * FAR**2 - 2)
    quartic = ((far_high + far_low) / FAR**2 - (high + low)) / (2 * FAR**2 - 2)
    change = (high - low) / 2 - cubic
    allowed = TOLERANCE / 16 * np.linalg.norm(change) + rounding(centre) / 4
    return change if max(map(np.linalg.norm, (cubic, quartic))) <= allowed else None


def is_finite(y):
    """Some kernels write the lowest float32 for minus infinity."""
    return np.abs(y) < 1e30


def finite(y):
    return np.where(is_finite(y), y, 0).astype(float)


def rounding(y):
    """How far roundings alone can move an output, as a norm. Its terms may be of size 1."""
    # With float64 differences, what remains is the rounding of a float32 gradient times a step.
    eps = np.finfo(np.float32).eps * (1 if y.dtype == np.float32 else STEP)
    return 4 * eps * (np.linalg.norm(finite(y)) + np.sqrt(y.size))


def disagreement(probe, centre, cotangents, gradient, precision, noise):
    """Why the gradient contradicts the probe, or None.

    `precision` is that of half-precision arithmetic, and `noise` the outputs' measured rounding.
    """
    if gradient.shape != probe.step.shape:
        return f"d/d{probe.name} has shape {gradient.shape}, not {probe.step.shape}"
    if not np.isfinite(gradient).all():
        return f"d/d{probe.name} is not finite"
    parts = [probe.change[key] * dy for key, dy in cotangents.items()]
    expected, terms = sum(part.sum() for part in parts), gradient * probe.step
    size = np.linalg.norm(terms) + sum(map(np.linalg.norm, parts))
    bound = (
        (TOLERANCE + 4 * precision) * size
        + noise
        + sum(rounding(centre[key]) for key in cotangents)
    )
    if abs(expected - terms.sum()) <= bound:
        return None
    return f"d/d{probe.name}: finite differences give {expected:.6g}, the graph {terms.sum():.6g}"
