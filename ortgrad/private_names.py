"""Looking up PyTorch's private names, so that a missing one disables only what needs it."""

from __future__ import annotations

import enum
import pkgutil
import warnings
from typing import Any

import torch

from ortgrad.errors import Source, UnsupportedError


class Feature(enum.Flag):
    WRAPPER = enum.auto()
    TRAIN_STEP = enum.auto()
    CHECK = enum.auto()
    EXPORT = enum.auto()
    DYNAMO = WRAPPER | TRAIN_STEP | CHECK
    TRACER = DYNAMO | EXPORT


NAMES: dict[str, Feature] = {}  # Every path looked up so far, and the features that need it.
_missing: set[str] = set()
_ABSENT: Any = object()
_REMEDY = "Upgrade ortgrad, or install an earlier PyTorch."


class Absent(type):
    """A placeholder for a missing name. Imports can subclass it, but calling it raises an error."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, key: Any) -> Any:
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError(_lacks([cls.path]), remedy=_REMEDY)


def absent(path: str) -> Any:
    return Absent("Absent", (), {"path": path})


def needed(path: str, features: Feature, sample: object = None) -> Any:
    """Look up a path that the features need. An instance attribute is read from `sample`."""
    target = _look_up(path, features, sample)
    return absent(path) if target is _ABSENT else target


def optional(path: str, otherwise: Any, cost: str = "") -> Any:
    """Look up a path, or else return `otherwise` and warn of its `cost`, if there is one."""
    target = _look_up(path, Feature(0))
    if target is not _ABSENT:
        return target
    if cost:
        warnings.warn(f"ortgrad: {_lacks([path])}, so {cost}.", RuntimeWarning, stacklevel=2)
    return otherwise


def obstacle(feature: Feature, user: str) -> UnsupportedError | None:
    """The error that says why the feature cannot work on this PyTorch, or None if it can."""
    paths = sorted(path for path in _missing if feature & NAMES[path])
    return UnsupportedError(_lacks(paths), Source(user), _REMEDY) if paths else None


def require(feature: Feature, user: str) -> None:
    if error := obstacle(feature, user):
        raise error


def _look_up(path: str, features: Feature, sample: object = None) -> Any:
    NAMES[path] = NAMES.get(path, features) | features
    owner, _, name = path.rpartition(".")
    try:
        return getattr(pkgutil.resolve_name(owner) if sample is None else sample, name)
    except (ImportError, AttributeError):
        _missing.add(path)
        return _ABSENT


def _lacks(paths: list[str]) -> str:
    return f"PyTorch {torch.__version__} has no {' and no '.join(paths)}"
