"""Operators and layers that autocast treats in different ways, on any device."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves


class Autocast(nn.Module):
    def __init__(self, inner, dtype, enabled=True):
        super().__init__()
        self.inner, self.dtype, self.enabled = inner, dtype, enabled

    def forward(self, x, *rest):
        with torch.autocast(x.device.type, self.dtype, self.enabled):
            return self.inner(x, *rest)


def operands(dtype):
    """A batch of matrices in `dtype`, and a float32 matrix."""
    return torch.randn(2, 4, 4).to(dtype).requires_grad_(), torch.randn(4, 4).requires_grad_()


def _labels(x):
    return torch.arange(4, device=x.device)


OPERATORS = {
    "matmul": lambda x, w: (x @ w, w @ w[0], x @ x),
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "addmm": lambda x, w: (torch.addmm(w[0], x[0], w, alpha=2), torch.baddbmm(w, x, x)),
    "einsum": lambda x, w: torch.einsum("bij,jk->bik", x, w),
    "conv": lambda x, w: (F.conv1d(x, w[..., None], w[0]), F.conv_transpose1d(x, w[..., None])),
    "attention": lambda x, w: F.scaled_dot_product_attention(x, x, w.expand(2, 4, 4), w),
    "prelu": lambda x, w: F.prelu(x, w[0]),
    "promotion": lambda x, w: (x + w, x * 2, torch.cat([x[0], w]), torch.stack([x[0], w])),
    "softmax": lambda x, w: (x.softmax(-1), x.log_softmax(1)),
    "reductions": lambda x, w: (x.sum(), x.mean(1), x.cumsum(1), x.norm(dim=1)),
    "product": lambda x, w: x.prod(1),
    "powers": lambda x, w: (x.exp(), x**2, (x.abs() + 1).log(), 1 / (x.abs() + 1)),
    "layer norm": lambda x, w: F.layer_norm(x, [4, 4], w, w),
    "group norm": lambda x, w: F.group_norm(x, 2, w[0], w[1]),
    "batch norm": lambda x, w: F.batch_norm(x, None, None, w[0], w[1], True),
    "cross entropy": lambda x, w: F.cross_entropy(x[0], _labels(x), label_smoothing=0.1),
    "other losses": lambda x, w: (
        F.mse_loss(x[0], w),
        F.smooth_l1_loss(x[0], w),
        F.binary_cross_entropy_with_logits(x[0], w.detach().sigmoid()),
        F.nll_loss(x[0], _labels(x)),
    ),
    "activations": lambda x, w: (F.gelu(x), F.silu(x), F.softplus(x), x.relu(), x.sigmoid()),
    "resampling": lambda x, w: (F.interpolate(x, scale_factor=2), F.avg_pool1d(x, 2)),
    "padding": lambda x, w: (F.pad(x, [1, 1], "reflect"), F.pad(x, [1, 2])),
    "indexing": lambda x, w: (x[:, _labels(x)], F.embedding(_labels(x), w), x.amax(1)),
}


class First(nn.Module):
    """A layer's first result, with `copies` of the input as its arguments."""

    def __init__(self, layer, copies=1):
        super().__init__()
        self.layer, self.copies = layer, copies

    def forward(self, x):
        return tree_leaves(self.layer(*[x] * self.copies))[0]


def _image():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.AvgPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 4))


LAYERS = {
    "mlp": lambda: (nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4)), [5, 8]),
    "image": lambda: (_image(), [4, 3, 6, 6]),
    "attention": lambda: (First(nn.MultiheadAttention(8, 2), 3), [5, 2, 8]),
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu"), [5, 2, 8]),
    "lstm": lambda: (First(nn.LSTM(3, 4)), [5, 2, 3]),
    "gru": lambda: (First(nn.GRU(3, 4)), [5, 2, 3]),
    "rnn": lambda: (First(nn.RNN(3, 4)), [5, 2, 3]),
    "cell": lambda: (First(nn.LSTMCell(3, 4)), [2, 3]),
}
