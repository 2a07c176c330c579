"""`ORTModule`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, Self

from torch import nn
from torch.compiler import is_dynamo_compiling

from ortgrad.module.compiled import CompiledCall
from ortgrad.module.fallback import Policy

# The wrapper holds these very objects, so names, keys and later changes are the module's own.
_SHARED = (
    "_parameters",
    "_buffers",
    "_non_persistent_buffers_set",
    "_modules",
    "_load_state_dict_post_hooks",
)


class ORTModule(nn.Module):
    """Runs a module's forward and backward passes in ONNX Runtime.

    It stands in for the module: parameters, buffers, attributes and `state_dict` keys are the
    module's own, and `wrapper.module` is the module itself.

    Args:
        module: the module to train.
        debug_options: reserved; must be None.
        fallback: what to do with an operator that ONNX Runtime cannot run, or a break in the
            captured graph. "warn" leaves it to PyTorch and warns once; "never" raises.
    """

    module: nn.Module

    def __init__(
        self,
        module: nn.Module,
        debug_options: None = None,
        *,
        fallback: Literal["warn", "never"] = "warn",
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"ORTModule wraps a torch.nn.Module, not {type(module).__name__}")
        if debug_options is not None:
            raise TypeError(f"debug_options must be None, not {debug_options!r}")
        module = module.module if isinstance(module, ORTModule) else module
        super().__init__()
        del self.__dict__["training"]
        self.__dict__.update({name: module.__dict__[name] for name in _SHARED})
        self.__dict__.update(module=module, _compiled=CompiledCall(Policy(fallback)))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # An outer wrapper is capturing this one.
            return self.module(*args, **kwargs)
        return self._compiled(self.module, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if "module" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ or name == "forward" or "module" not in self.__dict__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if name in self.__dict__:
            object.__delattr__(self, name)
        else:
            delattr(self.module, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.module)})

    def __repr__(self) -> str:
        return f"ORTModule({self.module!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_compiled": self._compiled.policy.fallback}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _compiled=CompiledCall(Policy(state["_compiled"])))

    # A module may override any of these, so they must be its own.

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self.module.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.module._apply(*args, **kwargs)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.module._load_from_state_dict(*args, **kwargs)
