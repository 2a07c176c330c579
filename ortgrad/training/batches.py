"""Checking a batch against a graph's inputs, and filling in a language model's mask and target."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import Value

from ortgrad.errors import OrtgradError
from ortgrad.export.folder.layout import IGNORED, MASK, NEXT_TOKENS, TARGET, TOKENS, role
from ortgrad.export.folder.precision import widened
from ortgrad.graph.values import Dim, describe, dtype
from ortgrad.names import nearest, quoted

_LABELS = "labels"  # What transformers calls a language model's target.


class InputSpec(NamedTuple):
    """An input's type and shape. It holds no graph, which would keep the weights in memory."""

    dtype: np.dtype
    shape: tuple[int | str | None, ...] | None  # Each axis has a size, a name or neither.
    role: str | None
    text: str

    @classmethod
    def of(cls, x: Value) -> InputSpec:
        sizes = map(_size, x.shape or ())
        shape = None if x.shape is None else tuple(sizes)
        return cls(dtype(x).numpy(), shape, role(x), describe(x))

    def convert(self, name: str, given: Any) -> np.ndarray:
        """Convert the data to this input's type. It may round floats, but not change integers."""
        try:
            data = np.asarray(given)
        except (TypeError, ValueError, RuntimeError) as error:
            raise OrtgradError(f"{name!r} is not an array: {error}") from None
        if data.dtype.name == "bfloat16":
            data = widened(data)
        wanted = data.shape if self.shape is None else self.shape
        fits = data.dtype.kind in "biuf" and len(wanted) == data.ndim
        pairs = zip(wanted, data.shape, strict=False)
        if not fits or any(isinstance(n, int) and n != m for n, m in pairs):
            raise OrtgradError(
                f"{name!r} is {data.dtype}{list(data.shape)}, but the model takes {self.text}."
            )
        with np.errstate(all="ignore"):
            cast = np.require(data, self.dtype, ["C", "A"])
        if self.dtype.kind in "biu" and cast is not data and (cast != data).any():
            raise OrtgradError(
                f"{name!r} has values that its type in the model, {self.dtype}, lacks."
            )
        return cast


class BatchSpec:
    """The inputs that a batch fills."""

    def __init__(self, inputs: Iterable[Value]) -> None:
        self.inputs = {str(x.name): InputSpec.of(x) for x in inputs}
        self._roles = {x.role: name for name, x in self.inputs.items()}
        self._causal = NEXT_TOKENS in self._roles

    def takes(self, name: str) -> bool:
        return name in self.inputs or (self._causal and name == _LABELS)

    def terms(self, batch: Mapping[str, Any]) -> int:
        """The number of labels, or else of examples, that the batch's loss is the mean of."""
        arrays = self.arrays(batch)
        if (labels := arrays.get(TARGET)) is not None and labels.dtype == np.int64:
            return int(np.sum((labels[:, 1:] if self._causal else labels) != IGNORED))
        return next((len(data) for data in arrays.values() if data.ndim), 1)

    def arrays(self, batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Check the batch, and return an array for each input."""
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"A batch maps the names {quoted(self.inputs)} to arrays. This is a "
                f"{type(batch).__name__}."
            )
        given = dict(batch)
        if self._causal and _LABELS in given and TARGET not in given:
            given[TARGET] = given.pop(_LABELS)
        for name in (name for name in given if name not in self.inputs):
            raise OrtgradError(f"The model takes no {name!r}.{nearest(name, self.inputs)}")
        arrays = {name: self.inputs[name].convert(name, data) for name, data in given.items()}
        if self._causal and (tokens := arrays.get(self._roles.get(TOKENS, ""))) is not None:
            mask = np.ones_like(tokens)
            if masked := self._roles.get(MASK):
                mask = arrays.setdefault(masked, self.inputs[masked].convert(masked, mask))
            if TARGET not in arrays and mask.shape == tokens.shape:
                arrays[TARGET] = np.where(mask != 0, tokens.astype(np.int64), IGNORED)
        if missing := [name for name in self.inputs if name not in arrays]:
            raise OrtgradError(f"The batch lacks {quoted(missing)}, which the model takes.")
        self._check_named_sizes(arrays)
        return arrays

    def _check_named_sizes(self, arrays: Mapping[str, np.ndarray]) -> None:
        """The gradients and the kernels assume that axes with one name have one length."""
        first: dict[str, tuple[str, int]] = {}
        for name, x in self.inputs.items():
            for label, size in zip(x.shape or (), arrays[name].shape, strict=False):
                if isinstance(label, str) and first.setdefault(label, (name, size))[1] != size:
                    other, length = first[label]
                    raise OrtgradError(
                        f"Axis {label!r} has length {length} in {other!r}, but {size} in {name!r}."
                    )


def _size(dim: Dim) -> int | str | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return dim.value if dim.value and dim.value.isidentifier() else None
