"""`ORTModule` against eager on PyTorch's own samples of its modules.

`python -m tests.sweeps.module_db [pattern]` lists the modules, of those whose names match, that do
not run wholly in ONNX Runtime. See `--help` for other types and other samples.
"""

import argparse
import contextlib
import copy
import random
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import ortgrad
from tests.eager_check import assert_same, step
from tests.sweeps import journal, partial
from tests.sweeps.journal import CRASHES, FALLS_BACK, IN_ORT, STATUSES, WRONG, Outcome
from tests.sweeps.op_db import SameMasks, Settings, brief

SUMMARY = Path(__file__).parents[2] / "docs" / "sweeps" / "module_db.json"
MODULES = {info.name: info for info in module_db}
TRAIN, EVAL, NO_GRAD = "train", "eval", "eval under no_grad"
FULL = Settings(cap=8)  # `--cap 0` takes every sample, but a Transformer's costs a second.
BATCH = 16  # Samples in one compiled call.


def samples(info, mode, settings):
    """Modules in `mode`, each with its arguments."""
    torch.manual_seed(settings.seed)
    random.seed(settings.seed)
    dtype, training = getattr(torch, settings.dtype), mode == TRAIN
    made = info.module_inputs_func(
        info, device="cpu", dtype=dtype, requires_grad=True, training=training
    )
    made = [sample for sample in made if sample.forward_input is not None]
    count = min(settings.cap or len(made), len(made))
    for i in sorted(random.Random(f"{settings.seed} {mode}").sample(range(len(made)), count)):
        setup, call = made[i].constructor_input, made[i].forward_input
        module = info.module_cls(*setup.args, **setup.kwargs).to(dtype).train(training)
        yield module, (call.args, call.kwargs)


def batches(info, settings):
    """Without gradients, a module is only worth running again if it may take another path."""
    modes = [TRAIN, EVAL, NO_GRAD] if info.train_and_eval_differ else [TRAIN, EVAL]
    found = {mode: list(samples(info, mode, settings)) for mode in modes}
    for grad, group in ((True, found[TRAIN] + found[EVAL]), (False, found.get(NO_GRAD, []))):
        for start in range(0, len(group), BATCH):
            yield grad, group[start : start + BATCH]


class Calls(nn.Module):
    def __init__(self, modules):
        super().__init__()
        self.parts = nn.ModuleList(copy.deepcopy(modules))

    def forward(self, calls):
        pairs = zip(self.parts, calls, strict=True)
        return [part(*args, **kwargs) for part, (args, kwargs) in pairs]


class Flat(nn.Module):
    """Takes the calls' tensors as plain arguments, which `step` copies and differentiates."""

    def __init__(self, model, calls):
        super().__init__()
        self.model, self.calls = model, calls
        self.given = {id(x): x for x in tree_leaves(calls) if torch.is_tensor(x)}

    def forward(self, *tensors):
        copies = dict(zip(self.given, tensors, strict=True))
        return self.model(tree_map_only(torch.Tensor, lambda x: copies[id(x)], self.calls))


def _step(model, calls, grad):
    flat = Flat(model, calls)
    with torch.set_grad_enabled(grad):
        return step(flat, flat.given.values(), {})


def compare(batch, grad=True):
    """The status of one compiled call, and the reasons for it."""
    modules, calls = map(list, zip(*batch, strict=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ortgrad.FallbackWarning)
        try:
            actual = _step(ortgrad.ORTModule(Calls(modules)), calls, grad)
        except Exception as error:
            return CRASHES, [brief(f"{type(error).__name__}: {error}")]
    told = [brief(w.message) for w in caught if w.category is ortgrad.FallbackWarning]
    # What falls back may draw PyTorch's own masks.
    for masks in (SameMasks(), *[contextlib.nullcontext()] * bool(told)):
        with masks:
            expected = _step(Calls(modules), calls, grad)

        def again(masks=masks):
            with type(masks)():
                return _step(Calls(modules), calls, grad)

        try:
            assert_same(actual, expected, again=again)
        except AssertionError as error:
            problem = brief(error)
        else:
            return FALLS_BACK if told else IN_ORT, told
    return WRONG, [problem]


def _falls_back(module, call, grad):
    return partial.falls_back(lambda wrap: _step(wrap(Calls([module])), [call], grad))


def _described(module, call, grad):
    settings = {k: x for k, x in vars(module).items() if not k.startswith("_")}
    mode = TRAIN if module.training else EVAL if grad else NO_GRAD
    return {"the mode": mode, **settings, **partial.arguments(*call)}


def outcome(name, settings=FULL):
    worst, reasons, flags, described = IN_ORT, {}, [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for grad, batch in batches(MODULES[name], settings):
            status, why = compare(batch, grad)
            worst = max(worst, status, key=STATUSES.index)
            flags += [status == FALLS_BACK and _falls_back(*sample, grad) for sample in batch]
            described += [_described(*sample, grad) for sample in batch]
            reasons.update(dict.fromkeys(why))
    return Outcome(worst, len(flags), list(reasons), sum(flags), partial.which(described, flags))


def sweep(names=MODULES, settings=FULL):
    return {name: outcome(name, settings) for name in names}


def write_summary(outcomes, settings):
    described = {"dtype": settings.dtype, "most samples for a module in each mode": settings.cap}
    journal.write(SUMMARY, described, "modules", outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    journal.add_arguments(parser)
    parser.add_argument("--cap", type=int, default=FULL.cap, help="the most samples in each mode")
    given = parser.parse_args()
    settings = Settings(given.cap, given.seed, given.dtype)
    outcomes = journal.run(MODULES, lambda name: outcome(name, settings), given)
    if given.write:
        write_summary(outcomes, settings)


if __name__ == "__main__":
    main()
