"""Networks from scaled rows ``(n, *event)`` to features ``(n, size)``.

NaN is an entry that is not there: padding, or with ``gaps`` also one that was not observed.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .network import ResidualMLP

_WIDTH = 32
_FEW_CHANNELS = 4


def filled(x: Tensor, gaps: bool, axis: int = -1) -> Tensor:
    """With ``gaps``, zeros for NaN, and after them along ``axis`` a mark at each of those."""
    return torch.cat([x.nan_to_num(), x.isnan().float()], axis) if gaps else x


def masked_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The mean of ``values (n, length, f)`` under ``weights (n, length)``; 0 without any."""
    return (weights[:, None] @ values)[:, 0] / weights.sum(1, keepdim=True).clamp(min=1e-6)


def _moments(x: Tensor) -> Tensor:
    """Each channel's mean and log sd. They often say the most, and need no training."""
    mean = x.nanmean(1, keepdim=True)
    log_sd = 0.5 * ((x - mean).square().nanmean(1) + 1e-6).log()
    return torch.cat([mean[:, 0], log_sd], -1).nan_to_num()


class MlpEmbedding(nn.Module):
    """A residual network on all entries."""

    size = _WIDTH

    def __init__(self, shape: tuple[int, ...], gaps: bool) -> None:
        super().__init__()
        self.gaps = gaps
        self.net = ResidualMLP(math.prod(shape) * (1 + gaps), self.size)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(filled(x.flatten(1), self.gaps))[0]


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """Which axis of a trace or an image counts its channels, if any: the shorter outer one."""
    if len(shape) > 3:
        raise ValueError(
            f"x has rows of shape {shape}; embedding_net='cnn' takes traces and images, with or "
            "without an axis of channels. Use 'mlp', or a module of your own."
        )
    short, long = sorted([shape[0], shape[-1]])
    is_image = len(shape) == 2 and short > _FEW_CHANNELS and long < 8 * short
    if len(shape) == 1 or is_image:
        return None
    return 0 if shape[0] <= shape[-1] else len(shape) - 1


class ConvEmbedding(nn.Module):
    """Strided convolutions in one or two dimensions.

    The last map says where things are, and the mean of every map what the texture is.
    """

    def __init__(self, shape: tuple[int, ...], gaps: bool) -> None:
        super().__init__()
        self.gaps, self.axis = gaps, channel_axis(shape)
        sides = [side for axis, side in enumerate(shape) if axis != self.axis]
        channels = math.prod(shape) // math.prod(sides) * (1 + gaps)
        convolution = nn.Conv1d if len(sides) == 1 else nn.Conv2d
        self.layers, pooled = nn.ModuleList(), 0
        while not self.layers or math.prod(sides) > 16:
            stride = 4 if math.prod(sides) > 16 ** len(sides) * 8 else 2
            width = _WIDTH if self.layers or len(sides) == 1 else _WIDTH // 2
            kernel = 2 * stride + 1 if len(sides) == 1 or not self.layers else stride + 1
            self.layers.append(convolution(channels, width, kernel, stride, kernel // 2))
            channels, pooled = width, pooled + width
            sides = [math.ceil(side / stride) for side in sides]
        self.size = _WIDTH
        self.head = nn.Linear(channels * math.prod(sides) + pooled, self.size)

    def forward(self, x: Tensor) -> Tensor:
        x = x[..., None] if self.axis is None else x.movedim(1 + self.axis, -1)
        # Channels stay last in memory, where convolutions are fastest.
        maps, pooled = filled(x, self.gaps).movedim(-1, 1), []
        for layer in self.layers:
            maps = functional.silu(layer(maps))
            pooled.append(maps.mean(tuple(range(2, maps.ndim))))
        return self.head(torch.cat([maps.flatten(1), *pooled], -1))


class SequenceEmbedding(nn.Module):
    """A pyramid of gated convolutions over ``(length, channels)``, each level averaged over time.

    Each level is several times shorter than the last, so the cost is linear in the length.
    """

    def __init__(self, shape: tuple[int, ...], gaps: bool) -> None:
        super().__init__()
        self.longest, channels = shape[0], math.prod(shape[1:])
        self.strides = [2 if self.longest <= 64 else 4 if self.longest <= 2048 else 16]
        while len(self.strides) < 2 or self.longest > 4 * math.prod(self.strides):
            self.strides.append(4)
        # The first windows overlap, so that no pair of neighbours is always split.
        self.windows = [2 * self.strides[0], *self.strides[1:]]
        widths = [2 * channels] + [_WIDTH] * (len(self.strides) - 1)
        self.layers = nn.ModuleList(
            nn.Linear(window * width + 2, 2 * _WIDTH)
            for window, width in zip(self.windows, widths, strict=True)
        )
        self.head = nn.Linear(len(self.layers) * _WIDTH, _WIDTH)
        self.size = _WIDTH + 2 * channels

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(*x.shape[:2], -1)
        present = ~x.isnan()
        state, weights = torch.cat([x.nan_to_num(), present.float()], -1), present.any(-1).float()
        length, span, pooled = extents(x)[:, None], 1, []
        for layer, stride, window in zip(self.layers, self.strides, self.windows, strict=True):
            extra, span = -state.shape[1] % stride, span * stride
            weights = functional.pad(weights, (0, extra)).unflatten(1, (-1, stride)).mean(2)
            state = functional.pad(state, (0, 0, 0, extra + window - stride))
            steps = span * torch.arange(weights.shape[1], device=x.device).expand_as(weights)
            places = torch.stack([steps / self.longest, steps / length.clamp(min=1)], -1)
            windows = state.unfold(1, window, stride).mT.flatten(2)
            gate, value = layer(torch.cat([windows, 4 * places.clamp(max=1) - 2], -1)).chunk(2, -1)
            state = functional.silu(gate) * (1 + value)
            pooled.append(masked_mean(state, weights))
            state = state * weights[..., None]
        return torch.cat([self.head(torch.cat(pooled, -1)), _moments(x)], -1)


class SetEmbedding(nn.Module):
    """One network on each element, and its mean over the set (Zaheer et al. 2017)."""

    def __init__(self, shape: tuple[int, ...], gaps: bool) -> None:
        super().__init__()
        self.gaps, channels = gaps, math.prod(shape[1:])
        self.net = ResidualMLP(channels * (1 + gaps), _WIDTH, hidden=_WIDTH, blocks=1)
        self.size = _WIDTH + 2 * channels

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(*x.shape[:2], -1)
        each = self.net(filled(x, self.gaps).nan_to_num())[0]
        return torch.cat([masked_mean(each, (~x.isnan()).any(-1).float()), _moments(x)], -1)


def extents(x: Tensor) -> Tensor:
    """The length of each of ``x (n, length, ...)``, less the steps of NaN at its end."""
    present = (~x.isnan()).reshape(*x.shape[:2], -1).any(-1)
    return (present * torch.arange(1, x.shape[1] + 1, device=x.device)).amax(1)
