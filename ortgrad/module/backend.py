"""The TorchDynamo backend."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from ortgrad import torch_internals as internals
from ortgrad.capture.partition import Partition, partition
from ortgrad.errors import OrtgradError
from ortgrad.module.fallback import Policy
from ortgrad.module.runner import Runner
from ortgrad.runtime.ort import ort


class Backend:
    """Compiles the graphs that Dynamo captures from one model."""

    def __init__(self, policy: Policy) -> None:
        ort()
        self.policy = policy
        self.partitions: list[Partition] = []

    def __call__(self, module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        # Errors and warnings wait for the call: raised here, Dynamo would wrap or swallow them.
        try:
            compiler = functools.partial(Runner, policy=self.policy)
            result = partition(module, internals.detect_fake_mode(examples), compiler)
        except OrtgradError as error:
            return functools.partial(_raise, error)
        self.partitions.append(result)
        forward, untold = result.module.forward, list(result.fallbacks)

        def call(*args: Any) -> Any:
            while untold:
                self.policy.fall_back(untold[0])
                del untold[:1]
            return forward(*args)

        return call


def _raise(error: OrtgradError, *args: Any) -> None:
    raise error


def torch_compile_backend(
    module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`torch.compile(module, backend="ortgrad", options={"fallback": "never"})`."""
    options = dict(options or {})
    policy = Policy(options.pop("fallback", "warn"))
    if options:
        raise ValueError(f"the ortgrad backend has no option {next(iter(options))!r}")
    return Backend(policy)(module, examples)
