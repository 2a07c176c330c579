"""Over op_db: editing any input or result that eager did not save changes no gradient."""

import random
import warnings

import pytest
import torch

import ortgrad
from tests.eager_check import Lambda
from tests.sweeps import op_db

NAMES = sorted(op_db.operators())
QUICK = set(random.Random(0).sample(NAMES, 12)) | {"div.no_rounding_mode", "nn.functional.silu"}


def memory(x):
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else None


def forward(model, batch):
    """The call's tensors, and a function that gives their gradients."""
    batch = [op_db._copied(sample, False) for sample in batch]
    torch.manual_seed(0)
    given, made = op_db._tensors(batch), op_db._tensors(model(batch))
    live, wrt = ([x for x in xs if x.requires_grad] for xs in (made, given))
    live = [y for y in live if y.layout == torch.strided]
    seeds = [torch.randn(y.shape, dtype=y.dtype) for y in live]
    return given + made, lambda: torch.autograd.grad(live, wrt, seeds, allow_unused=True)


def overwrite(x):
    whole = x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
    whole.fill_(7 if x.is_floating_point() else 0)


def outcome(model, batch, edited=()):
    """The gradients after some of the call's tensors are overwritten, or autograd's complaint."""
    tensors, gradients = forward(model, batch)
    for i in edited:
        overwrite(tensors[i])
    try:
        return gradients()
    except RuntimeError as error:
        return str(error)


def same(a, b):
    if isinstance(a, str) or isinstance(b, str):
        return a == b
    try:
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in NAMES],
)
@pytest.mark.sampled(5)
def test_edits_after_forward(name):
    info, saved = op_db.operators()[name], []
    eager = Lambda(lambda batch: [info.op(*args, **kwargs) for args, kwargs in batch])
    with warnings.catch_warnings(), op_db._seeded_outside():
        warnings.simplefilter("ignore")
        batch = op_db.samples(info, op_db.Settings(cap=4))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            tensors, _ = forward(eager, batch)
        taken = {None, *map(memory, saved)}
        free = [i for i, x in enumerate(tensors) if memory(x) not in taken]
        wrapped = ortgrad.ORTModule(eager)
        expected = outcome(eager, batch, free)
        # An edit makes autograd rebuild a view's history, which changes eager's own outcome.
        # Where it does not, the wrapper's own rounding is the reference.
        if not isinstance(expected, str) and same(expected, outcome(eager, batch)):
            expected = forward(wrapped, batch)[1]()
        assert same(outcome(wrapped, batch, free), expected)
