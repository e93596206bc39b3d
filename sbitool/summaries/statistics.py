"""A bank of summary statistics of long rows, which needs no training."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._random import Stream
from .._tensors import as_floats, padded
from .._threads import side_by_side

# These fix the meaning of each statistic, and so are part of the posterior file's format.
_LEVELS = (0.0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1.0)
_STEPS = (-4, -3, -2.4, -1.9, -1.5, -1.1, -0.7, -0.25, 0.25, 0.7, 1.1, 1.5, 1.9, 2.4, 3, 4)
_LAGS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64)
_ORDERS = (1, 2, 4, 8)
_BANDS = _STRETCHES = 8
_WINDOW, _PATTERNS = 4, 48
_MOST_CROSSED = 6  # with more channels than this, only neighbours are compared
_LARGEST = 1e30  # a sum of these still fits in float32
_TINY = 1e-6
_BLOCK = 2**16

# Names, and values (n, channels, names). With (n, names) they belong to no one channel.
Group = tuple[list[str], Tensor]


class Statistics(nn.Module):
    """Maps rows ``(n, *shape)`` to finite statistics ``(n, size)``, on the rows' device.

    The longest axis of ``shape`` holds the steps of a series, or independent draws, and the others
    hold channels. Rows may have any length along it. NaN is a gap, and inf a very large value.
    Location and scale are statistics of their own, and the rest are taken after removing them, so
    nothing is fitted and no row affects another.

    Args:
        shape: Of one row.
        ordered: Whether to include the statistics that depend on the order of the entries.
        order_free: Whether to include those that do not.

    Attributes:
        names: Each statistic in words, such as ``"the lag-1 autocorrelation"``.
        order_free: How many of them, at the front, stay the same when the entries are shuffled.
    """

    steps: Tensor
    blends: Tensor
    patterns: Tensor

    def __init__(
        self, shape: tuple[int, ...], ordered: bool = True, order_free: bool = True
    ) -> None:
        super().__init__()
        shape = tuple(shape) or (1,)
        self.axis, self.length, self.ordered = shape.index(max(shape)), max(shape), ordered
        self._has_order_free = order_free
        self.channels = channels = math.prod(shape) // self.length
        self.lags = [lag for lag in _LAGS if lag <= max(1, self.length // 3)]
        self.orders = [order for order in _ORDERS if 6 * order <= self.length]
        pairs = combinations(range(channels), 2)
        self.pairs = [(a, b) for a, b in pairs if channels <= _MOST_CROSSED or b == a + 1]
        self.register_buffer("steps", torch.tensor(_STEPS))
        self.register_buffer("blends", _random_filters(8 * min(channels, 6), channels, 1))
        self.register_buffer("patterns", _random_filters(_PATTERNS, 1, _WINDOW))
        blank = _Rows(torch.zeros(1, channels, 2 * _STRETCHES))
        self.order_free = len(self._names(self._order_free(blank))) * order_free
        self.names = self._names(self._groups(blank))
        self.size = len(self.names)

    def forward(self, x: Tensor) -> Tensor:
        """Float64 where ``x`` has more digits than float32 holds, and otherwise float32."""
        rows = x.reshape(len(x), 1) if x.ndim == 1 else x.movedim(self.axis + 1, -1)
        blocks = rows.split(max(1, _BLOCK // math.prod(rows.shape[1:])))
        return torch.cat(side_by_side(self._of_block, blocks)).nan_to_num_(0.0, _LARGEST, -_LARGEST)

    def _of_block(self, block: Tensor) -> Tensor:
        block = as_floats(block).reshape(len(block), self.channels, block.shape[-1])
        groups = self._groups(_Rows(block))
        return torch.cat([part.flatten(1).to(block.dtype) for _, part in groups], 1)

    def _names(self, groups: Iterator[Group]) -> list[str]:
        where = [f" of channel {c}" for c in range(self.channels)] if self.channels > 1 else [""]
        return [
            name + channel
            for names, values in groups
            for channel in (where if values.ndim == 3 else [""])
            for name in names
        ]

    def _groups(self, rows: _Rows) -> Iterator[Group]:
        if self._has_order_free:
            yield from self._order_free(rows)
        if self.ordered and self.length > _WINDOW:
            yield from (_autoregression(rows, order) for order in self.orders)
            yield from self._dependence(rows)
            yield from _spectrum(rows)
            yield from _stretches(rows)

    def _order_free(self, rows: _Rows) -> Iterator[Group]:
        values = [rows.mean, rows.sd.log(), rows.centre, rows.spread.log()]
        names = ["the mean", "the log sd", "the trimmed mean", "the log of the trimmed spread"]
        yield names, torch.cat(values, -1)
        quantiles = [f"the {level:.0%} quantile" for level in _LEVELS[1:-1]]
        yield ["the smallest value", *quantiles, "the largest value"], rows.quantiles
        yield ["the share of zeros"], rows.average((rows.filled == 0) * rows.seen)
        moments = [rows.average(rows.z**3).asinh(), rows.average(rows.z**4).log1p()]
        yield ["the skewness", "the kurtosis"], torch.cat(moments, -1)
        steps = (rows.tame[:, :, None] - self.steps.to(rows.z.device)[:, None]).mul_(4).sigmoid_()
        names = [f"the share of values above the centre {step:+g} spreads" for step in _STEPS]
        yield names, _weighted_mean(steps, rows.seen)
        if self.pairs:
            yield self._crossed("the correlation of", rows.z, rows.seen, 0)
            yield self._crossed("the correlation of the sizes of", rows.sizes, rows.seen, 0)
            blends = _filtered(rows.tame, self.blends)
            names = [f"joint pattern {k + 1} of the channels" for k in range(blends.shape[1])]
            yield names, _weighted_mean(blends, rows.seen.amin(1))

    def _dependence(self, rows: _Rows) -> Iterator[Group]:
        for what, values in (("", rows.z), (" of the sizes", rows.sizes)):
            lagged = [_lagged(values, values, rows.seen, rows.seen, lag) for lag in self.lags]
            names = [f"the lag-{lag} autocorrelation{what}" for lag in self.lags]
            yield names, torch.cat(lagged, -1)
        both = rows.seen[..., 1:] * rows.seen[..., :-1]
        changes = rows.tame.diff()
        powers = torch.stack([changes.abs().sqrt(), changes.abs(), changes**2], 2)
        names = [f"the {kind} change between steps" for kind in ("typical", "mean", "mean square")]
        yield names, (_weighted_mean(powers, both) + _TINY).log()
        yield ["the share of steps that rise"], _weighted_mean(changes.sign()[:, :, None], both)
        patterns = _filtered(rows.tame.flatten(0, 1)[:, None], self.patterns)
        whole = _whole_windows(rows.seen, _WINDOW)
        names = [f"pattern {k + 1} of neighbouring steps" for k in range(_PATTERNS)]
        yield names, _weighted_mean(patterns.unflatten(0, whole.shape[:2]), whole)
        for lag in (-2, -1, 1, 2) if self.pairs else ():
            yield self._crossed(f"the lag {lag:+d} correlation of", rows.z, rows.seen, lag)

    def _crossed(self, name: str, values: Tensor, seen: Tensor, lag: int) -> Group:
        pairs = [pair[:: 1 if lag >= 0 else -1] for pair in self.pairs]
        terms = [
            _lagged(values[:, a], values[:, b], seen[:, a], seen[:, b], abs(lag)) for a, b in pairs
        ]
        return [f"{name} channels {a} and {b}" for a, b in self.pairs], torch.cat(terms, -1)


class _Rows:
    """A block ``(n, channels, length)`` in the forms that the statistics read; a gap is 0 in each.

    ``z`` is scaled by the mean and the sd. ``tame`` is scaled by their trimmed versions and has
    its tails drawn in, so that outliers do not own it. ``sizes`` is its absolute value, scaled.
    """

    def __init__(self, x: Tensor) -> None:
        x, gaps = x.clamp(-_LARGEST, _LARGEST), x.isnan()
        self.seen, self.filled = (~gaps).float(), x.masked_fill(gaps, 0)
        self.count = self.seen.sum(-1, keepdim=True).clamp(min=1)
        places = ((self.count - 1) * self.count.new_tensor(_LEVELS)).round().long()
        self.quantiles = _sorted(x.masked_fill(gaps, math.inf)).gather(-1, places).nan_to_num(0, 0)
        low, median, high = (self.quantiles[..., k, None] for k in (2, 4, 6))
        # Taking the median out in the given precision keeps the spread of a Julian date.
        values = (self.filled - median).float() * self.seen
        self.z, mean, self.sd = self._standardised(values)
        inner = values.clamp((low - median).float(), (high - median).float()) * self.seen
        _, centre, spread = self._standardised(inner)
        # Sparse rows have no trimmed spread. A normal's is 0.82 of its sd.
        self.spread = torch.where(high > low, spread / 0.82, self.sd)
        self.mean, self.centre = median + mean, median + centre
        scaled = ((values - centre) / self.spread).clamp_(-_LARGEST, _LARGEST)
        within = scaled.clamp(-3, 3)
        self.tame = (within + (scaled - within).abs_().log1p_() * scaled.sign()) * self.seen
        self.sizes = self._standardised(self.tame.abs())[0]

    def average(self, values: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True) / self.count

    def _standardised(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean = self.average(values)
        values = (values - mean) * self.seen
        reach = values.abs().amax(-1, keepdim=True).clamp(min=1 / _LARGEST)
        values = values / reach  # so that no square overflows
        sd = self.average(values**2).sqrt().clamp(min=_TINY)
        return values / sd, mean, sd * reach


def _autoregression(rows: _Rows, order: int) -> Group:
    """A least-squares fit of each step to those before it, by Gauss-Jordan sweeps."""
    steps, longer = rows.z.shape[-1], padded(rows.z, order, 0)
    lags = [longer[..., order - lag :][..., :steps] for lag in range(order + 1)]
    whole = _whole_windows(rows.seen, order + 1)
    design = torch.stack([*lags, whole], -2).mul_(whole[..., None, :])
    table = design @ design.mT / whole.sum(-1).clamp(min=1)[..., None, None]
    for lag in (-1, *range(1, order + 1)):
        row = table[..., lag, :] / (table[..., lag, lag, None].clamp(min=0) + _TINY)
        table = table - table[..., lag, None] * row[..., None, :]
        table[..., lag, :] = row
    weights = table[..., 1:-1, 0].clamp(-1e3, 1e3)
    intercept = table[..., -1:, 0] * rows.sd + rows.mean * (1 - weights.sum(-1, keepdim=True))
    noise = (table[..., :1, 0].clamp(min=0) + _TINY).log() / 2 + rows.sd.log()
    terms = [*(f"weight {k + 1}" for k in range(order)), "the intercept", "the log residual"]
    values = torch.cat([weights, intercept, noise], -1)
    return [f"{term} of an AR({order}) fit" for term in terms], values


def _spectrum(rows: _Rows) -> Iterator[Group]:
    power = torch.view_as_real(torch.fft.rfft(padded(rows.z, 0, 2)))[:, :, 1:]
    power = power.square().sum(-1) / rows.count
    count = power.shape[-1]
    edges = [int(count * (band / _BANDS) ** 2) for band in range(_BANDS + 1)]
    bands = [power[..., a : max(b, a + 1)].mean(-1) for a, b in zip(edges, edges[1:], strict=False)]
    names = [f"the power in frequency band {k + 1} of {_BANDS}" for k in range(_BANDS)]
    yield names, (torch.stack(bands, -1) + _TINY).log()
    height, place = power.max(-1, keepdim=True)
    values = torch.cat([((place + 1) / count).log(), (height + _TINY).log()], -1)
    yield ["the strongest frequency", "the power at the strongest frequency"], values


def _stretches(rows: _Rows) -> Iterator[Group]:
    """Where in the row things happen: a trend, a change point, or a start that is forgotten."""
    steps = rows.seen.shape[-1]
    stretch = torch.arange(steps, device=rows.z.device) * _STRETCHES // steps
    members = (stretch[:, None] == torch.arange(_STRETCHES, device=stretch.device)).float()
    counts = (rows.seen @ members).clamp(min=1)
    for what, values in (("level", rows.tame), ("size", rows.sizes)):
        names = [f"the {what} in stretch {k + 1} of {_STRETCHES}" for k in range(_STRETCHES)]
        yield names, values @ members / counts
    yield ["the first step", "the last step"], torch.stack([rows.tame[..., k] for k in (0, -1)], -1)
    places = torch.stack([rows.z.argmin(-1), rows.z.argmax(-1)], -1) / steps
    yield ["the place of the smallest value", "the place of the largest value"], places


def _random_filters(count: int, channels: int, window: int) -> Tensor:
    """``(count, channels * window + 1)``, with the bias last. Some reach less far back."""
    stream = Stream(0)
    reach = 2 + torch.arange(count)[:, None, None] % max(1, window - 1)
    weights = stream.normal(count, channels, window) * (torch.arange(window, 0, -1) <= reach)
    weights = 1.5 * functional.normalize(weights.flatten(1), dim=1)
    return torch.cat([weights, 4 * stream.uniform(count, 1) - 2], 1)


def _filtered(values: Tensor, filters: Tensor) -> Tensor:
    """Random features of the window that ends at each step: ``(n, filters, length)``."""
    filters = filters.to(values.device)
    window = (filters.shape[1] - 1) // values.shape[1]
    windows = padded(values, window - 1, 0).unfold(-1, window, 1).mT.flatten(1, 2)
    return (2 * filters @ padded(windows, 0, 1, -2, 1.0)).sigmoid_()


def _whole_windows(seen: Tensor, window: int) -> Tensor:
    """1 at the steps that end a window without a gap."""
    counts = padded(seen, window, 0).cumsum(-1)
    return (counts[..., window:] - counts[..., :-window] == window).float()


def _lagged(early: Tensor, late: Tensor, seen_early: Tensor, seen_late: Tensor, lag: int) -> Tensor:
    stop = max(0, early.shape[-1] - lag)
    pairs = (seen_early[..., :stop] * seen_late[..., lag:]).sum(-1, keepdim=True)
    return (early[..., :stop] * late[..., lag:]).sum(-1, keepdim=True) / pairs.clamp(min=1)


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """``(..., k)`` from ``values (..., k, length)`` and ``weights (..., length)``."""
    return (weights[..., None, :] @ values.mT)[..., 0, :] / weights.sum(-1, True).clamp(min=1)


def _sorted(x: Tensor) -> Tensor:
    if not x.is_cpu or x.requires_grad:
        return x.sort().values
    x.numpy().sort()  # many times faster than torch's
    return x
