"""What is known of one step of a series before it is seen: its past, its place and its context."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._random import Stream
from .._tensors import Constant, padded
from ..data import Dataset, Field, Layout
from ..data.steps import step_columns, steps_of
from ..regression.scaling import Scaler

# These fix the meaning of the weights, and so are part of the posterior file's format.
_LAGS, _CONTEXT_LAGS = 24, 3  # the first are shared among the channels
_MEMORY, _RATES = 32, (0.5, 0.2, 0.07)
_MOST_ROW_CONTEXT = 16
WILDEST = 10.0  # in sds


class Input(NamedTuple):
    """A ``column`` of one of the tables of ``StepInputs``, ``lag`` steps ago."""

    table: str
    column: int
    lag: int


class Encoded(NamedTuple):
    """``known (n, steps, k)``, ``target (channels, n, steps)`` and ``seen (n, steps)``."""

    known: Tensor
    target: Tensor
    seen: Tensor

    def take(self, rows: Tensor | slice) -> Encoded:
        return Encoded(self.known[rows], self.target[:, rows], self.seen[rows])


def is_readable(field: Field) -> bool:
    """Whether a part is a series, along the same axis as any context of its steps."""
    return field.is_series and not (field.per_step and field.step_axis)


class StepInputs(nn.Module):
    """Scales one ``part`` of x and its context, and lists all that a step could depend on.

    Each column of the steps' context counts by its value and by the log of its gaps. One that is
    never negative and is no time, such as an error bar, is read on a log scale. So no name is
    needed. The target is the scaled step, or its change if that is much smaller.
    """

    profile: Tensor
    carry: Tensor
    spread: Tensor

    def __init__(self, part: str, layout: Layout) -> None:
        super().__init__()
        self.part, self.field, self.context = part, layout.x[part], layout.context
        self.channels = channels = self.field.channels
        self.covariates = len(step_columns(layout.context)) * self.field.per_step
        self.per_row = [
            name
            for name, one in layout.context.items()
            if not (one.per_step or one.ragged or one.fixed) and one.entries <= _MOST_ROW_CONTEXT
        ]
        self.width = channels + 2 * self.covariates
        self.width += sum(layout.context[name].entries for name in self.per_row)
        self.knees, self.scaler = Constant(torch.zeros(self.width)), Scaler((self.width,))
        self.plain = Scaler((channels,))
        self.register_buffer("profile", torch.zeros(2 * channels + 1, self.field.steps))
        self.register_buffer("carry", torch.zeros(channels, 1, 1))
        self.register_buffer("spread", torch.ones(channels, 1, 1))

    @property
    def inputs(self) -> list[Input]:
        lags = [max(_LAGS // self.channels, 4)] * self.channels
        lags += [_CONTEXT_LAGS] * (2 * self.covariates)
        lags += [0] * (self.width - len(lags))
        found = [Input("values", i, lag) for i, most in enumerate(lags) for lag in range(most + 1)]
        # A rate that falls with crowding is linear in the counts, and not in their logs.
        found += [
            Input("plain", i, lag + 1) for i in range(self.channels) for lag in range(_CONTEXT_LAGS)
        ]
        found += [Input("memory", i, 1) for i in range(3 * self.channels * len(_RATES))]
        found += [Input("place", i, 0) for i in range(len(self.profile))]
        # The first steps lack a part of their past.
        return found + [Input("early", i, 0) for i in range(lags[0])]

    def allowed(self) -> list[list[int]]:
        """The inputs that each channel may read: at its own step, only the channels before it."""
        now = [Input("values", channel, 0) for channel in range(self.channels)]
        numbered = list(enumerate(self.inputs))
        return [[i for i, one in numbered if one not in now[c:]] for c in range(self.channels)]

    def _raw(self, rows: Dataset) -> Tensor:
        """``(n, steps, width)`` on the host: x, the steps' context, its gaps, and the row's."""
        x = self.field.by_step(rows.x[self.part]).cpu().double()
        parts = [x]
        if self.covariates and (steps := steps_of(rows.context, self.context)):
            table = steps.table
            parts += [table, padded(table.diff(dim=1), 1, 0, 1, math.nan).abs()]
        for name in self.per_row:
            row = rows.context[name].cpu().double().flatten(1)
            parts.append(row[:, None].expand(-1, x.shape[1], -1))
        return torch.cat(parts, 2)

    def _logged(self, raw: Tensor) -> Tensor:
        knees = self.knees.exact()
        return torch.where(knees > 0, (raw / knees.where(knees > 0, 1.0)).asinh(), raw)

    def fit(self, rows: Dataset) -> None:
        """Choose the scales, from some host rows."""
        raw, channels = self._raw(rows), self.channels
        flat, rises = raw.flatten(0, 1), ~(raw.diff(dim=1) < 0).flatten(0, 1).any(0)
        # A tenth of the small values, so that the log holds for nearly all, and takes a 0 too.
        knees = flat.where(flat > 0, math.nan).nanquantile(0.001, 0).nan_to_num() / 10
        knees = knees.where(~(flat < 0).any(0), 0.0)
        covariates = slice(channels, channels + self.covariates)
        knees[covariates] *= ~rises[covariates]
        counts = (flat.nan_to_num() % 1 == 0).all(0)
        self.knees = Constant(knees.where(~counts | (knees == 0), knees.clamp(min=1.0)))
        self.knees = Constant(self.knees.exact() * self._logs_help(raw))
        self.scaler.fit(self._logged(flat), logs=False)
        self.plain.fit(flat[:, :channels], logs=False)
        z = self.scaler.standardised(self._logged(raw))[..., :channels]
        middle = z.nanmedian(0).values
        sizes = ((z - middle).abs().nanmedian(0).values + 0.01).log()
        profile = torch.cat([middle, sizes, torch.linspace(-1, 1, z.shape[1])[:, None]], 1)
        profile = padded(profile, 0, max(self.field.steps - len(profile), 0), 0, math.nan)
        profile = (profile - profile.nanmean(0)).nan_to_num()
        self.profile = profile[: self.field.steps].T.contiguous()
        level, change = (one.abs().flatten(0, 1).nanquantile(0.7, 0) for one in (z, z.diff(dim=1)))
        carried = change < level / 2
        spread = change.where(carried, level).nan_to_num()
        self.carry = (carried & (spread > 0)).float().view(-1, 1, 1)
        self.spread = spread.where(spread > 0, 1.0).view(-1, 1, 1)

    def _logs_help(self, raw: Tensor) -> Tensor:
        """For x, whether its noise is more alike on a log scale. The context always takes it.

        Each series is regressed on its last two steps, on both scales (after Box and Cox 1964).
        """
        knees, channels = self.knees.exact(), self.channels
        both = torch.stack([raw, self._logged(raw)], -1)[:, :, :channels].movedim(2, 1)
        units = both.abs().nanmean(2, keepdim=True).clamp(min=1e-300)
        windows = (both / units).unfold(2, 3, 1)
        table = padded(windows.mT.flatten(3), 1, 0, value=1.0)
        table = table.where((whole := table.isfinite().all(3, keepdim=True)), 0.0)
        past, now = table[..., :-2], table[..., -2:]
        slopes = torch.linalg.solve(past.mT @ past + 1e-8 * torch.eye(5), past.mT @ now)
        sizes = (now - past @ slopes).abs().where(whole, math.nan).nanmean(2) * units[:, :, 0]
        stretch = (raw.square() + knees**2)[..., :channels].log().nanmean(1) / 2
        gains = (sizes[..., 0].log() - sizes[..., 1].log() - stretch).nanmedian(0).values
        return padded(gains, 0, self.width - channels, value=1.0) > 0.02

    def forward(
        self, rows: Dataset, chosen: Sequence[Input], jitter: Stream | None = None
    ) -> Encoded:
        """With ``jitter``, whole numbers are spread over their cells, as training needs them."""
        raw, channels = self._raw(rows), self.channels
        values = self.scaler.standardised(self._logged(raw)).permute(2, 0, 1)
        seen, target = ~values[:channels].isnan().any(0), values[:channels]
        if jitter:
            whole = (raw.nan_to_num() % 1 == 0).flatten(0, 1).all(0)
            noisy = self._logged(raw + whole * (jitter.uniform(*raw.shape) - 0.5))
            target = self.scaler.standardised(noisy).permute(2, 0, 1)[:channels]
        values = values.nan_to_num().clamp(-WILDEST, WILDEST).contiguous()
        steps = torch.arange(seen.shape[1], device=seen.device)
        place = self.profile[:, None, steps.clamp(max=self.profile.shape[1] - 1)]
        tables = {"values": values, "place": place.expand(-1, len(seen), -1)}
        if any(one.table == "plain" for one in chosen):
            tables["plain"] = self.plain(raw[..., :channels]).nan_to_num().permute(2, 0, 1)
        if any(one.table == "memory" for one in chosen):
            tables["memory"] = _memory(values[:channels])
        early = steps <= torch.arange(_LAGS, device=seen.device)[:, None, None]
        tables["early"] = early.float().expand(-1, len(seen), -1)
        known = [_lagged(tables[one.table][one.column], one.lag) for one in chosen]
        target = (target.nan_to_num() - self.carry * _lagged(values[:channels], 1)) / self.spread
        table = torch.stack(known) if known else values[:0]
        return Encoded(table.permute(1, 2, 0), target.clamp(-1e4, 1e4), seen)


def _lagged(values: Tensor, lag: int) -> Tensor:
    return padded(values, lag, 0)[..., : values.shape[-1]] if lag else values


def _memory(z: Tensor) -> Tensor:
    """Running means of the steps, and the logs of their running size and of their changes'."""
    rates, places = z.new_tensor(_RATES)[:, None, None], torch.arange(2 * _MEMORY, device=z.device)
    ages = places[_MEMORY:] - places[:, None]
    series = torch.stack([z, z.square(), (z - _lagged(z, 1)).square()])
    # Each stretch of steps is a matrix product of itself and the one before.
    steps, stretches = z.shape[-1], -(-z.shape[-1] // _MEMORY)
    windows = padded(series, _MEMORY, stretches * _MEMORY - steps).unfold(-1, 2 * _MEMORY, _MEMORY)
    weights = (rates * (1 - rates) ** ages.clamp(min=0)) * ((ages >= 0) & (ages < _MEMORY))
    means = (
        torch.einsum("...si,jit->j...st", windows, weights).flatten(-2)[..., :steps].movedim(0, 1)
    )
    return torch.cat([means[:1], (means[1:] + 0.01).log() / 2 + 0.5]).flatten(0, 2)
