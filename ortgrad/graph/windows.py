"""The geometry of the sliding windows that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx_ir import Node, Shape, Value

from ortgrad.errors import UnsupportedError
from ortgrad.graph.arithmetic import building
from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size, Symbolic, dim_of, maximum
from ortgrad.graph.values import attribute, constant, dims, inputs, rank, symbolic_value


class Window(NamedTuple):
    """A sliding window. As in ONNX, `pads` lists the start of every axis, then every end."""

    kernel: list[Size]
    strides: list[int]
    dilations: list[int]
    pads: list[Size]

    @property
    def before(self) -> list[Size]:
        return self.pads[: len(self.kernel)]

    @property
    def after(self) -> list[Size]:
        return self.pads[len(self.kernel) :]

    @property
    def has_plain_pads(self) -> bool:
        """Whether the pads are static and not negative, so that an attribute can hold them."""
        return all(isinstance(pad, int) and pad >= 0 for pad in self.pads)

    def covered(self, counts: Sequence[Size]) -> list[Size]:
        """The padded length of each axis that `counts` windows cover."""
        axes = zip(counts, self.kernel, self.strides, self.dilations, strict=True)
        return [(count - 1) * stride + (k - 1) * gap + 1 for count, k, stride, gap in axes]

    def positions(self, op: Builder, axis: int, count: Size) -> Value:
        """The input position of each kernel element along one axis, as [count, kernel size]."""
        with building(op):
            starts = op.arange(count) * self.strides[axis] - self.before[axis]
            offsets = op.arange(self.kernel[axis]) * self.dilations[axis]
            return op.Unsqueeze(starts, [1]) + offsets

    def unpadded(self) -> Window:
        return self._replace(pads=[0] * len(self.pads))

    def settings(self) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations, "pads": self.pads}


def declared_window(node: Node, kernel: Sequence[Size]) -> Window:
    """The window in the node's attributes, ignoring `auto_pad`."""
    ones = [1] * len(kernel)
    zeros: list[Size] = [0] * (2 * len(kernel))
    return Window(
        list(kernel),
        attribute(node, "strides") or ones,
        attribute(node, "dilations") or ones,
        attribute(node, "pads") or zeros,
    )


def window_of(op: Builder, node: Node, kernel: Sequence[Size]) -> Window:
    """The window of a Conv or a pool, with `auto_pad` converted to explicit pads."""
    window, mode = declared_window(node, kernel), attribute(node, "auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return window.unpadded() if mode == "VALID" else window
    sizes = op.sizes(inputs(node)[0])[2:]
    counts = [(size + step - 1) // step for size, step in zip(sizes, window.strides, strict=True)]
    if all(step == 1 for step in window.strides):  # Then the pads do not depend on the sizes.
        sizes = counts = [1] * len(sizes)
    totals = [whole - size for whole, size in zip(window.covered(counts), sizes, strict=True)]
    # Runtimes disagree on the padding in the two cases below, so no gradient is right for all.
    remedy = "Give the node explicit pads."
    if any(gap != 1 for gap in window.dilations) and node.op_type != "Conv":
        raise UnsupportedError(f"auto_pad={mode} is ambiguous in a dilated pool", remedy=remedy)
    for total, k, step in zip(totals, window.kernel, window.strides, strict=True):
        least = total if isinstance(total, int) else (k if isinstance(k, int) else 1) - step
        if least < -1:
            reason = f"auto_pad={mode} is ambiguous where the stride may be well above the kernel"
            raise UnsupportedError(reason, remedy=remedy)
    return window._replace(pads=split_padding(totals, mode))


def split_padding(totals: Sequence[Size], mode: str) -> list[Size]:
    """Split each axis's padding between its ends. Only SAME_UPPER puts an odd element last."""
    totals = [maximum(total, 0) for total in totals]
    less = [total // 2 for total in totals]
    more = [total - half for total, half in zip(totals, less, strict=True)]
    return [*less, *more] if mode == "SAME_UPPER" else [*more, *less]


def pad_or_crop(op: Builder, x: Value, starts: Sequence[Size], sizes: Sequence[Size]) -> Value:
    """Take the box of `sizes` at `starts` from the last axes of `x`, with zeros outside `x`."""
    axes = list(range(rank(x) - len(sizes), rank(x)))
    shape = [*dims(x)[: axes[0]], *map(dim_of, sizes)]
    if all(start == 0 for start in starts) and list(dims(x)) == shape:
        return x
    ends = [start + size for start, size in zip(starts, sizes, strict=True)]
    before = [maximum(-start, 0) for start in starts]
    after = [maximum(end - op.size(x, axis), 0) for end, axis in zip(ends, axes, strict=True)]
    if any(pad != 0 for pad in (*before, *after)):
        x = op.Pad(x, [*[0] * axes[0], *before, *[0] * axes[0], *after])
    if list(dims(x)) != shape or any(
        start != -pad for start, pad in zip(starts, before, strict=True)
    ):
        starts = [maximum(start, 0) for start in starts]
        ends = [end + pad for end, pad in zip(ends, before, strict=True)]
        x = op.Slice(x, starts, ends, axes)
    return with_shape(x, shape)


def with_shape(x: Value, sizes: Sequence[Any]) -> Value:
    """Record the sizes of a new value, where inference cannot tell them."""
    x.shape = Shape([dim_of(size) for size in sizes])
    return x


def as_sizes(op: Builder, vector: Value, count: int) -> list[Size]:
    """Convert the elements of an int64 vector, such as a shape, to sizes: ints where static."""
    if (data := constant(vector)) is not None:
        return data.tolist()
    elements = symbolic_value(vector)
    result: list[Size] = []
    for i in range(count):
        size = op.resolve(elements[i]) if elements else None
        result.append(Symbolic(op, op.Gather(vector, [i])) if size is None else size)
    return result
