"""Try ortgrad on a PyTorch that lacks one private name: `python -m tests.renamed [PATH ...]`.

Each path gets a forked process, and a line of JSON that says what each feature did. A name is
gone while ortgrad is imported, and then comes back, since PyTorch would have renamed its own uses.
"""

import contextlib
import copy
import importlib
import json
import os
import pkgutil
import sys
import tempfile
import traceback
import warnings

import onnxscript  # noqa: F401  It is slow to import, and uses private names of its own.
import torch
import torch._dynamo
import torch._export.utils
from torch import nn
from torch.utils.checkpoint import checkpoint

import ortgrad
from ortgrad import private_names
from tests.eager_check import compare, rand

MODULES = ["module.wrapper", "module.train_step", "checking.modules", "export.export_gradients"]
MODULES += ["export.from_torch.training"]


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3))

    def forward(self, x):
        return super().forward(x).sin().sum()


class Checkpointed(Net):
    def forward(self, x):
        return checkpoint(self[0], x, use_reentrant=False)


@contextlib.contextmanager
def without(path):
    """Names that C code or a base class defines cannot be deleted, so they are hidden."""
    parent, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(parent)

    def read(holder, attribute, *default):
        mine = holder is owner or (isinstance(owner, type) and isinstance(holder, owner))
        if mine and attribute == name:
            raise AttributeError(name)
        return getattr(holder, attribute, *default)

    # PyTorch itself calls into torch._C while ortgrad registers its operators.
    plain = isinstance(owner, type(sys)) and owner is not torch._C
    if plain and name in vars(owner) and not hasattr(owner, "__getattr__"):
        value = vars(owner).pop(name)
        try:
            yield
        finally:
            setattr(owner, name, value)
    elif owner is torch.ops.aten:
        value, stock = getattr(owner, name), type(owner).__getattr__
        delattr(owner, name)
        type(owner).__getattr__ = lambda ns, op: stock(ns, "gone" if op == name else op)
        importlib.import_module("ortgrad.capture.translations")  # Otherwise loaded lazily.
        yield
        type(owner).__getattr__ = stock
        setattr(owner, name, value)
    else:
        private_names.getattr = read
        yield


def wrapper(fallback, net=Net):
    module = net()
    wrapped = ortgrad.ORTModule(module, fallback=fallback, kernels="standard")
    eager = copy.deepcopy(module)
    for _ in range(2):
        compare(wrapped, eager, rand(4, 3))
    return wrapped.report()


def train_step():
    module = Net()
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    ortgrad.TrainStep(module, optimizer, kernels="standard")(torch.randn(4, 3))


def export():
    with tempfile.TemporaryDirectory() as folder:
        ortgrad.export_gradients(Net().eval(), (torch.randn(4, 3),), f"{folder}/net.onnx")


FEATURES = {
    "warn": lambda: wrapper("warn"),
    "never": lambda: wrapper("never"),
    "checkpoint": lambda: wrapper("warn", Checkpointed),
    "TrainStep": train_step,
    "export": export,
}


def outcome(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            action()
        except ortgrad.UnsupportedError as error:
            return f"refused: {error}"
        except Exception:
            return f"crashed: {traceback.format_exc()}"
    told = [w.message for w in caught if w.category in (ortgrad.FallbackWarning, RuntimeWarning)]
    return f"warned: {told[0]}" if told else "worked"


def load():
    for name in MODULES:
        importlib.import_module(f"ortgrad.{name}")


def main(paths):
    for path in paths:
        if os.fork() == 0:
            with without(path):
                found = {"import": outcome(load)}
            found |= {name: outcome(action) for name, action in FEATURES.items()}
            print(json.dumps([path, found]), flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main(sys.argv[1:])
