"""`ORTModule` against eager on PyTorch's own samples of its differentiable operators.

`python -m tests.sweeps.op_db [pattern]` lists the operators, of those whose names match, that do
not run wholly in ONNX Runtime. See `--help` for other types, symbolic sizes and other samples.
"""

import argparse
import contextlib
import functools
import random
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._utils import wrapper_set_seed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import ortgrad
from ortgrad.capture.symbolic import Call
from ortgrad.capture.translations.random import drawn_mask, mask_bits, mask_key
from ortgrad.targets.choice import target_for
from tests.eager_check import assert_same
from tests.sweeps import journal, partial
from tests.sweeps.journal import CRASHES, FALLS_BACK, IN_ORT, STATUSES, WRONG, Outcome

SUMMARY = Path(__file__).parents[2] / "docs" / "sweeps" / "op_db.json"
EAGER_IS_OFF = "Eager's rounding exceeds the tolerance on a sample, which matches it in float64."
BATCH = 32  # Samples in one compiled call.
ARBITRARY_PHASE = re.compile("eig|svd|pca")  # Eigenvectors and singular vectors have one.
OWN_MASKS = re.compile(r"\.(dropout|scaled_dot_product_attention|multi_head_attention_forward)$")


class Settings(NamedTuple):
    cap: int | None = None  # Of an operator with more samples, this many are chosen at random.
    seed: int = 0
    dtype: str = "float32"
    symbolic: bool = False
    autocast: str | None = None  # The type that `torch.autocast` lowers to.
    phases: bool = True  # Whether a complex result's phase gets a cotangent too.

    def context(self):
        return torch.autocast("cpu", self.precision(), enabled=bool(self.autocast))

    def precision(self):
        return getattr(torch, self.autocast) if self.autocast else None


@functools.cache
def operators(dtype="float32"):
    found = (info for info in op_db if getattr(torch, dtype) in info.supported_dtypes("cpu"))
    return {info.full_name: info for info in found if info.supports_autograd}


def samples(info, settings):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(settings.seed)
    dtype = getattr(torch, settings.dtype)
    made = info.sample_inputs("cpu", dtype, requires_grad=True, set_seed=False)
    found = [((sample.input, *sample.args), sample.kwargs) for sample in made]
    count = min(settings.cap or len(found), len(found))
    return [found[i] for i in sorted(random.Random(settings.seed).sample(range(len(found)), count))]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, batch):
        return [_doubled(self.function(*args, **kwargs)) for args, kwargs in batch]


def _doubled(result):
    """A view of an input would be taken in PyTorch, which proves nothing of its translation."""
    if isinstance(result, list | tuple):
        return [_doubled(item) for item in result]
    if not (torch.is_tensor(result) and result.is_floating_point()):
        return result
    # A permuted result would be transposed back, and two faults of Transpose could cancel.
    return (result * 2).contiguous() if result.layout == torch.strided else result * 2


class SameMasks(TorchDispatchMode):
    """Makes eager's dropout draw its mask as ortgrad does, so that the two can be compared."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.bernoulli_.float:
            return func(*args, **(kwargs or {}))
        mask, keep = args[0], args[1] if len(args) > 1 else 0.5
        draw = mask_key if target_for(mask.device, "generated").seeds_dropout else mask_bits
        order = list(range(mask.dim()))
        call = Call.of(
            draw, list(mask.shape), torch.int16, mask.device, 1 - keep, order, mask.dtype
        )
        return mask.copy_(drawn_mask(call, call()))


@contextlib.contextmanager
def _seeded_outside():
    """op_db seeds a random operator inside the call, which would break the captured graph."""
    users = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("torch.testing._internal")
        and vars(module).get("wrapper_set_seed") is wrapper_set_seed
    ]
    with contextlib.ExitStack() as stack:
        for module in users:
            stack.enter_context(mock.patch.object(module, "wrapper_set_seed", _call))
        yield


def _call(function, *args, **kwargs):
    return function(*args, **kwargs)


def _copy(x, symbolic):
    """A leaf with the same strides and offset, in memory of its own."""
    copy = x.detach().clone()
    if x.layout == torch.strided:
        copy.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
        if symbolic:
            torch._dynamo.maybe_mark_dynamic(copy, list(range(x.dim())))
    return copy.requires_grad_(x.requires_grad)


def _dense(x):
    x = x.detach().to_dense()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _step(model, batch, settings=Settings()):  # noqa: B008
    """All that a forward pass and a backward pass with seeded cotangents make or change."""
    batch = [_copied(sample, settings.symbolic) for sample in batch]
    torch.manual_seed(0)
    with settings.context():
        outputs = model(batch)
    live = [y.to_dense() for y in _tensors(outputs) if y.requires_grad]
    parts = torch.view_as_real if settings.phases else torch.abs
    live = [parts(y.resolve_conj()) if y.is_complex() else y for y in live]
    seeded = torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, generator=seeded).to(y.dtype) for y in live]
    wrt = [x for x in _tensors(batch) if x.requires_grad]
    found = {
        "outputs": outputs,
        "requires_grad": [y.requires_grad for y in _tensors(outputs)],
        "inputs": _tensors(batch),
        "gradients": torch.autograd.grad(live, wrt, seeds, allow_unused=True) if live else (),
    }
    return tree_map_only(torch.Tensor, _dense, found)


def _copied(tree, symbolic):
    if type(tree) in (list, tuple):
        return type(tree)(_copied(item, symbolic) for item in tree)
    if type(tree) is dict:
        return {name: _copied(item, symbolic) for name, item in tree.items()}
    return _copy(tree, symbolic) if torch.is_tensor(tree) else tree


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def _masks_for(info):
    return SameMasks() if OWN_MASKS.search(info.full_name) else contextlib.nullcontext()


def _compare(info, batch, settings):
    """The status of one compiled call, and the reasons for it."""

    def eager():
        with _masks_for(info):
            return _step(Calls(info.op), batch, settings._replace(symbolic=False))

    expected = eager()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ortgrad.FallbackWarning)
        try:
            actual = _step(ortgrad.ORTModule(Calls(info.op)), batch, settings)
        except Exception as error:
            return CRASHES, [brief(f"{type(error).__name__}: {error}")]
    told = [brief(w.message) for w in caught if w.category is ortgrad.FallbackWarning]
    if problem := _mismatch(actual, expected, settings.precision(), eager):
        if not _right_where_eager_is_not(info, batch, actual, eager, settings.precision()):
            return WRONG, [problem]
        return FALLS_BACK if told else IN_ORT, [*told, EAGER_IS_OFF]
    return FALLS_BACK if told else IN_ORT, told


def _mismatch(actual, expected, precision, again=None):
    try:
        assert_same(actual, expected, precision, again)
    except (AssertionError, TypeError) as error:
        return brief(error) or "The results differ in structure."
    return None


def _right_where_eager_is_not(info, batch, actual, eager, precision):
    """Whether each tensor that differs matches eager's float64 result, at the same tolerance."""

    def widened(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    def exact():
        with _masks_for(info):
            return tree_leaves(_step(Calls(info.op), tree_map_only(torch.Tensor, widened, batch)))

    try:
        triples = list(zip(tree_leaves(actual), tree_leaves(eager()), exact(), strict=True))
    except (RuntimeError, ValueError):
        return False
    differing = {
        i: (a, b, c)
        for i, (a, b, c) in enumerate(triples)
        if _mismatch(a, b, precision, lambda i=i: tree_leaves(eager())[i])
    }
    return bool(differing) and all(
        torch.is_tensor(b) and not _mismatch(a, c.to(b.dtype), precision, lambda i=i: exact()[i])
        for i, (a, b, c) in differing.items()
    )


def brief(message):
    text = re.sub(r" at \S+:\d+| It runs in PyTorch instead\..*", "", str(message))
    return " ".join(re.sub(r"(/[\w.-]+){3,}/", "", text).split())[:300]


def _narrowed(info, batch, settings):
    """Halve a call that fails, down to a sample that fails alone if there is one."""
    status, reasons = _compare(info, batch, settings)
    if status in (IN_ORT, FALLS_BACK):
        return status, reasons
    if len(batch) == 1:
        shown = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", batch[0])
        return status, [f"{reasons[0]} Sample: {shown}"]
    for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
        if (found := _narrowed(info, half, settings))[0] in (WRONG, CRASHES):
            return found
    return status, reasons


def _eager_takes(info, sample, settings):
    """In half precision, eager itself lacks some kernels, and refuses some mixtures of types."""
    try:
        _step(Calls(info.op), [sample], settings._replace(symbolic=False))
    except RuntimeError:
        return False
    return True


def _falls_back(info, sample, settings):
    return partial.falls_back(lambda wrap: _step(wrap(Calls(info.op)), [sample], settings))


def outcome(name, settings=Settings()):  # noqa: B008
    settings = settings._replace(phases=not ARBITRARY_PHASE.search(name))
    info, worst, reasons, flags = operators(settings.dtype)[name], IN_ORT, {}, []
    with warnings.catch_warnings(), _seeded_outside():
        warnings.simplefilter("ignore")
        found = samples(info, settings)
        if settings.autocast or "16" in settings.dtype:
            found = [sample for sample in found if _eager_takes(info, sample, settings)]
        for start in range(0, len(found), BATCH):
            batch = found[start : start + BATCH]
            status, why = _narrowed(info, batch, settings)
            worst = max(worst, status, key=STATUSES.index)
            reasons.update(dict.fromkeys(why))
            if status in (WRONG, CRASHES):
                return Outcome(status, len(found), why)
            flags += [status == FALLS_BACK and _falls_back(info, x, settings) for x in batch]
    which = partial.which([partial.arguments(*sample) for sample in found], flags)
    return Outcome(worst, len(found), list(reasons), sum(flags), which)


def sweep(names=None, settings=Settings()):  # noqa: B008
    return {name: outcome(name, settings) for name in names or operators(settings.dtype)}


def write_summary(outcomes, settings):
    described = {"dtype": settings.dtype, "most samples for an operator": settings.cap}
    journal.write(SUMMARY, described, "operators", outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    journal.add_arguments(parser)
    parser.add_argument("--cap", type=int, help="the most samples for an operator")
    parser.add_argument("--autocast", choices=["float16", "bfloat16"])
    parser.add_argument("--symbolic", action="store_true", help="make every size symbolic")
    given = parser.parse_args()
    settings = Settings(given.cap, given.seed, given.dtype, given.symbolic, given.autocast)
    outcomes = journal.run(operators(settings.dtype), lambda name: outcome(name, settings), given)
    if given.write:
        write_summary(outcomes, settings)


if __name__ == "__main__":
    main()
