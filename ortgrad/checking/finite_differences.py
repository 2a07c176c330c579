"""Comparing an ONNX model's gradients with finite differences."""

from __future__ import annotations

import dataclasses
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgrad.checking.result import Row
from ortgrad.errors import OrtgradError
from ortgrad.export.differentiate import differentiate
from ortgrad.export.onnx_model.files import save
from ortgrad.runtime.ort import PROVIDERS, ort, session_options

Arrays = dict[str, Any]
# The error that is always accepted, by the width in bytes of the coarsest float.
_TOLERANCES = {8: 1e-6, 4: 1e-3, 2: 2e-2}
# Step sizes relative to a tensor's typical element, with the most promising first. Long steps cross
# kinks, and short steps suffer from rounding.
_STEPS = {
    8: [4.0**-k for k in range(8, 13)],
    4: [4.0**-k for k in (3, 4, 2, 5, 1, 6, 7, 8)],
    2: [2.0**-k for k in range(2, 7)],
}
_DIRECTIONS = 4
_MARGIN = 4
ROUGH = "the differences are that rough"


def runner(model: ir.Model) -> Callable[[Mapping[str, Any]], Arrays]:
    """Load the model on the CPU, as a function from named inputs to named outputs."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save(model.clone(), path := Path(folder, "model.onnx"))
        try:
            session = ort().InferenceSession(str(path), session_options(0), [PROVIDERS["cpu"]])
        except OrtgradError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            detail = str(error).replace(f"from {path} ", "")
            raise OrtgradError(f"ONNX Runtime cannot load the model: {detail}") from None
    names = [output.name for output in session.get_outputs()]
    has_batch_norm = any(node.op_type == "BatchNormalization" for node in model.graph.all_nodes())

    def run(feeds: Mapping[str, Any]) -> Arrays:
        if has_batch_norm:  # In training mode, ONNX Runtime 1.32 overwrites the running statistics.
            feeds = {name: x.copy() for name, x in feeds.items()}
        try:
            return dict(zip(names, session.run(None, feeds), strict=True))
        except Exception as error:
            raise OrtgradError(f"ONNX Runtime cannot run the model: {error}") from None

    return run


def is_float_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def compare(model: ir.Model, feeds: Arrays, groups: Mapping[str, Sequence[str]]) -> list[Row]:
    """Return a row for each float output, and for each group of inputs or initializers."""
    wrt = [name for group in groups.values() for name in group]
    here = _Differences(model, feeds, wrt, aside=False)
    rows = {label: here.gradient_row(label, group) for label, group in groups.items()}
    if wrong := [label for label, row in rows.items() if not row.ok and math.isfinite(row.error)]:
        nearby = _Differences(model, feeds, wrt, aside=True)
        for label in wrong:
            if (row := nearby.gradient_row(label, groups[label])).ok:
                rows[label] = dataclasses.replace(row, note="beside a tie, where it has a slope")
    return [*here.output_rows(), *rows.values()]


class _Differences:
    """The gradients of a model's float outputs, for random cotangents, at one point."""

    def __init__(self, model: ir.Model, feeds: Arrays, wrt: Sequence[str], *, aside: bool) -> None:
        """With `aside`, first move the point slightly, away from any tie or kink."""
        free = model.clone()
        self._point = dict(feeds)
        for name in set(wrt) - set(feeds):
            value = free.graph.initializers.pop(name)
            assert value.const_value is not None
            self._point[name], value.const_value = np.array(value.const_value.numpy()), None
            free.graph.inputs.extend([value] * (value not in free.graph.inputs))
        self._forward, self._random = runner(free), np.random.default_rng(0)
        for name in wrt if aside else ():
            x, reach = self._point[name], np.abs(self._direction(name))
            self._point[name] = np.asarray(x + np.where(x > 0, -reach, reach) / 10, x.dtype)
        self._outputs = {n: y for n, y in self._forward(self._point).items() if is_float_array(y)}
        again = self._forward(self._point)
        for name, y in self._outputs.items():
            if not np.allclose(y, again[name], 1e-3, 1e-6, equal_nan=True):
                raise OrtgradError(
                    f"The output {name!r} is random, so finite differences mean nothing. Check the "
                    "model without dropout."
                )
        self._cotangents = {
            name: np.where(np.isfinite(y), self._random.standard_normal(y.shape), 0).astype(y.dtype)
            for name, y in self._outputs.items()
        }
        seeds = {f"{name}.grad": dy for name, dy in self._cotangents.items()}
        self._results = runner(differentiate(free, of=list(self._outputs), wrt=wrt))(
            self._point | seeds
        )
        floats = (*self._outputs.values(), *(self._point[name] for name in wrt))
        self._width = min(x.dtype.itemsize for x in floats)
        self._tolerance = _TOLERANCES[self._width]

    def output_rows(self) -> list[Row]:
        """The differentiated model must still compute what the model does."""
        rows = []
        for name, y in self._outputs.items():
            actual, expected = (np.nan_to_num(x.astype(float)) for x in (self._results[name], y))
            gap = float(np.abs(actual - expected).max(initial=0))
            rows.append(Row("output", name, gap / (_largest(y) or 1), self._tolerance))
        return rows

    def gradient_row(self, label: str, names: Sequence[str]) -> Row:
        """Move the named tensors together, and compare the measured slope with the gradients."""
        if not all(np.isfinite(self._results[f"{name}.grad"]).all() for name in names):
            return Row("gradient", label, math.inf, 0, "it has NaN or infinity")
        directions = [{n: self._direction(n) for n in names} for _ in range(_DIRECTIONS)]
        slopes = []
        for step in _STEPS[self._width]:
            measured, analytic = np.transpose([self._slopes(d, step) for d in directions])
            error = _norm(measured - analytic) / (max(_norm(measured), _norm(analytic)) or 1)
            if error <= self._tolerance:
                return Row("gradient", label, error, self._tolerance)
            if math.isfinite(error):
                slopes.append((measured, analytic, step))
        if len(slopes) < 3:
            return Row("gradient", label, math.inf, 0, "outputs near these inputs are not finite")
        slopes.sort(key=lambda entry: entry[2])
        # Use the step whose neighbours agree best with it. Their disagreement is its uncertainty.
        sizes = [self._cotangents[name] * _finite(y) for name, y in self._outputs.items()]
        rounding = np.finfo(f"f{self._width}").eps * math.hypot(*map(_norm, sizes))
        uncertainty, measured, analytic = min(
            (
                (max(_norm(b[0] - a[0]), _norm(b[0] - c[0]), rounding / b[2] / 2), b[0], b[1])
                for a, b, c in zip(slopes, slopes[1:], slopes[2:], strict=False)
            ),
            key=lambda entry: entry[0],
        )
        scale = max(_norm(measured), _norm(analytic))
        error = _norm(measured - analytic) / scale
        allowed = self._tolerance + _MARGIN * uncertainty / scale
        return Row("gradient", label, error, float(allowed), ROUGH if error <= allowed else "")

    def _direction(self, name: str) -> Any:
        """A random direction. Tiny elements move in proportion, so few cross a kink or a bound."""
        x = _finite(self._point[name])
        sizes = np.abs(x[x != 0])
        typical = float(np.median(sizes)) if sizes.size else 1.0
        reach = np.where(x == 0, typical, np.minimum(typical, 8 * np.abs(x)))
        return reach * self._random.uniform(-1, 1, x.shape)

    def _slopes(self, direction: Arrays, step: float) -> tuple[float, float]:
        """The slope along `direction`, by central differences and by the gradient."""
        up, down = (
            {
                n: np.asarray(self._point[n] + h * d, self._point[n].dtype)
                for n, d in direction.items()
            }
            for h in (step, -step)
        )
        high, low = (self._forward(self._point | moved) for moved in (up, down))
        with np.errstate(all="ignore"):
            if any(
                high[n].shape != y.shape or low[n].shape != y.shape
                for n, y in self._outputs.items()
            ):
                return math.nan, math.nan
            measured = sum(
                np.sum((high[name].astype(float) - low[name]) * dy, where=dy != 0)
                for name, dy in self._cotangents.items()
            )
            analytic = sum(
                np.sum(_finite(up[name].astype(float) - down[name]) * self._results[f"{name}.grad"])
                for name in direction
            )
        return float(measured / (2 * step)), float(analytic / (2 * step))


def _finite(x: Any) -> Any:
    return np.nan_to_num(np.asarray(x, float), posinf=0, neginf=0)


def _norm(x: Any) -> float:
    return float(np.linalg.norm(x))


def _largest(x: Any) -> float:
    return float(np.abs(_finite(x)).max(initial=0))
