"""Asking, during translation, whether the graph's target can call PyTorch's own kernels."""

from __future__ import annotations

import contextlib
import contextvars
import enum
from collections.abc import Callable, Iterator

import torch


class Family(enum.StrEnum):
    """A group of library calls that is tested, and then enabled, as a whole."""

    ATTENTION = "attention"
    CONVOLUTION = "convolutions"
    CTC = "the CTC loss"
    FOURIER = "Fourier transforms"
    GRID_SAMPLE = "grid sampling"
    GROUPED_PRODUCTS = "grouped products"
    LINEAR = "linear layers"
    MAX_POOL = "max pools"
    RECURRENCE = "recurrent layers"
    SCANS = "running sums and products"
    SCATTER_ADD = "scatters that add"
    TRIANGLES = "triangular systems"


Offer = Callable[[Family, torch.dtype, torch.device], bool]
_offer = contextvars.ContextVar[Offer | None]("offer", default=None)


@contextlib.contextmanager
def offering(offer: Offer) -> Iterator[None]:
    """Let `offer` decide on library calls in this block. Elsewhere, as in export, none is used."""
    token = _offer.set(offer)
    try:
        yield
    finally:
        _offer.reset(token)


def is_offered(family: Family, dtype: torch.dtype, device: torch.device) -> bool:
    offer = _offer.get()
    return offer is not None and offer(family, dtype, device)
