"""Tensors next to a guard page, so that an out-of-bounds read or write stops the process."""

import ctypes
import mmap

import torch

_FILL = 0x7B  # Huge in every type, so an element that is never written stands out.


def guarded(like, side, *, copies=True):
    """Return a tensor whose "start" or "end" is adjacent to a guard page."""
    if not like.numel():
        return torch.empty_like(like)
    page = mmap.PAGESIZE
    room = -(-like.nbytes // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8).fill_(_FILL)
    protect = ctypes.CDLL(None).mprotect
    for offset in (0, page + room):
        assert protect(ctypes.c_void_p(memory.data_ptr() + offset), ctypes.c_size_t(page), 0) == 0
    start = page if side == "start" else page + room - like.nbytes
    tensor = memory[start : start + like.nbytes].view(like.dtype).view(like.shape)
    return tensor.copy_(like) if copies else tensor
