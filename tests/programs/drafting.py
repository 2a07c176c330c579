"""Drawing a program that eager runs, and whose results rounding cannot change by much."""

import contextlib
import random
import re
import warnings
from dataclasses import replace

import torch
from torch.utils._pytree import tree_leaves

from tests.programs.program import CALLS, Input, Program
from tests.programs.statements import RULES, Edit, Kinked
from tests.rounding import largest, noise

# Around the widths of vectors and tiles.
SIZES = [1, 2, 3, 3, 4, 5, 6, 7, 12, 15, 16, 17, 18, 33, 63, 64, 65, 70, 130]
MOST_ELEMENTS, LARGEST_VALUE = 40_000, 200
SINGLE, DOUBLE = torch.float32, torch.float64
MIXES = [
    *[[SINGLE]] * 5, [DOUBLE], [SINGLE, DOUBLE], [SINGLE, torch.float16], [SINGLE, torch.bfloat16],
    [torch.float16, torch.bfloat16, SINGLE, DOUBLE],
]  # fmt: skip


class Unfit(Exception):
    """The statement would make a poor test."""


class Draft:
    """A program that grows by one statement at a time. A size is a tuple: one for each call."""

    def __init__(self, seed, rng):
        self.rng, self.pick = rng, rng.choice
        self.dtypes = self.pick(MIXES)
        twice = rng.random() < 0.35 and {*self.dtypes} <= {SINGLE, DOUBLE}
        self.program, self.names = Program(seed, 1 + twice), []
        self._varying = [self._varying_size() for _ in range(self.pick([0, 1, 1, 2]))]
        self.names.append(self.input([self.size() for _ in range(self.pick([1, 2, 2, 3, 3]))]))

    def _varying_size(self):
        first, second = self.rng.sample(SIZES[1:], 2)
        return first, second, self.pick([0, 1, *self.rng.sample(SIZES, 6)])

    def size(self):
        if self._varying and self.rng.random() < 0.4:
            return self.pick(self._varying)
        return (0 if self.rng.random() < 0.02 else self.pick(SIZES),) * CALLS

    def values(self, *expressions):
        """What the expressions come to, in each call."""
        program = replace(self.program, results=expressions)
        return [program.forward(call) for call in range(CALLS)]

    def sizes(self, v):
        return list(zip(*(x.shape for (x,) in self.values(v)), strict=True))

    def rank(self, v):
        return len(self.sizes(v))

    def axis(self, v):
        rank = max(self.rank(v), 1)
        return self.rng.randrange(-rank, rank)

    def input(self, sizes, like=None):
        dtype = self.values(like)[0][0].dtype if like else self.pick(self.dtypes)
        return self._add("x", sizes, dtype, not self.names or self.rng.random() < 0.85)

    def indices(self, sizes, bounds):
        return self._add("i", sizes, torch.int64, False, bounds)

    def _add(self, letter, sizes, *rest):
        shapes = tuple(tuple(size[call] for size in sizes) for call in range(CALLS))
        if max(torch.Size(shape).numel() for shape in shapes) > MOST_ELEMENTS:
            raise Unfit
        new = Input(f"{letter}{len(self.program.inputs)}", shapes, *rest)
        self.program = replace(self.program, inputs=(*self.program.inputs, new))
        return new.name

    def partner(self, v, broadcast=True):
        """Another value, old or new, that has the shape of `v` or broadcasts to it."""
        sizes, one = self.sizes(v), (1,) * CALLS

        def fits(other):
            pairs = zip(other[::-1], sizes[::-1], strict=False)
            return other == sizes or (broadcast and all(one in (a, b) or a == b for a, b in pairs))

        known = [name for name in self.names if name != v and fits(self.sizes(name))]
        if known and self.rng.random() < 0.65:
            return self.pick(known)
        if broadcast:
            kept = sizes[self.pick([0, self.rng.randint(0, len(sizes))]) :]
            sizes = [self.pick([size, size, one]) for size in kept]
        return self.input(sizes)

    def grow(self):
        """Try one statement."""
        before = self.program
        rule = self.rng.choices(list(RULES), list(RULES.values()))[0]
        v = self.names[-1] if self.rng.random() < 0.65 else self.pick(self.names)
        try:
            self._append(rule(self, v))
        except (Unfit, RuntimeError, IndexError, ValueError, TypeError):
            self.program = before

    def _append(self, statement):
        if isinstance(statement, Kinked):
            self._keep_clear(statement)
        text, name = getattr(statement, "text", statement), f"v{len(self.program.lines)}"
        line = text if isinstance(statement, Edit) else f"{name} = {text}"
        self.program = replace(self.program, lines=(*self.program.lines, line))
        if isinstance(statement, Edit):  # Autograd may need what it overwrites.
            _require_tame(replace(self.program, results=tuple(self.names)))
            return
        found = [x for (x,) in self.values(name)]
        for x in found:
            if x.dim() > 5 or x.numel() > MOST_ELEMENTS or not (x.abs() <= LARGEST_VALUE).all():
                raise Unfit
        if any(x.numel() for x in found) and not any(x.any() for x in found):
            raise Unfit  # Terms that cancel exactly in eager need not do so once they are fused.
        if found[0].is_floating_point():
            self.names.append(name)
        else:
            self.program = replace(self.program, results=(*self.program.results, name))

    def _keep_clear(self, statement):
        """Only operands that no implementation rounds may be near a kink, or tie."""
        program = replace(self.program, results=tuple(statement.operands))
        for call in range(CALLS):
            operands = [x.detach().double() for x in program.forward(call)]
            blur = sum(noise(lambda call=call: program.forward(call)))
            if blur and (statement.distance(*operands).abs() <= blur).any():
                raise Unfit

    def finished(self):
        """It returns what nothing reads, and sometimes an inner value too."""
        text = " ".join(line.partition(" = ")[2] for line in self.program.lines)
        read = set(re.findall(r"\w+", text))
        kept = [v for v in self.names[1:] if v not in read or self.rng.random() < 0.1]
        return replace(self.program, results=(*kept, *self.program.results))


def _require_tame(program):
    for call in range(CALLS):
        for x in tree_leaves(program.run(call)):
            # Near float16's limit, rounding decides whether a sum overflows.
            if not x.isfinite().all() or (x.dtype == torch.float16 and largest(x) > 1e4):
                raise Unfit


def draw(seed):
    rng = random.Random(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        while True:
            # Eager cannot differentiate some programs on empty tensors.
            with contextlib.suppress(Unfit, RuntimeError):
                draft, length = Draft(seed, rng), rng.randint(5, 14)
                for _ in range(10 * length):
                    if len(draft.program.lines) < length:
                        draft.grow()
                _require_tame(program := draft.finished())
                return program
