"""Workloads with Fourier transforms: neural operators, and a speech recogniser."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Workload


def _weight(width: int, *modes: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(width, width, *modes, dtype=torch.cfloat) / width)


class SpectralConv1d(nn.Module):
    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.modes, self.weight = modes, _weight(width, modes)

    def forward(self, x: Tensor) -> Tensor:
        spectrum, m = torch.fft.rfft(x), self.modes
        mixed = torch.zeros_like(spectrum)
        mixed[..., :m] = torch.einsum("bix,iox->box", spectrum[..., :m], self.weight)
        return torch.fft.irfft(mixed, n=x.size(-1))


class SpectralConv2d(nn.Module):
    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.modes = modes
        self.positive, self.negative = _weight(width, modes, modes), _weight(width, modes, modes)

    def forward(self, x: Tensor) -> Tensor:
        spectrum, m = torch.fft.rfft2(x), self.modes
        mixed = torch.zeros(spectrum.shape, dtype=torch.cfloat, device=x.device)
        mixed[:, :, :m, :m] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :m, :m], self.positive)
        mixed[:, :, -m:, :m] = torch.einsum(
            "bixy,ioxy->boxy", spectrum[:, :, -m:, :m], self.negative
        )
        return torch.fft.irfft2(mixed, s=(x.size(-2), x.size(-1)))


class NeuralOperator(nn.Module):
    """A Fourier neural operator, on fields whose channels come last."""

    def __init__(self, axes: int, width: int, modes: int, layers: int) -> None:
        super().__init__()
        spectral, local = [(SpectralConv1d, nn.Conv1d), (SpectralConv2d, nn.Conv2d)][axes - 1]
        self.lift = nn.Linear(axes + 1, width)
        self.spectral = nn.ModuleList(spectral(width, modes) for _ in range(layers))
        self.local = nn.ModuleList(local(width, width, 1) for _ in range(layers))
        self.project = nn.Sequential(nn.Linear(width, 128), nn.GELU(), nn.Linear(128, 1))

    def forward(self, field: Tensor, target: Tensor) -> Tensor:
        x = self.lift(field).movedim(-1, 1)
        for spectral, local in zip(self.spectral, self.local, strict=True):
            x = F.gelu(spectral(x) + local(x))
        return F.mse_loss(self.project(x.movedim(1, -1)), target)


def fields(batch: int, *grid: int) -> tuple[Tensor, ...]:
    return torch.randn(batch, *grid, len(grid) + 1), torch.randn(batch, *grid, 1)


class Recogniser(nn.Module):
    """A log-mel front end, a strided convolution and a recurrent encoder, trained by CTC."""

    window: Tensor
    filters: Tensor

    def __init__(self, n_fft: int, mels: int, width: int, layers: int, classes: int) -> None:
        super().__init__()
        self.n_fft, self.hop = n_fft, n_fft * 2 // 5
        self.register_buffer("window", torch.hann_window(n_fft))
        self.register_buffer("filters", _mel_filters(n_fft // 2 + 1, mels))
        self.subsample = nn.Conv1d(mels, width, 3, stride=2, padding=1)
        self.encoder = nn.GRU(width, width, layers, batch_first=True, bidirectional=True)
        self.head, self.loss = nn.Linear(2 * width, classes), nn.CTCLoss(zero_infinity=True)

    def forward(self, audio: Tensor, samples: Tensor, text: Tensor, letters: Tensor) -> Tensor:
        spectrum = torch.stft(audio, self.n_fft, self.hop, window=self.window, return_complex=True)
        features = (self.filters @ spectrum.abs() ** 2 + 1e-6).log()
        x = self.encoder(F.gelu(self.subsample(features)).mT)[0]
        frames = samples // self.hop // 2 + 1
        return self.loss(self.head(x).log_softmax(-1).transpose(0, 1), text, frames, letters)


def _mel_filters(bins: int, mels: int) -> Tensor:
    """Triangles that are evenly spaced in pitch, up to 8 kHz."""
    pitch = torch.linspace(0, 8000 / 700, bins).log1p()
    return (1 - (pitch / pitch[-1] * (mels + 1) - torch.arange(1, mels + 1)[:, None]).abs()).relu()


def speech(batch: int, samples: int, letters: int, classes: int) -> tuple[Tensor, ...]:
    lengths = [torch.randint(n // 2, n + 1, (batch,)) for n in (samples, letters)]
    text = torch.randint(1, classes, (batch, letters))
    return torch.randn(batch, samples), lengths[0], text, lengths[1]


SIGNALS: dict[str, Callable[[], Workload]] = {
    "fno_1d": lambda: (NeuralOperator(1, 64, 16, 4), fields(20, 1024)),
    "fno_2d": lambda: (NeuralOperator(2, 32, 12, 4), fields(16, 64, 64)),
    "ctc": lambda: (Recogniser(400, 80, 256, 2, 32), speech(8, 80000, 60, 32)),
}
