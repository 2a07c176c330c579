"""The geometry of the sliding windows that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from onnx_ir import Node, Shape, Value

from ortgrad.graph.builder import Builder
from ortgrad.graph.sizes import Size, Symbolic, dim_of, maximum
from ortgrad.graph.values import attribute, constant, content, dims, inputs, rank


class Window(NamedTuple):
    """How a kernel slides. `pads` has every axis's start, then every end, as in ONNX."""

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
        """Whether an attribute can hold the pads."""
        return all(isinstance(pad, int) and pad >= 0 for pad in self.pads)

    def covered(self, counts: Sequence[Size]) -> list[Size]:
        """The length of each axis that so many windows cover, padding included."""
        axes = zip(counts, self.kernel, self.strides, self.dilations, strict=True)
        return [(count - 1) * stride + (k - 1) * gap + 1 for count, k, stride, gap in axes]

    def unpadded(self) -> Window:
        return self._replace(pads=[0] * len(self.pads))

    def settings(self) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations, "pads": self.pads}


def declared_window(node: Node, kernel: Sequence[Size]) -> Window:
    """The window that the node's attributes spell out, whatever its `auto_pad`."""
    ones = [1] * len(kernel)
    return Window(
        list(kernel),
        attribute(node, "strides") or ones,
        attribute(node, "dilations") or ones,
        attribute(node, "pads") or [0] * 2 * len(kernel),
    )


def window_of(op: Builder, node: Node, kernel: Sequence[Size]) -> Window:
    """The window of a Conv or a pool, with `auto_pad` worked out."""
    window, mode = declared_window(node, kernel), attribute(node, "auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return window.unpadded() if mode == "VALID" else window
    sizes = op.sizes(inputs(node)[0])[2:]
    counts = [(size + step - 1) // step for size, step in zip(sizes, window.strides, strict=True)]
    if all(step == 1 for step in window.strides):  # Then the pads do not depend on the sizes.
        sizes = counts = [1] * len(sizes)
    totals = [whole - size for whole, size in zip(window.covered(counts), sizes, strict=True)]
    return window._replace(pads=split_padding(totals, mode))


def split_padding(totals: Sequence[Size], mode: str) -> list[Size]:
    """Share each axis's padding between its ends. Only SAME_UPPER puts an odd one last.

    A stride longer than the kernel can make a total negative. ONNX Runtime then crops, and
    rounds towards zero.
    """
    shifted = [total if mode == "SAME_UPPER" else total + 1 for total in totals]
    before = [maximum(total, 0) // 2 - maximum(-total, 0) // 2 for total in shifted]
    return [*before, *(total - pad for total, pad in zip(totals, before, strict=True))]


def frame(op: Builder, x: Value, starts: Sequence[Size], sizes: Sequence[Size]) -> Value:
    """The box of `sizes` at `starts` in the last axes of `x`. What lies outside `x` is zero."""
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
    return shaped(x, shape)


def shaped(x: Value, sizes: Sequence[Any]) -> Value:
    """Record the sizes of a new value, where inference cannot tell them."""
    x.shape = Shape([dim_of(size) for size in sizes])
    return x


def entries(op: Builder, vector: Value, count: int) -> list[Size]:
    """The elements of an int64 vector, such as a shape: ints where they are known."""
    if (data := constant(vector)) is not None:
        return data.tolist()
    held = content(vector)
    result: list[Size] = []
    for i in range(count):
        size = op.resolve(held[i]) if held else None
        result.append(Symbolic(op, op.Gather(vector, [i])) if size is None else size)
    return result
