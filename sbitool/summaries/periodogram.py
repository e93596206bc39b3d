"""The strongest sinusoid in readings at irregular times."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._rule import winner
from .._tensors import as_floats
from ..data import Dataset, Field, Layout
from ..data.steps import steps_of
from .entrywise_inputs import is_readable
from .located import scores_of
from .summary import SLOW, Pairs, Summary, register_summary
from .tones import circle_and_arcs, regressed

_PADDING, _CELLS_PER_WAVE = 4, 8  # of the grid to which the times are rounded for the search
_REACHES = 0.5, 1.0, 2.0, 4.0  # the highest frequencies that are tried, in cycles a mean gap
_HARMONICS = 1, 3  # of each fit
_STEPS, _EXAMPLES, _BLOCK = 2, 200, 2**20


@register_summary
class Periodogram(Summary):
    """Fits ``a cos(2 pi f t) + b sin(2 pi f t) + c``, from the periodogram's peak (Lomb 1976).

    A second fit has overtones too. The columns are each fit's frequency, amplitude and phase, in
    the forms in which a model may state them, and what tells how well the row knows them.

    Attributes:
        roles: Which columns of the steps' context are the time and the error bar, or -1 for none.
        span: The longest that a row lasts.
        highest: Of the frequencies.
        epoch: The middle of the times.
    """

    kind, cost = "periodogram", SLOW
    roles: Tensor
    span: Tensor
    highest: Tensor
    epoch: Tensor

    def __init__(self, part: str, layout: Layout, dim: int) -> None:
        super().__init__(part, layout, dim)
        self.context = layout.context
        self.register_buffer("roles", torch.tensor([0, -1]))
        for name in "span", "highest", "epoch":
            self.register_buffer(name, torch.ones(()))

    @classmethod
    def suits(cls, field: Field, layout: Layout) -> bool:
        timed = any(one.per_step for one in layout.context.values())
        return timed and field.per_step and is_readable(field)

    def fit(self, pairs: Pairs) -> None:
        """The time is the first column that rises, and an error bar is one that helps the fit."""
        some = torch.arange(0, pairs.count, -(-pairs.count // _EXAMPLES))
        rows, u = pairs.data[some], pairs.u[some]
        table = self._table(rows)
        gaps = table.diff(dim=1).flatten(0, 1)
        if not (rises := ~(gaps < 0).any(0) & (gaps > 0).any(0)).any():
            raise ValueError("No column of the steps' context rises, as a time would.")
        times = table[..., (time := int(rises.int().argmax()))]
        lengths = times.diff(dim=1).nansum(1)
        self.span, self.epoch = lengths.max().float(), times.nanmean().float()
        rate = float((times.isfinite().sum(1) / lengths).nanmedian())
        self.roles, found = torch.tensor([time, -1]), []
        for reach in _REACHES:
            self.highest = torch.tensor(reach * rate)
            found.append(scores_of(self(rows, None)[:, 1:2] / rate / max(_REACHES), u))
        self.highest, found = torch.tensor(_REACHES[winner(found)] * rate), []
        positive = (~(table <= 0).flatten(0, 1).any(0) & ~rises).nonzero()[:, 0].tolist()
        for error in (options := [-1, *positive]):
            self.roles = torch.tensor([time, error])
            found.append(-self(rows, None)[:, 0])
        self.roles = torch.tensor([time, options[winner(found)]])

    def _table(self, rows: Dataset) -> Tensor:
        steps = steps_of(rows.context, self.context)
        assert steps is not None
        return steps.table

    def forward(self, rows: Dataset, guess: Tensor | None) -> Tensor:
        """On the host, where the times have all their digits."""
        x, table = as_floats(self.field.by_step(rows.x[self.part])), self._table(rows)
        time, error = self.roles.tolist()
        errors = table[..., error] if error >= 0 else torch.ones_like(table[..., 0])
        columns = [
            self._columns(channel, table[..., time], errors)
            for channel in x.cpu().double().clamp(-1e30, 1e30).unbind(2)
        ]
        return torch.cat(columns, 1).nan_to_num().clamp(-1e30, 1e30).float().to(x.device)

    def _columns(self, x: Tensor, times: Tensor, errors: Tensor) -> Tensor:
        """The first is the log of the noise that is left, and the second the frequency."""
        seen = (x + times + errors).isfinite() & (errors > 0)
        weights, count = errors.pow(-2).where(seen, 0.0), seen.sum(1, keepdim=True).clamp(min=1)
        weights = weights / (total := weights.sum(1, keepdim=True) + 1e-300)
        usual = weights.where(seen, 1.0).log().sum(1, keepdim=True).div(2 * count).exp()

        def mean(values: Tensor) -> Tensor:
            return (weights * values.where(seen, 0.0)).sum(1, keepdim=True)

        level, middle = mean(x), mean(times)
        x, times = (x - level).where(seen, 0.0), (times - middle).where(seen, 0.0)
        size, spread = (mean(one**2).sqrt() + 1e-30 for one in (x, times))
        frequency, columns = self._strongest((weights * x / size).detach(), times), []
        for harmonics in _HARMONICS:
            speed = math.tau * frequency * spread
            speed, waves, base, noise = _refined(
                x / size, times / spread, weights, speed, harmonics
            )
            frequency, amplitude = speed / (math.tau * spread), waves[:, :1].abs() + 1e-9
            # At the rows' common epoch, and at time 0.
            since = middle.new_tensor([float(self.epoch), 0]) - middle
            phases = (phase := waves[:, :1].angle()) + math.tau * frequency * since
            circle, arcs = circle_and_arcs(phases)
            form = waves[:, 1:] * torch.exp(-1j * phase * torch.arange(2, harmonics + 1))
            form = torch.cat([form.real, form.imag], 1)
            scales = torch.cat([frequency.abs() + 1e-30, amplitude * size, noise * size], 1)
            columns += [scales, scales.log(), 1 / scales[:, :1]]
            columns += [level + base * size, circle, circle * amplitude * size, arcs]
            columns += [form * size, form / amplitude]
        left = (noise * size / usual).log()
        return torch.cat([left, *columns, total.log(), spread.log(), count.log()], 1)

    def _strongest(self, x: Tensor, times: Tensor) -> Tensor:
        """``(n, 1)``, by a Fourier transform on a fine grid (after Press and Rybicki 1989)."""
        period = _PADDING * float(self.span)
        modes = min(math.ceil(period * float(self.highest)), _BLOCK // _CELLS_PER_WAVE)
        cells = 2 ** math.ceil(math.log2(_CELLS_PER_WAVE * modes))
        places, found = (times * cells / period).round().long() % cells, []
        size = _BLOCK // cells
        for values, index in zip(x.float().split(size), places.split(size), strict=True):
            grid = values.new_zeros(len(values), cells).scatter_add_(1, index, values)
            waves = torch.fft.rfft(grid)[:, 1 : modes + 1]
            found.append((waves.real.square() + waves.imag.square()).argmax(1) + 1)
        return torch.cat(found).double()[:, None] / period


def _refined(
    x: Tensor, times: Tensor, weights: Tensor, speed: Tensor, harmonics: int
) -> tuple[Tensor, ...]:
    """By Gauss-Newton: the angular ``speed``, the complex amplitudes, the level and the noise."""
    turns = torch.arange(1, harmonics + 1)[:, None] * times[:, None]
    for step in range(_STEPS + 1):
        cos, sin = (speed[..., None] * turns).cos(), (speed[..., None] * turns).sin()
        basis = torch.cat([cos, sin, torch.ones_like(x)[:, None]], 1)
        a, b, level = (fitted := regressed(basis, x, weights)).split(harmonics, 1)
        if step < _STEPS:
            slope = ((b[..., None] * cos - a[..., None] * sin) * turns).sum(1, keepdim=True)
            move = regressed(torch.cat([basis, slope], 1), x, weights)[:, -1:]
            speed = speed + move.clamp(-0.5, 0.5)
    misses = weights * (x - (fitted[:, None] @ basis)[:, 0]).square()
    return speed, torch.complex(a, -b), level, (misses.sum(1, keepdim=True) + 1e-12).sqrt()
