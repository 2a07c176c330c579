"""Checks on data. If one fails, the call is repeated in PyTorch, which raises eager's error."""

from __future__ import annotations

import torch
from onnx_ir import Value

import ortgrad.capture.assertions  # noqa: F401
from ortgrad.capture.translator import Translator, translation
from ortgrad.graph.checks import require


@translation(torch.ops.ortgrad.checked.default)
def checked(op: Translator, x: Value, fault: Value, error: str, message: str) -> Value:
    return require(op, x, op.Not(fault))
