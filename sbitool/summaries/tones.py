"""The strongest wave in a series or an image."""

from __future__ import annotations

import math
from itertools import product

import torch
from torch import Tensor

from .._rule import winner
from ..data import Layout
from .grid import bounded, least_squares, place_of_largest
from .located import Located, scores_of
from .summary import SLOW, Pairs, register_summary

_PADDING = 2  # a wave between two Fourier modes then loses at most a tenth along each axis
_STEPS, _HARMONICS, _DEGREE = 3, 4, 3


@register_summary
class Tones(Located):
    """Fits ``a cos(2 pi f t) + b sin(2 pi f t) + c``, from the periodogram's peak, by Gauss-Newton.

    That is the maximum likelihood under white noise (Rife and Boorstyn 1974). The columns are its
    frequency, amplitude and phase, in each of the forms in which a model may state them. What it
    leaves is read in its own phase, which shows a fading, a chirp and overtones.

    Attributes:
        noise: What the periodogram is divided by before its peak is sought.
        forward_axis: A wave and its opposite are one. Along this axis its frequency is positive.
    """

    kind, cost = "tones", SLOW
    noise: Tensor
    forward_axis: Tensor
    times: Tensor
    envelopes: Tensor

    def __init__(self, part: str, layout: Layout, dim: int) -> None:
        super().__init__(part, layout, dim)
        self.register_buffer("noise", torch.ones_like(self._power(torch.zeros(1, *self.sides))))
        self.register_buffer("forward_axis", torch.tensor(0))
        axes = ((torch.arange(side) + 0.5) / side - 0.5 for side in self.sides)
        times = torch.cartesian_prod(*axes).view(-1, len(self.sides))
        self.register_buffer("times", math.tau * times.T, persistent=False)
        bends = (torch.special.legendre_polynomial_p(2 * times, k + 1) for k in range(_DEGREE))
        envelopes = torch.cat([torch.ones(len(times), 1), *bends], 1) / len(times)
        self.register_buffer("envelopes", envelopes, persistent=False)

    def fit(self, pairs: Pairs) -> None:
        """The rows' median periodogram is the noise's, unless they share the wave's frequency."""
        grids, u = self.examples(pairs)
        power = self._power(grids)
        usual = power.median(0, keepdim=True).values
        usual = usual.flatten().index_fill(0, torch.tensor(0), usual.max()).view_as(usual)
        noises = torch.ones_like(usual), usual + 1e-6 * usual.max() + 1e-30
        options, sides = list(product(noises, range(len(self.sides)))), torch.tensor(self.sides)
        found = (self._cycles(power / noise, axis) / sides for noise, axis in options)
        self.noise, axis = options[winner([scores_of(one, u) for one in found])]
        self.forward_axis = torch.tensor(axis)
        self.fit_count(grids, u)

    def _power(self, grids: Tensor) -> Tensor:
        waves = torch.fft.rfftn(grids.detach(), [_PADDING * side for side in self.sides])
        return waves.real.square() + waves.imag.square()

    def _cycles(self, power: Tensor, axis: int) -> Tensor:
        """``(n, axes)``: those of the strongest wave, along each whole side."""
        sides, cycles = power.new_tensor(self.sides), place_of_largest(power)[1] / _PADDING
        cycles = torch.where(cycles > sides / 2, cycles - sides, cycles)
        return torch.where(cycles[:, axis, None] < 0, -cycles, cycles)

    def _wave(self, grids: Tensor) -> tuple[Tensor, ...]:
        """Its cycles, its angle at each entry, ``a``, ``b``, and what it leaves of each entry."""
        values, times = grids.flatten(1), self.times.to(grids)
        cycles = self._cycles(self._power(grids) / self.noise.to(grids), int(self.forward_axis))
        for step in range(_STEPS + 1):
            angles = cycles @ times
            cos, sin = angles.cos(), angles.sin()
            basis = torch.stack([cos, sin, torch.ones_like(cos)], 1)
            weights = regressed(basis, values)
            a, b, _ = weights.split(1, 1)
            if step < _STEPS:
                slopes = (b * cos - a * sin)[:, None] * times
                move = regressed(torch.cat([basis, slopes], 1), values)[:, 3:]
                cycles = cycles + move.clamp(-0.3, 0.3)
        return cycles, angles, a, b, values - (weights[:, None] @ basis)[:, 0]

    def strongest(self, grids: Tensor) -> tuple[Tensor, Tensor]:
        cycles, *_, residuals = self._wave(grids)
        return cycles / cycles.new_tensor(self.sides), grids - residuals.view_as(grids)

    def columns_of_one(self, grids: Tensor, size: Tensor) -> Tensor:
        sides, (cycles, angles, a, b, residuals) = grids.new_tensor(self.sides), self._wave(grids)
        noise = residuals.square().mean(1, keepdim=True) + 1e-12
        amplitude = (a**2 + b**2 + 1e-12).sqrt()
        frequency = ((cycles / sides).square().sum(1, keepdim=True) + 1e-12).sqrt()
        middle = (-b).atan2(a + 1e-12)
        phases = torch.cat([middle, middle + angles[:, :1]], 1)  # and at the first entry
        circle, arcs = circle_and_arcs(phases)
        scales = torch.cat([amplitude * size, noise.sqrt() * size, frequency], 1)
        direction = cycles / sides / frequency
        columns = [cycles, 1 / frequency, scales, scales.log(), circle, circle * amplitude * size]
        # A wave and its opposite are one, which products of the direction do not tell apart.
        columns += [direction * direction[:, :1], direction[:, :1].asin(), arcs]
        form = self._form(residuals, angles + middle)
        return torch.cat([*columns, form.flatten(1) / amplitude, form[..., 0] * size], 1)

    def _form(self, residuals: Tensor, angles: Tensor) -> Tensor:
        """``(n, waves, envelopes)``: each harmonic's slow change, in phase and in quadrature."""
        cos, sin, tame = angles.cos(), angles.sin(), bounded(residuals)
        waves = [tame * cos, tame * sin, residuals * cos, residuals * sin]
        for _ in range(_HARMONICS - 1):
            real, imaginary = waves[-2:]
            waves += [real * cos - imaginary * sin, real * sin + imaginary * cos]
        envelopes = self.envelopes.to(residuals)
        return torch.stack([wave @ envelopes for wave in waves], 1)


def regressed(basis: Tensor, values: Tensor, weights: Tensor | None = None) -> Tensor:
    """The slopes ``(n, k)`` of ``values (n, steps)`` on a ``basis (n, k, steps)``."""
    weighted = basis if weights is None else basis * weights[:, None]
    return least_squares(weighted @ basis.mT, (weighted @ values[..., None])[..., 0])


def circle_and_arcs(phases: Tensor) -> tuple[Tensor, Tensor]:
    """Their cosines and sines; and the angles cut at two places, of which an arc avoids one."""
    circle = torch.cat([phases.cos(), phases.sin()], 1)
    return circle, torch.cat([phases, phases + math.pi], 1).remainder(math.tau)
