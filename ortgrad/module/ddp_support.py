"""Support for a `TrainStep` whose module is wrapped in DistributedDataParallel (DDP)."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ortgrad.errors import Source, UnsupportedError


def replica(module: nn.Module) -> nn.Module:
    """The module inside DDP, or the module itself. Other distributed wrappers are refused."""
    inner = module.module if isinstance(module, DistributedDataParallel) else module
    for layer in inner.modules():
        where = Source(type(layer).__name__)
        if isinstance(layer, DistributedDataParallel):
            remedy = "Put it around the whole module, the loss included."
            raise UnsupportedError("it wraps only a part of the module", where, remedy)
        if type(layer).__module__.startswith("torch.distributed"):
            reason = "TrainStep shares gradients only through DistributedDataParallel"
            raise UnsupportedError(reason, where, "Use ORTModule.")
    return inner


@contextlib.contextmanager
def redirected(
    ddp: DistributedDataParallel, call: Callable[..., Any], sync: bool
) -> Iterator[None]:
    """Make DDP run `call` in place of its module. Its buffers, buckets and hooks work as usual."""
    if type(ddp).forward is not DistributedDataParallel.forward or ddp._forward_hooks:
        reason = "it has a forward or a forward hook of its own"
        raise UnsupportedError(reason, Source(type(ddp).__name__), "Move that to its module.")
    vars(ddp)["module"] = _ModuleProxy(ddp.module, call)
    try:
        with contextlib.nullcontext() if sync else ddp.no_sync():
            yield
    finally:
        del vars(ddp)["module"]


class _ModuleProxy:
    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        self._module, self.forward = module, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
