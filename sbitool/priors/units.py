"""The units in which each parameter is regressed: those of ``u``, its own, or their logarithm."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._tensors import Constant
from ..regression.scoring import Residuals, improved
from .bijection import Bijection

_UNBOUNDED, _OWN, _LOG = range(3)
_NUDGE = 1e-4
_FAR = 1e3  # sds


class Units(nn.Module):
    """Maps ``u`` to standardised values ``t``, column by column, and back.

    Statistics are near linear in theta, or in its logarithm, and the probit bends that by far more
    than a sharp posterior is wide. ``bounds`` are those of ``t``.
    """

    kinds: Tensor
    bounds: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("kinds", torch.full((dim,), _UNBOUNDED))
        self.register_buffer("bounds", torch.zeros(2, dim))
        self.frame = Constant(torch.zeros(3, dim))  # centres, spreads, and a theta within bounds

    def fit(
        self, u: Tensor, space: Bijection, regress: Callable[[Tensor], Tensor], rows: int
    ) -> Tensor:
        """Choose by the rule, on the host, and return ``t``.

        ``regress`` gives the left-out errors of the first so many ``rows`` of some ``t``.
        """
        whole, u, kinds = u.double(), u[:rows].double(), torch.full_like(self.kinds, _UNBOUNDED)
        free = torch.zeros(space.dim, dtype=torch.bool)
        for columns, part in space.placed():
            free[columns] = part.columnwise
        free &= ~(torch.tensor(space.discrete) | torch.tensor(space.periodic))
        t, log_det = self._take(kinds, u, space)
        best = Residuals(regress(t).double(), log_det)
        for kind, allowed in (_OWN, free), (_LOG, free & (space.gather("low") >= 0)):
            other, log_det = self._take(kinds.masked_fill(allowed, kind), u, space)
            # A normal prior's own units are those of u.
            allowed = allowed & log_det.isfinite().all(0) & (log_det.std(0) > _NUDGE)
            if allowed.any():
                new = Residuals(regress(other.where(allowed, t)).double(), log_det)
                wins = improved(best, new, allowed=allowed)
                best, kinds = best.taking(new, wins), kinds.masked_fill(wins, kind)
        return self._take(kinds, whole, space)[0]

    def _take(self, kinds: Tensor, u: Tensor, space: Bijection) -> tuple[Tensor, Tensor]:
        """Adopt these ``kinds``, and return ``t`` with ``log|dt/du|``."""

        def converted(theta: Tensor, u: Tensor) -> Tensor:
            return torch.where(kinds == _LOG, theta.log(), theta).where(kinds != _UNBOUNDED, u)

        below, values, above = (
            converted(space.constrain_unrounded(at), at) for at in (u - _NUDGE, u, u + _NUDGE)
        )
        centre = values.median(0).values
        spread = ((values - centre).abs().quantile(0.9, 0) / 1.645).clamp(min=1e-300)
        ends = torch.stack([space.gather("low"), space.gather("high")])
        ends = converted(ends, u.new_tensor([[-math.inf], [math.inf]]))
        self.kinds, self.bounds = kinds, ((ends - centre) / spread).clamp(-_FAR, _FAR).float()
        self.frame = Constant(torch.stack([centre, spread, space.constrain_unrounded(0 * u[0])]))
        slopes = (above - below) / (2 * _NUDGE * spread)
        return ((values - centre) / spread).clamp(-_FAR, _FAR), slopes.log()

    def unbounded(self, t: Tensor, space: Bijection) -> Tensor:
        """``t (..., d)`` as ``u``, in float32 on this device."""
        t, used = space.working(t), set(self.kinds.tolist())
        kinds, (centre, spread, usual) = self.kinds.to(t.device), self.frame.like(t)
        theta = values = torch.addcmul(centre, spread, t)
        if _LOG in used:
            largest = math.log(torch.finfo(t.dtype).max) / 2
            theta = torch.where(kinds == _LOG, values.clamp(-largest, largest).exp(), values)
        if _UNBOUNDED not in used:  # the usual case, and a good part of a draw's fixed cost
            return space.unbounded(theta)
        u = space.unbounded(theta.where(kinds != _UNBOUNDED, usual))
        return u.where(self.kinds != _UNBOUNDED, values.float().to(u.device))
