"""Resident memory must stay flat. Each bound is a small share of what a leak would add."""

import ctypes
import gc
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import ortgrad

pytestmark = pytest.mark.slow

MEGABYTE = 2**20


def resident():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # glibc keeps freed pages that lie between live blocks.
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth(action, warm_up, count):
    for _ in range(warm_up):
        action()
    before = resident()
    for _ in range(count):
        action()
    return (resident() - before) / MEGABYTE


def make_model(width):
    layers = nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, width)
    return ortgrad.ORTModule(nn.Sequential(*layers), fallback="never")


def test_a_thousand_steps():
    model, x = make_model(256), torch.randn(256, 256)  # Each tensor is a quarter of a megabyte.
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    assert growth(step, 50, 1000) < 5


def test_a_thousand_forwards_with_no_backward():
    model, x = make_model(256), torch.randn(256, 256)
    assert growth(lambda: model(x), 50, 1000) < 5


def test_fifty_models():
    x = torch.randn(256, 1024)  # Each model has 8 megabytes of weights, and as much of gradients.

    def life():
        make_model(1024)(x).square().mean().backward()
        gc.collect()

    threads = len(os.listdir("/proc/self/task"))
    assert growth(life, 5, 50) < 25
    assert len(os.listdir("/proc/self/task")) < threads + 10
