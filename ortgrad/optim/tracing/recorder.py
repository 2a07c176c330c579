"""Recording the PyTorch calls of an optimizer's step, whose numbers may be graph values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from onnx_ir import DataType, Value
from torch import Tensor

from ortgrad.capture.recorder import Recorder
from ortgrad.capture.symbolic import onnx_dtype
from ortgrad.errors import UnsupportedError
from ortgrad.optim.tracing.scalars import Scalar
from ortgrad.optim.tracing.value_numbering import ValueNumbering
from ortgrad.torch_internals import pytree

# For a factor that must be a plain number, the position of the operand that it multiplies.
_FACTORS = {
    ("add", "alpha"): 1, ("sub", "alpha"): 1, ("addcmul", "value"): 1, ("addcdiv", "value"): 1,
    ("addmm", "beta"): 0, ("addmm", "alpha"): 1, ("baddbmm", "beta"): 0, ("baddbmm", "alpha"): 1,
}  # fmt: skip
_FILLS = {"full": 1, "full_like": 1, "new_full": 2}  # The position of the number.


class StepRecorder(Recorder):
    """`choose` takes the index of each new condition, and returns the branch to follow."""

    def __init__(self, numbering: ValueNumbering, choose: Callable[[int], bool]) -> None:
        super().__init__()
        self._numbering, self._choose = numbering, choose
        self.gradients: dict[int, Tensor | None] = {}  # The keys are the parameters' ids.
        self.decisions: dict[int, tuple[Value, bool]] = {}  # The keys are value numbers.

    def decide(self, condition: Value) -> bool:
        number = self._numbering.of(condition)
        if number not in self.decisions:
            self.decisions[number] = condition, self._choose(len(self.decisions))
        return self.decisions[number][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "profiler":
            return func(*args, **kwargs or {})
        return super().__torch_dispatch__(func, types, args, kwargs)

    def call(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name == "grad":
            return self.gradients.get(id(args[0]))
        if name == "grad=":
            self.gradients[id(args[0])] = args[1]
            return None
        if name == "data=" and id(args[0]) in self.lifted:
            self.lifted[id(args[0])] = args[0], self.lift(args[1])
            return None
        if name in ("item", "__bool__"):
            return self._read_number(self.lift(args[0]), name)
        if name.startswith("_foreach_"):
            return self._foreach(name.removeprefix("_foreach_"), args, kwargs)
        args, kwargs = pytree.tree_map_only(Tensor, self.lift, (list(args), kwargs))
        with self._inside("other"):
            leaves = pytree.tree_leaves((args, kwargs))
            factors = (x for key, x in kwargs.items() if (name.rstrip("_"), key) in _FACTORS)
            varies = any(type(x) is Scalar for x in leaves) or any(map(torch.is_tensor, factors))
        if varies:
            with self._inside("other"):
                return self._with_scalars(name, func, args, kwargs)
        return super().call(name, func, args, kwargs)

    def _read_number(self, x: Tensor, name: str) -> Any:
        if x.numel() != 1:
            raise RuntimeError(f"a tensor of {x.numel()} elements is no number")
        value = self.op.reshape(self.value(x), [])
        if name == "__bool__" or x.dtype == torch.bool:
            return self.decide(self.op.cast(value, DataType.BOOL))
        return Scalar(self, value, is_int=not x.is_floating_point())

    def _foreach(self, name: str, args: Any, kwargs: Any) -> Any:
        """Record a `torch._foreach_` call as the method of each tensor in turn."""
        name = {"maximum_": "clamp_min_", "minimum_": "clamp_max_"}.get(name, name)
        name = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name)
        count = len(next(x for x in args if isinstance(x, list | tuple)))
        results = []
        for i in range(count):
            operands = [x[i] if isinstance(x, list | tuple) else x for x in args]
            keywords = {k: x[i] if isinstance(x, list | tuple) else x for k, x in kwargs.items()}
            if name.startswith("addc") and len(operands) > 3:
                keywords["value"] = operands.pop()
            method = getattr(Tensor if isinstance(operands[0], Tensor) else torch, name)
            results.append(self.call(name, method, operands, keywords))
        return None if name.endswith("_") else tuple(results)

    def _with_scalars(self, name: str, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Pass each `Scalar` as a 0-d tensor, and give the result eager's dtype."""
        if name in ("tensor", "as_tensor", "scalar_tensor") and type(args[0]) is Scalar:
            default = torch.int64 if args[0].is_int else torch.get_default_dtype()
            return self._tensor(args[0], kwargs.get("dtype") or default, kwargs.get("device"))
        if name in _FILLS:
            fill = kwargs.pop("fill_value") if "fill_value" in kwargs else args.pop(_FILLS[name])
            blank = func(*args, fill_value=0 if isinstance(fill, int) else 0.0, **kwargs)
            return blank.fill_(self._tensor(fill, blank.dtype, blank.device))
        leaves = pytree.tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        floats = [x for x in tensors if x.is_floating_point()]
        types = [x.dtype for x in [x for x in floats if x.dim()] or floats]
        all_integers = all(x.is_int for x in leaves if type(x) is Scalar)
        types = types or [torch.int64 if all_integers else torch.get_default_dtype()]
        dtype = functools.reduce(torch.promote_types, types)
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        device = tensors[0].device if tensors else None
        args, kwargs = pytree.tree_map(
            lambda x: self._tensor(x, wide, device) if type(x) is Scalar else x, (args, kwargs)
        )
        for key in [key for key, x in kwargs.items() if isinstance(x, Tensor)]:
            if (position := _FACTORS.get((name.rstrip("_"), key))) is not None:
                if position == 0 and name.endswith("_"):
                    args[0].mul_(kwargs.pop(key))
                    continue
                operand = args[position]
                # A matrix product needs operands of one type. Other operands are widened, so that
                # half precision is rounded only once.
                widens = isinstance(operand, Tensor) and "mm" not in name
                args[position] = (operand.to(wide) if widens else operand) * kwargs.pop(key)
        result = func(*args, **kwargs)
        fresh = isinstance(result, Tensor) and all(result is not x for x in tensors)
        return result.to(dtype) if fresh and result.dtype == wide else result

    def _tensor(self, x: Any, dtype: torch.dtype, device: Any) -> Tensor:
        if type(x) is not Scalar:
            raise UnsupportedError("its step makes a tensor from numbers that change")
        with self.paused():
            fake = torch.empty((), dtype=dtype, device=device)
        self._create(fake, self.op.cast(x.value, onnx_dtype(dtype)), needs_grad=False)
        return fake
