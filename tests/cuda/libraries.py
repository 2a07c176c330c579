"""CPU kernels for the operators that PyTorch has only on CUDA, so that library calls give numbers.

Each has the real one's schema, layouts and demands, and its backward reads what its forward saved.
test_library_on_standins.py holds the calls to the real operators' own checks.
"""

import functools
import math

import torch
from torch.backends import cuda

from ortgrad.capture.attention import Kernel, Signature
from ortgrad.capture.modes import outside_capture

aten = torch.ops.aten
_LAYERS = aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru


@functools.cache
def install():
    """For the rest of the process. Nothing but a library call reaches these on the CPU."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in _KERNELS.items():
        library.impl(name, kernel, "CPU")
    for method in (chosen, fused_kernels):
        setattr(Signature, method.__name__, _on_the_cpu(method))
    return library


def _on_the_cpu(method):
    real = getattr(Signature, method.__name__)
    return lambda s: (method if s.device.type == "cpu" else real)(s)


def fused_kernels(s):
    """By an A100's rules, except that every kernel takes float32, whose numbers show more."""
    query, key, value, *mask = s.shapes
    aligned = not (query[3] % 8 or value[3] % 8)
    takes = {
        Kernel.FLASH: not mask and query[3] == value[3] and (not s.causal or query[2] == key[2]),
        Kernel.EFFICIENT: aligned and query[1] == key[1],
        Kernel.CUDNN: aligned and not any(s.requires_grad[3:]),
    }
    return [kernel for kernel, fits in takes.items() if fits]


def chosen(s):
    flags = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled
    return next((kernel for kernel in fused_kernels(s) if flags[kernel - 1]()), Kernel.MATH)


def _scores(q, k, mask, causal, scale):
    assert all(x.stride(3) == 1 and x.data_ptr() % 16 == 0 for x in (q, k))
    scores = q.double() @ _repeated(k, q).mT * scale
    scores = scores if mask is None else scores + mask
    hidden = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(hidden, -math.inf) if causal else scores


def _repeated(x, q):
    return x.double().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _kept(shape, p, seed):
    if not p:
        return 1
    return (torch.rand(shape, generator=torch.Generator().manual_seed(int(seed))) >= p) / (1 - p)


def _rows_first(x, like):
    return x.to(like.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _attend(q, k, v, mask, p, causal, scale, seed):
    scores = _scores(q, k, mask, causal, scale)
    sums = scores.logsumexp(3).nan_to_num(math.nan, math.inf, math.inf)
    weights = (scores - sums[..., None]).exp() * _kept(scores.shape, p, seed)
    return _rows_first(weights @ _repeated(v, q), q), sums.float()


def _attend_backward(dy, q, k, v, mask, y, sums, p, causal, scale, seed):
    assert sums.is_contiguous() and y.transpose(1, 2).is_contiguous()
    weights = (_scores(q, k, mask, causal, scale) - sums[:, :, : q.shape[2], None]).exp()
    dy, kept = dy.double(), _kept(weights.shape, p, seed)
    d_scores = weights * (dy @ _repeated(v, q).mT * kept - (dy * y).sum(3, keepdim=True))
    dk, dv = d_scores.mT @ q.double() * scale, (weights * kept).mT @ dy
    dk, dv = (d.unflatten(1, (k.shape[1], -1)).sum(2) for d in (dk, dv))
    dq = d_scores @ _repeated(k, q) * scale
    return *(_rows_first(d, q) for d in (dq, dk, dv)), d_scores.to(q.dtype)


def _draw(p):
    return torch.randint(2**62, ()) if p else torch.tensor(0)


def _flash(q, k, v, p=0.0, causal=False, debug=False, *, scale):
    assert q.shape[3] % 8 == 0
    state = torch.stack([_draw(p), torch.tensor(4)])
    y, sums = _attend(q, k, v, None, p, causal, scale, state[0])
    unused = torch.zeros((), dtype=torch.uint64)
    return y, sums, None, None, q.shape[2], k.shape[2], state.view(torch.uint64), unused, y[:0]


def _flash_backward(dy, q, k, v, y, sums, _q, _k, rows, keys, p, causal, state, unused, *, scale):
    assert (rows, keys, sums.shape) == (q.shape[2], k.shape[2], q.shape[:3])
    assert state.dtype == torch.uint64 and (not p or state.view(torch.int64)[1] == 4)
    seed = state.view(torch.int64)[0]
    return _attend_backward(dy, q, k, v, None, y, sums, p, causal, scale, seed)[:3]


def _check_efficient(q, k, mask):
    assert q.shape[1] == k.shape[1]
    if mask is not None:
        assert mask.shape == (*q.shape[:3], k.shape[2]) and mask.dtype == q.dtype
        assert mask.stride(3) == 1 and not any(step % 8 for step in mask.stride()[:3])


def _efficient(q, k, v, mask, saves, p=0.0, causal=False, *, scale):
    _check_efficient(q, k, mask)
    seed = torch.tensor(torch.initial_seed() % 2**63)
    y, sums = _attend(q, k, v, mask, p, causal, scale, seed)
    sums = torch.nn.functional.pad(sums, [0, -q.shape[2] % 32], value=math.inf)
    return y, sums if saves else sums[..., :0], seed, torch.tensor(0)


def _efficient_backward(dy, q, k, v, mask, y, sums, seed, _, p, wanted, causal=False, *, scale):
    _check_efficient(q, k, mask)
    assert sums.shape[2] % 32 == 0
    *found, d_scores = _attend_backward(dy, q, k, v, mask, y, sums, p, causal, scale, seed)
    return *found, d_scores if wanted[3] else None


def _cudnn(q, k, v, mask, saves, p=0.0, causal=False, debug=False, *, scale):
    y, sums = _attend(q, k, v, mask, p, causal, scale, seed := _draw(p))
    sums = sums[..., None] if saves else None
    return y, sums, None, None, q.shape[2], k.shape[2], seed, torch.tensor(4), None


def _cudnn_backward(dy, q, k, v, y, sums, seed, offset, mask, _q, _k, *rest, scale):
    rows, keys, p, causal = rest
    assert (rows, keys, sums.shape) == (q.shape[2], k.shape[2], (*q.shape[:3], 1))
    assert not p or offset == 4
    return _attend_backward(dy, q, k, v, mask, y, sums[..., 0], p, causal, scale, seed)[:3]


def _views(flat, weights):
    """Matrices come first. After them is a gap, which stands for biases that must be zero."""
    order = sorted(range(len(weights)), key=lambda i: -weights[i].dim())
    *parts, gap = flat.split([*(weights[i].numel() for i in order), _gap(weights)])
    assert not gap.any()
    return [parts[order.index(i)].view(w.shape) for i, w in enumerate(weights)]


def _gap(weights):
    return 0 if any(w.dim() == 1 for w in weights) else 16


def _flatten_weight(weights, each, inputs, *_):
    assert weights[0].shape[1] == inputs
    flat = weights[0].new_zeros(sum(w.numel() for w in weights) + _gap(weights))
    for w, view in zip(weights, _views(flat, weights), strict=True):
        w.set_(view.copy_(w))
    return flat


def _layers(x, h, c, weights, each, settings):
    mode, hidden, projected, layers, batch_first, dropout, _, bidirectional = settings[:8]
    assert hidden == (h if c is None else c).shape[2] and h.shape[2] == (projected or hidden)
    states = h.double() if c is None else [h.double(), c.double()]
    given = x.double(), states, [w.double() for w in weights], each > 3, layers, dropout
    found = _LAYERS[mode].input(*given, True, bidirectional, batch_first)
    return [y.to(x.dtype) for y in found]


def _reserve(x):
    return torch.arange(7 * x.numel()).to(torch.uint8)


def _rnn(x, weights, each, flat, h, c, *settings):
    found = outside_capture(lambda: _layers(x, h, c, _views(flat, weights), each, settings))
    reserve = _reserve(x if settings[6] else x[:0])
    return *[*found, x.new_empty(0)][:3], reserve, flat


def _rnn_backward(x, weights, each, flat, h, c, y, dy, dh, dc, *settings):
    *settings, reserve, wanted = settings
    assert torch.equal(reserve, _reserve(x)), "an earlier backward pass has spoilt the reserve"
    reserve.zero_()

    def gradients():
        given = [v if v is None else v.detach().requires_grad_() for v in (x, h, c)]
        given += [w.detach().requires_grad_() for w in _views(flat, weights)]
        results = _layers(*given[:3], given[3:], each, settings)
        assert torch.equal(results[0], y)
        seeds = [pair for pair in zip(results, (dy, dh, dc), strict=False) if pair[1] is not None]
        torch.autograd.backward(*zip(*seeds, strict=True))
        return [
            v if v is None else torch.zeros_like(v) if v.grad is None else v.grad for v in given
        ]

    found = outside_capture(gradients)
    return *found[:3], found[3:] if wanted[3] else []


_KERNELS = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_cudnn_rnn_flatten_weight": _flatten_weight,
    "_cudnn_rnn": _rnn,
    "_cudnn_rnn_backward": _rnn_backward,
}
