"""Closed-form estimates of the parameters, which centre the density and are features for it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._rule import Choice
from ..priors import Bijection
from ..regression.ridge import Hinges, Ridge, predicted
from ..regression.scoring import Residuals, improved
from .own_units import OwnUnits
from .varying_start import VaryingStart

_MOST_FEATURES = 500
_MOST_PAIRED = 12
_AMPLE_ROWS = 500
_FEW_FEATURES = 64


class Location(nn.Module):
    """Puts an estimate of each of ``dim`` parameters before the ``features`` scaled entries of x.

    A ridge regression guesses each parameter (Fearnhead and Prangle 2012), and two candidates may
    improve on that. A noise level shows only in what is left of x once the signal is taken out,
    which a network finds too late, so a second regression also sees the residuals' sizes. And a
    sharp posterior needs its ``own`` units, which hold no state unless they win. Only weights of
    format 2 have a ``bend`` that is no straight line.
    """

    guess: Tensor
    bend: Tensor
    damping: Tensor
    pairs: Tensor
    signal: Tensor
    noise: Tensor
    estimate: Tensor
    improved: Tensor

    def __init__(self, dim: int, features: int, wanted: bool = True) -> None:
        super().__init__()
        self.dim, self.wanted = dim, wanted
        self.active = wanted and features <= _MOST_FEATURES
        self.damped = wanted and features > dim
        self.has_residuals = self.active and self.damped
        self.register_buffer("damping", torch.ones(()))
        self.size = features + dim * self.active
        self.own: _Carried | None = None
        if self.active:
            self.register_buffer("guess", torch.zeros(features + 1, dim))
            self.hinges = Hinges()
            self.register_buffer("bend", torch.zeros(dim, Hinges.size + 2))
        if self.has_residuals:
            pairs = torch.triu_indices(dim, dim)[:, : 0 if dim > _MOST_PAIRED else None]
            terms = dim + pairs.shape[1]
            self.register_buffer("pairs", pairs.clone())
            self.register_buffer("signal", torch.zeros(terms + 1, features))
            self.register_buffer("noise", torch.ones(features))
            self.register_buffer("estimate", torch.zeros(2 * features + terms + 1, dim))
            self.register_buffer("improved", torch.zeros(dim, dtype=torch.bool))

    def fit(self, u: Tensor, x: Tensor, space: Bijection, start: VaryingStart) -> list[Choice]:
        """Fit on the host, and fit ``start`` to the features that result."""
        if self.damped:
            # The fewer rows per entry, the more the network should lean on the closed form. And a
            # step of the optimiser moves every weight, so many entries need small ones.
            share = min(len(x) / _AMPLE_ROWS, _FEW_FEATURES) / x.shape[1]
            self.damping = torch.tensor(min(1.0, math.sqrt(share)))
        if not self.active:
            start.fit(u, self(x, space)[0])
            return start.choices
        centre = u.median(0).values
        spread = (u - centre).abs().kthvalue(math.ceil(0.9 * len(u)), 0).values / 1.645
        frame = torch.stack([centre, spread.clamp(min=1e-12)])
        target = (u - centre) / frame[1]
        self.guess, errors = (ridge := Ridge(x)).weights(target)
        self.bend[:, 0], best = 1, Residuals.of(errors)
        choices = []
        if self.has_residuals:
            choices.append(Choice("adjustment", "residual sizes"))
            with choices[-1].trial():
                best = self._fit_sizes(target, x, best, choices[-1])
        choices.append(Choice("adjustment", "own units"))
        with choices[-1].trial():
            best = self._fit_own(u, ridge, space, frame, best, choices[-1])
        start.fit_around(u, best, frame)
        return choices + start.choices

    def _fit_sizes(self, target: Tensor, x: Tensor, best: Residuals, choice: Choice) -> Residuals:
        guess = predicted(self.guess, x)
        self.signal, residuals = Ridge(self._quadratic(guess)).weights(x)
        self.noise = residuals.abs().kthvalue(math.ceil(0.68 * len(x)), 0).values + 1e-3
        evidence = self._evidence(x, guess)
        # The guess was fitted to these targets, and would flatter the errors of left-out rows.
        evidence[:, 2 * x.shape[1] :][:, : self.dim] = 0
        self.estimate, errors = Ridge(evidence).weights(target)
        self.improved = improved(best, Residuals.of(errors), choice)
        return best.taking(Residuals.of(errors), self.improved)

    def _fit_own(
        self, u: Tensor, x: Ridge, space: Bijection, frame: Tensor, best: Residuals, choice: Choice
    ) -> Residuals:
        own = _Carried(self.dim, x.features.shape[1])
        centres, log_widths = own.fit(u, x, space)
        own.frame = torch.cat([frame, log_widths.median(0, keepdim=True).values])
        new = Residuals.of((u - centres) / frame[1], log_widths - own.frame[2])
        own.wins = improved(best, new, choice)
        self.own = own if choice.used else None
        return best.taking(new, own.wins)

    def give_way(self) -> None:
        """Make every estimate 0."""
        self.own = None
        for name in ("bend", "improved") if self.has_residuals else ("bend",) * self.active:
            getattr(self, name).zero_()

    def forward(self, x: Tensor, space: Bijection) -> tuple[Tensor, Tensor]:
        """The features ``(m, size)``, and the log of each estimate's relative width ``(m, d)``."""
        log_widths = x.new_zeros(len(x), self.dim)
        if not self.active:
            return x * self.damping if self.damped else x, log_widths
        guess = predicted(self.guess, x)
        estimate = self._bent(guess)
        if self.has_residuals:
            second = predicted(self.estimate, self._evidence(x, guess))
            estimate = torch.where(self.improved, second, estimate)
        if (own := self.own) is not None:
            (centres, own_widths), (centre, spread, usual) = own(x, space), own.frame.unbind()
            estimate = torch.where(own.wins, (centres - centre) / spread, estimate)
            log_widths = torch.where(own.wins, own_widths - usual, log_widths)
        return torch.cat([estimate.clamp(-10, 10), x * self.damping], 1), log_widths

    def _bent(self, guess: Tensor) -> Tensor:
        return (self._basis(guess) * self.bend[:, :-1]).sum(-1) + self.bend[:, -1]

    def _basis(self, guess: Tensor) -> Tensor:
        return torch.cat([guess[..., None], self.hinges(guess)], -1)

    def _quadratic(self, guess: Tensor) -> Tensor:
        guess = guess.clamp(-4, 4)
        first, second = (guess.index_select(1, columns) for columns in self.pairs.unbind())
        return torch.cat([guess, first * second / 2], 1)

    def _evidence(self, x: Tensor, guess: Tensor) -> Tensor:
        terms, bent = self._quadratic(guess), self._bent(guess)
        residuals = (x - predicted(self.signal, terms)) / self.noise
        return torch.cat([x, residuals.square().log1p(), bent, terms[:, guess.shape[1] :]], 1)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        self.own = None
        if (degree := state.get(prefix + "own.order")) is not None:
            own = _Carried(self.dim, self.size - self.dim, int(degree))
            self.own = own.to(self.damping.device)
        super()._load_from_state_dict(state, prefix, *rest)


class _Carried(OwnUnits):
    """With the parameters for which it ``wins``, and their centres, spreads and usual widths."""

    wins: Tensor
    frame: Tensor

    def __init__(self, dim: int, features: int, degree: int = 1) -> None:
        super().__init__(dim, features, degree)
        self.register_buffer("wins", torch.zeros(dim, dtype=torch.bool))
        self.register_buffer("frame", torch.zeros(3, dim))
