"""Functions that ONNX Runtime's CUDA kernels cannot take as they are."""

import torch
from torch.nn import functional as F

# Functions of a 3-D tensor, whose stock kernels would upload tables through pinned memory.
PINNING = {
    "uneven cat": lambda x: torch.cat([x, x[:, :1].sin(), x[:, 1:], x * 2, x[:, :2], -x], 1),
    "uneven split": lambda x: torch.mul(*x.split([1, x.shape[2] - 1], 2)),
    "long stack": lambda x: torch.stack([x * i for i in range(35)], 1),
    "many parts": lambda x: sum(part * i for i, part in enumerate(x[0, 0, :5].repeat(7).split(1))),
    "batches that broadcast": lambda x: x[:, None] @ x.mT[None],
    "a matrix times a batch": lambda x: x[0].T @ x,
    "vectors": lambda x: (x @ x[0, 0]).sum() + x[0, :, 0] @ x + (x[0] @ x[0, 0]) @ x[0],
    "six indices": lambda x: x[None, None, None].index_put([(x[0, 0, :1] > 9).long()] * 6, x.sum()),
}
# Functions of a tensor of shape [2, 1, 3, 1, 2, 1, 2, 2, 3].
NINE_AXES = {
    "broadcast": lambda x: x * x[:, :, :1, :, :1].transpose(0, 3) + x[0, 0, 0, 0, 0, 0, 0, 0],
    "where": lambda x: torch.where(x[:1, :, :, :, :, :, :1] > 0, x.transpose(1, 2), 0.5),
    "expand": lambda x: x.expand(2, 2, 3, 3, 2, 2, 2, 2, 3) * 2,
    "reductions": lambda x: x.sum((0, 4, 7)) + x.amax((2, 6, 8)).mean() + x.norm(dim=(0, 6)).sum(),
    "permute": lambda x: x.repeat(1, 2, 1, 2, 1, 2, 1, 1, 1).permute(8, 6, 4, 2, 0, 7, 5, 3, 1) * 2,
    "pad": lambda x: F.pad(x, (1, 2, 0, 1), value=3)[1:, :, ::2],
    "extremes": lambda x: x.max(2, keepdim=True).values + x.topk(2, -1).values.sum(),
    "softmax": lambda x: x.softmax(2).flip(0, 4).cumsum(6),
    "products": lambda x: x @ x.transpose(1, 2).mT,
}
