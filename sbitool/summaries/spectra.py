"""The power spectrum of a series or of a field, in bands and in directions."""

from __future__ import annotations

import math
from itertools import product

import torch
from torch import Tensor

from .._tensors import as_floats
from ..data import Dataset, Layout
from .grid import GridSummary
from .summary import Pairs, register_summary

# These fix the meaning of each column, and so are part of the posterior file's format.
_PER_OCTAVE, _EVEN_BANDS = 3, 12
_FOCUS = 8  # the power of the cosine by which a direction's weight falls off
_EXAMPLES = 50


@register_summary
class Spectra(GridSummary):
    """The log of the mean power in bands of frequency, which is near sufficient (Whittle 1953).

    Bands are spaced both by ratios and evenly, and each octave is also split by direction. All come
    twice: a taper stops a steep spectrum from leaking where the edges do not join, and costs
    precision where they do.

    Attributes:
        knee: If it is not 0, entries above it are read on a log scale, as a log-normal field needs.
    """

    kind, cost = "spectra", 3.0
    bands: Tensor
    taper: Tensor
    knee: Tensor

    def __init__(self, part: str, layout: Layout, dim: int) -> None:
        super().__init__(part, layout, dim)
        *others, last = self.sides
        axes = [*map(torch.fft.fftfreq, others), torch.fft.rfftfreq(last)]
        waves = torch.cartesian_prod(*axes).view(-1, len(axes))[1:]
        sizes = waves.norm(dim=1)
        octaves = (sizes / sizes.min()).log2()
        bands = [_shares(_PER_OCTAVE * octaves), _shares(_EVEN_BANDS * sizes / sizes.max())]
        for direction in _directions(len(axes)):
            bands.append(_shares(octaves) * (waves @ direction / sizes)[:, None] ** _FOCUS)
        # Each wave stands for its mirror image too, unless that is in the table already.
        weights = torch.cat(bands, 1) * (1 + (waves[:, -1:] % 0.5 > 0))
        weights = weights[:, weights.sum(0) > 0.1]
        self.register_buffer("bands", weights / weights.sum(0), persistent=False)
        taper = torch.ones(())
        for side in self.sides:
            taper = taper[..., None] * (math.pi * (torch.arange(side) + 0.5) / side).sin()
        self.register_buffer("taper", taper, persistent=False)
        self.register_buffer("knee", torch.zeros(()))

    def fit(self, pairs: Pairs) -> None:
        """Logs are taken of entries that are never negative, if that removes most of their skew."""
        self.knee = torch.zeros(())
        raw = as_floats(self.grids(pairs.data[: pairs.count][:_EXAMPLES])).flatten(1).double()
        if (raw < 0).any() or not (raw > 0).any():
            return
        knee = (raw[raw > 0].min() / 2).clamp(1e-30, 1e30)
        if _skew((raw / knee).asinh()) < _skew(raw) / 2 - 0.1:
            self.knee = knee.float()

    def grids(self, rows: Dataset) -> Tensor:
        grids = super().grids(rows)
        return (as_floats(grids) / knee).asinh() if (knee := float(self.knee)) else grids

    def columns(self, grids: Tensor, size: Tensor) -> Tensor:
        both = torch.stack([grids, grids * self.taper.to(grids.device)], 1)
        waves = torch.view_as_real(torch.fft.rfftn(both, dim=list(range(2, both.ndim))))
        power = (waves[..., 0] ** 2 + waves[..., 1] ** 2).flatten(2)[..., 1:]
        return ((power @ self.bands.to(grids.device)).flatten(1) + 1e-12).log() + 2 * size.log()


def _skew(rows: Tensor) -> Tensor:
    """The size of a typical row's."""
    rows = rows - rows.nanmean(1, keepdim=True)
    return ((rows**3).nanmean(1) / rows.square().nanmean(1) ** 1.5).abs().nanmedian()


def _shares(places: Tensor) -> Tensor:
    """``(n, bands)``: each place is shared between the two whole numbers around it."""
    return (1 - (places[:, None] - torch.arange(math.ceil(places.max()) + 1)).abs()).clamp(min=0)


def _directions(axes: int) -> list[Tensor]:
    """Unit vectors along the axes and the diagonals, without their opposites."""
    steps = [one for one in product((-1.0, 0.0, 1.0), repeat=axes) if one > (0,) * axes]
    return [torch.tensor(one) / math.hypot(*one) for one in steps] if axes > 1 else []
