"""Tiling a kernel of element-wise operators and reductions into Triton blocks.

A block's rows run over the kept axes, and its columns over the reduced ones. A row that fits in a
block is read once. A longer row is read once for each reduction that depends on an earlier one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from onnx_ir import Value

from ortgrad.kernels.codegen.language import Var, where
from ortgrad.kernels.fuser.group_members import Member
from ortgrad.kernels.fuser.iteration_domains import Domain
from ortgrad.kernels.schedules.loop_nests import formulas
from ortgrad.kernels.symbolic.indexing import Axis, identity
from ortgrad.kernels.symbolic.polynomial import Size, estimate, product
from ortgrad.kernels.triton import reducers
from ortgrad.kernels.triton.evaluation import BlockAxis, BlockPoint
from ortgrad.kernels.triton.kernel import WARP, TritonKernel

# Elements for each thread: 16 bytes of half precision at a time, and twice that in a reduction.
_FORMULA, _REDUCTION = 8, 16
_LONGEST_ROW = 4096  # The longest row that stays in registers.
SEGMENT = 32  # Adjacent elements that are read together, so that loads are coalesced.
_TYPICAL = 256  # The length assumed for a symbolic size.


def _block(length: Size, most: int) -> int:
    return min(1 << (estimate(length, _TYPICAL) - 1).bit_length(), most)


def _length(axes: Sequence[Axis]) -> Size:
    return product(axis.extent for axis in axes)


def warps_for(domain: Domain) -> int:
    """With few rows, there are few blocks, and each needs more threads to keep loads in flight."""
    columns = estimate(_length(domain.reduced), _TYPICAL)
    return 4 if columns <= 2048 else 8 if columns <= 4 * _LONGEST_ROW else 16


def write_loop_nest(k: TritonKernel, domain: Domain) -> None:
    if domain.reductions:
        _Reductions(k, domain).write()
        return
    room, groups = k.warps * WARP * _FORMULA, _tiled_axes(k, domain)
    blocks = [_block(_length(groups[0]), room if len(groups) == 1 else SEGMENT)]
    blocks += [_block(_length(axes), room // blocks[0]) for axes in groups[1:]]
    tiling = list(zip(map(_length, groups), blocks, strict=True))
    with k.part(*tiling) as starts:
        sides = []
        for i, (length, block) in enumerate(tiling):
            positions = k.block(starts[i], block, i, len(tiling))
            sides.append(BlockAxis(groups[i], positions, k.within(positions, length, block)))
        _store(BlockPoint(k, sides, formulas(domain.members)), domain.members)


def _tiled_axes(k: TritonKernel, domain: Domain) -> list[list[Axis]]:
    """Where a tensor is transposed, blocks are square, so that it too is read in segments."""
    inner, *outer = domain.axes
    loads = (x for m in domain.members for x in m.loads if k.sizes.count(x.tensor) == domain.total)
    for load in (x for x in loads if x.index.step(inner) not in (0, 1, -1)):
        if along := [axis for axis in outer if load.index.step(axis) == 1]:
            return [[inner], [along[0], *(axis for axis in outer if axis != along[0])]]
    return [domain.axes]


def _store(point: BlockPoint, members: Sequence[Member]) -> None:
    stored = [member for member in members if member.outputs[0] in point.k.outputs]
    # Every load comes before the first store, which the compiler must assume to alias it.
    values = [point.value(member.operands[0]) for member in stored]
    for member, value in zip(stored, values, strict=True):
        point.store(member.outputs[0], member.store, value)


class _Reductions:
    def __init__(self, k: TritonKernel, domain: Domain) -> None:
        self.k, self.domain, self.columns = k, domain, _length(domain.reduced)
        room = k.warps * WARP * _REDUCTION
        if domain.axes[0] in domain.reduced:
            fits = isinstance(self.columns, int) and self.columns <= _LONGEST_ROW
            self.width = _block(self.columns, _LONGEST_ROW if fits else room)
            self.height = _block(domain.rows, max(room // 2 // self.width, 1))
        else:
            self.width = _block(self.columns, room // _block(domain.rows, SEGMENT))
            self.height = _block(domain.rows, room // self.width)
        self.is_whole = isinstance(self.columns, int) and self.columns <= self.width
        self.local: dict[Value, Any] = formulas(domain.full) | formulas(domain.by_row)

    def write(self) -> None:
        k, domain = self.k, self.domain
        with k.part((domain.rows, self.height)) as (start,):
            positions = k.block(start, self.height, 0, 2)
            self.rows = BlockAxis(
                domain.kept, positions, k.within(positions, domain.rows, self.height)
            )
            row = BlockPoint(k, [self.rows._replace(axes=[Axis(1, domain.rows)])], self.local)
            for level in range(max(domain.levels.values()) + 1):
                due = [member for member in domain.members if domain.levels[member] == level]
                for member in (member for member in due if member in domain.by_row):
                    self._keep(row, member.outputs, [row.value(member.operands[0])])
                stored = [m for m in due if m in domain.full and m.outputs[0] in k.outputs]
                for member, state in self._sweep([m for m in due if m.reducer], stored).items():
                    assert member.reducer
                    self._keep(row, member.outputs, reducers.results(k, member.reducer, state))

    def _keep(self, row: BlockPoint, outputs: Sequence[Value], values: Sequence[Var]) -> None:
        for y, value in zip(outputs, values, strict=False):
            self.local[y] = lambda _, value=value: value
            if y in self.k.outputs:
                row.store(y, identity(self.domain.rows), value)

    def _sweep(self, sums: Sequence[Member], stored: Sequence[Member]) -> dict[Member, list[Var]]:
        """Write one pass: store `stored`, and return each column's state of `sums`."""
        k, shape = self.k, [self.height, self.width]
        states = {}
        for member in sums:
            assert member.reducer
            empty = [k.constant(*part) for part in reducers.empty_state(member.reducer)]
            states[member] = [
                k.assignable(x.kind, f"tl.broadcast_to({x.text}, {shape})") for x in empty
            ]
        for point in self._points() if sums or stored else ():
            after = {member: self._next(point, member, state) for member, state in states.items()}
            _store(point, stored)
            if self.is_whole:
                return after
            for member, state in states.items():
                k.assign(state, after[member])
        return states

    def _next(self, point: BlockPoint, member: Member, state: Sequence[Var]) -> list[Var]:
        assert member.reducer
        element, inside = list(map(point.value, member.operands)), point.sides[1].mask
        if self.is_whole:  # Each column has one element, which is its state.
            new = [self.k.broadcast(x.to(y.kind), y) for x, y in zip(element, state, strict=True)]
        else:
            new = list(reducers.added(member.reducer, state, element))
        return [
            x if inside is None else where(inside, x, y) for x, y in zip(new, state, strict=True)
        ]

    def _points(self) -> Iterator[BlockPoint]:
        k, width = self.k, self.width
        for start in [0] if self.is_whole else k.loop(k.size(self.columns), step=width):
            positions = k.block(start, width, 1, 2)
            columns = BlockAxis(
                self.domain.reduced, positions, k.within(positions, self.columns, width)
            )
            yield BlockPoint(k, [self.rows, columns], self.local)
