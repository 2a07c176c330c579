"""`ORTModule`, the wrapper that acts as a proxy for the user's module."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal

from torch import nn
from torch.compiler import is_dynamo_compiling, is_exporting

from ortgrad.engine.options import DebugOptions, Options
from ortgrad.errors import UnsupportedError
from ortgrad.module.backend import Backend
from ortgrad.module.compiled_call import CompiledCall
from ortgrad.module.methods import Methods, in_method, unrouted
from ortgrad.module.report import Report
from ortgrad.private_names import Feature, obstacle
from ortgrad.torch_internals import MODULE_METHODS, MODULE_REGISTRIES


def _delegate(name: str) -> Callable[..., Any]:
    def method(self: ORTModule, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.module, name)(*args, **kwargs)
        return self if result is self.module else result

    method.__name__, method.__doc__ = name, f"The module's own `{name}`."
    return method


class _ProxyMeta(type):
    """Lets a module's method find its class's attributes through `type(self)`."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__") or "_wrapped_class" not in vars(cls):
            raise AttributeError(f"type object {cls.__name__!r} has no attribute {name!r}")
        return getattr(cls._wrapped_class, name)


@functools.lru_cache(maxsize=256)
def _proxy_class(base: type, wrapped_class: type) -> type:
    """The subclass of `base` for wrappers of one class of module."""
    names = {
        "_wrapped_class": wrapped_class,
        "__module__": base.__module__,
        "__doc__": base.__doc__,
    }
    return _ProxyMeta(base.__name__, (base,), names)


def _blank(base: type, wrapped_class: type) -> Any:
    """An uninitialised wrapper, for unpickling. Saved wrappers refer to this function by name."""
    return object.__new__(_proxy_class(base, wrapped_class))


@functools.lru_cache(maxsize=1024)
def _through_wrapper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a method of the module into a method of the wrapper."""

    @functools.wraps(function)
    def method(self: ORTModule, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        # With the wrapper as `self`, the method reaches the wrapper's forward and hooks. That is
        # unsafe only if the module has its own attribute `module` or `report`.
        owner = module if hasattr(module, "module") or hasattr(module, "report") else self
        if is_dynamo_compiling() or is_exporting() or self._compiled_methods is None:
            return function(owner, *args, **kwargs)
        return self._compiled_methods.call(function, owner, args, kwargs)

    return method


def _caller(backend: Backend, problem: UnsupportedError | None) -> Callable[..., Any]:
    if problem is None:
        return CompiledCall(backend.policy, backend, restarts=True)

    def in_pytorch(module: nn.Module, args: Any, kwargs: Any) -> Any:
        backend.policy.fall_back(problem)
        return module(*args, **kwargs)

    return in_pytorch


class ORTModule(nn.Module, metaclass=_ProxyMeta):
    """Runs a module's forward and backward passes in ONNX Runtime.

    It is a proxy for the module: parameters, buffers, attributes, methods and `state_dict` keys are
    the module's own, `isinstance` sees the module's class too, and `wrapper.module` is the module.

    Args:
        module: the module to train.
        debug_options: logging, and saving the ONNX graphs.
        fallback: what to do with an operator that ONNX Runtime cannot run, or a break in the
            captured graph. "warn" leaves it to PyTorch and warns once; "never" raises.
        recompute: whether to save less for the backward pass, which then computes more again.
        kernels: "generated" runs the CPU's work in kernels that are made for this model and this
            processor. "standard" uses only ONNX Runtime's own.
    """

    module: nn.Module
    _backend: Backend
    _compiled_methods: Methods | None

    def __init__(
        self,
        module: nn.Module,
        debug_options: DebugOptions | None = None,
        *,
        fallback: Literal["warn", "never"] = "warn",
        recompute: bool = False,
        kernels: Literal["generated", "standard"] = "generated",
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"ORTModule wraps a torch.nn.Module, not {type(module).__name__}")
        debug = DebugOptions() if debug_options is None else debug_options
        options = Options(debug, fallback, recompute, kernels)
        super().__init__()
        del self.__dict__["training"]
        module = module.module if isinstance(module, ORTModule) else module
        wrapped_class: type = type(module)
        object.__dict__["__class__"].__set__(self, _proxy_class(type(self), wrapped_class))
        self._attach(module, options)

    def _attach(self, module: nn.Module, options: Options) -> None:
        backend = Backend(options)
        problem = obstacle(Feature.WRAPPER, type(module).__name__)
        compiled, methods = _caller(backend, problem), None if problem else Methods(module, backend)

        def forward(*args: Any, **kwargs: Any) -> Any:
            # An outer `torch.compile` or export is tracing.
            if is_dynamo_compiling() or is_exporting():
                return module(*args, **kwargs)
            if in_method():
                with unrouted():
                    return compiled(module, args, kwargs)
            return compiled(module, args, kwargs)

        # Trainers read the signature to choose which columns to pass.
        with contextlib.suppress(ValueError):
            forward.__signature__ = inspect.signature(module.forward)  # type: ignore[attr-defined]
        self.__dict__.update(
            module=module, _backend=backend, _forward=forward, _compiled_methods=methods
        )
        self._share_registries()
        if type(self).forward is ORTModule.forward:
            self.__dict__["forward"] = forward

    def _share_registries(self) -> None:
        """Share the module's registries, so that names, keys and later changes are the same."""
        self.__dict__.update({name: self.module.__dict__[name] for name in MODULE_REGISTRIES})

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)

    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        """Bypass global hooks, which would otherwise see both this call and the module's."""
        before = self._forward_pre_hooks or self._backward_pre_hooks
        if before or self._forward_hooks or self._backward_hooks:
            return nn.Module._call_impl(self, *args, **kwargs)
        return self.forward(*args, **kwargs)

    def report(
        self,
        *,
        profile: Callable[[], object] | None = None,
        trace: str | os.PathLike[str] | None = None,
    ) -> Report:
        """What has been compiled so far, and what was left to PyTorch and why.

        Args:
            profile: a function that takes one step with this model. It is called to warm up, once
                or until it compiles nothing more, and then once under the profilers.
            trace: a file to write that step's timeline to. Perfetto and chrome://tracing open it.
        """
        return self._backend.report(profile, trace)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The module's class, which frameworks test and `super()` in its methods needs."""
        return type(self.__dict__.get("module", self))

    def __getattr__(self, name: str) -> Any:
        if "module" not in self.__dict__:
            raise AttributeError(name)
        module = self.module
        attribute = getattr(module, name)
        if isinstance(attribute, types.MethodType) and attribute.__self__ is module:
            return types.MethodType(_through_wrapper(attribute.__func__), self)
        return attribute

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "module":
            raise AttributeError("An ORTModule's module cannot be replaced: wrap the new one.")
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
        return sorted({*dir(type(self)), *dir(self.module)})

    def __repr__(self) -> str:
        return f"ORTModule({self.module!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        rebuilt = "forward", "_forward", "_compiled_methods"
        state = {k: v for k, v in self.__dict__.items() if k not in rebuilt}
        state["_backend"] = self._backend.options
        return _blank, (type(self).__base__, type(self.module)), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._attach(state["module"], state["_backend"])

    def __bool__(self) -> bool:
        return bool(self.module)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.module)  # type: ignore[call-overload]

    def __len__(self) -> int:
        return len(self.module)  # type: ignore[arg-type]

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.module[key] = value  # type: ignore[operator]

    def __delitem__(self, key: Any) -> None:
        del self.module[key]  # type: ignore[operator]
        self._share_registries()  # Sequential renumbers its layers in a new dict.


# A module may override any of these, so the wrapper delegates them.
for _name in (
    "train", "apply", "to", "cpu", "cuda", "half", "float", "double", "bfloat16",
    "state_dict", "load_state_dict", "register_state_dict_pre_hook",
    "register_state_dict_post_hook", "register_load_state_dict_pre_hook", *MODULE_METHODS,
):  # fmt: skip
    setattr(ORTModule, _name, _delegate(_name))
