"""An estimate in the parameters' own units, carried to ``u``."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .._rule import winner
from .._threads import side_by_side
from ..priors import Bijection
from ..priors.part import normal_cdf, probit
from ..priors.units import Units
from ..regression.polynomial import count_products, degrees, products
from ..regression.ridge import Ridge, predicted
from ..regression.scoring import Residuals, improved

_LEVELS = 0.1587, 0.5, 0.8413  # a normal's median, and one sd to either side
_SD_PER_SIZE = 1.2533  # of a normal, over its mean absolute value
_JUDGES = 2000  # rows that choose the units
_BEYOND = 3.0  # sds past a bound, where an estimate is held


class OwnUnits(nn.Module):
    """A normal in each parameter's ``Units``, cut at its bounds, as a centre and a width in ``u``.

    The mean is linear in the features, plus a polynomial of this ``degree`` in a first guess. The
    log sd is linear in the features. Three quantiles are then carried through the prior's map, so
    a sharp posterior keeps its place and its width however that map bends.
    """

    guess: Tensor
    mean: Tensor
    log_sd: Tensor
    limits: Tensor
    levels: Tensor
    order: Tensor

    def __init__(self, dim: int, features: int, degree: int = 1) -> None:
        super().__init__()
        self.units, self.degree = Units(dim), degree
        self.register_buffer("order", torch.tensor(degree))  # so that weights tell their degree
        self.register_buffer("guess", torch.zeros(features + 1, dim))
        self.register_buffer("mean", torch.zeros(features + count_products(dim, degree) + 1, dim))
        self.register_buffer("log_sd", torch.zeros(features + 1, dim))
        self.register_buffer("limits", torch.zeros(2, dim))
        self.register_buffer("levels", torch.tensor(_LEVELS)[:, None, None], persistent=False)

    def fit(self, u: Tensor, ridge: Ridge, space: Bijection) -> tuple[Tensor, Tensor]:
        """Fit on the host, and return what ``forward`` would if each row had been left out."""
        x = ridge.features.float()
        some = ridge if len(x) <= (rows := max(_JUDGES, 10 * x.shape[1])) else Ridge(x[:rows])
        t = self.units.fit(u, space, lambda t: some.student(t)[1], rows).float()
        self.guess, errors = ridge.student(t)
        # Each term is fitted for every parameter, and the flow meets all that they overfit.
        higher = degrees(u.shape[1], len(u) // u.shape[1])[:0:-1]
        fits = side_by_side(lambda degree: Ridge(self._design(x, degree)).student(t), higher)
        fits = [(self.guess, errors), *reversed(fits)]
        best = winner([Residuals.of(errors).scores() for _, errors in fits])
        (self.mean, errors), self.degree, self.order = fits[best], best + 1, torch.tensor(best + 1)
        self.log_sd, left_out = ridge.log_sizes(errors)
        varies = improved(Residuals.of(errors), Residuals.of(errors, left_out))
        constant, usual = Ridge(x[:, :0]).log_sizes(errors)
        self.log_sd[:-1] *= varies
        self.log_sd[-1] = self.log_sd[-1].where(varies, constant[0])
        left_out = left_out.where(varies, usual)
        self.limits = left_out.quantile(torch.tensor([0.01, 0.99]), 0)
        return self._carried(t - errors, left_out, space)

    def forward(self, x: Tensor, space: Bijection) -> tuple[Tensor, Tensor]:
        """The centres and the log widths, each ``(m, d)``, for features ``(m, f)``."""
        mean = predicted(self.mean, self._design(x, self.degree))
        return self._carried(mean, predicted(self.log_sd, x), space)

    def _design(self, x: Tensor, degree: int) -> Tensor:
        return torch.cat([x, products(predicted(self.guess, x), degree)], 1) if degree > 1 else x

    def _carried(self, mean: Tensor, log_size: Tensor, space: Bijection) -> tuple[Tensor, Tensor]:
        sd = _SD_PER_SIZE * log_size.clamp(*self.limits.unbind()).exp()
        low, high = self.units.bounds.unbind()
        mean = mean.clamp(low - _BEYOND * sd, high + _BEYOND * sd)
        under, over = normal_cdf((low - mean) / sd), normal_cdf((mean - high) / sd)
        inside = 1 - under - over
        steps = probit(under + self.levels * inside, over + (1 - self.levels) * inside)
        below, middle, above = self.units.unbounded(mean + sd * steps, space).unbind()
        return middle, ((above - below) / 2).clamp(min=1e-7).log()
