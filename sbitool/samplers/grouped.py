"""Metropolis-within-Gibbs for groups whose parameters come from one normal population.

The ``top`` is what the groups share, and the population's means and sds. A Gaussian ``Sketch`` of
each group's likelihood gives a guess ``q(own | top)`` at its own parameters, and the chains hold
the standard normal ``noise`` that this guess turns into them. Where a group's data are strong that
is the centred parametrisation, and where the population's sd is small the non-centred one, so no
funnel is left. One step moves all groups' noise at once, and another moves the top at that noise.
The true likelihood accepts both, so a poor sketch costs speed and nothing else. A third step draws
the population given the groups' values. It needs no likelihood, and reaches far into the tails.

All is in float64 on the host. There are ``g`` groups, each with ``k`` parameters of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._messages import Progress
from .._random import Stream
from .diagnostics import convergence, poor
from .importance import fit_proposal
from .mcmc import McmcSettings

_FREEDOM = 6  # of the proposals' Student-t tails
_ACCEPTANCE = 0.3  # below this, steps shrink from fresh draws to a random walk
_SHARE_OF_ALL = 0.2  # of the top's steps, which move all its columns
_MOST_NOISE = 7.5  # beyond it, float64 cannot tell the normal's quantiles apart
_TYPICAL_R_HAT = 1.01  # the worst of hundreds of parameters lies above it by chance
# A sketch's errors are some tenths of a nat, and far larger only where a chain has yet to settle.
_RIDGE, _MOST_ERROR = 3.0, 5.0
_MOST_FITTED = 125  # steps, which bounds a fit's memory
_THINS = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25)  # steps for each draw that is kept
# Candidates for each mean and sd. A cut normal's lie on a curved ridge, which needs heavy tails.
_CANDIDATES, _CANDIDATES_FREEDOM = 32, 2
_WINDOWS = (0.15, 0.15, 0.3, 0.4)  # of the warm-up; after each, the proposals are fitted again


def _cut(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A side, and a standard normal's mass beyond each bound on it. Only a tail is precise."""
    sign = torch.where(low > -high, -1.0, 1.0)
    first, last = (0.5 * torch.erfc(sign * end / -math.sqrt(2)) for end in (low, high))
    return sign, first, last


def cut_normal(low: Tensor, high: Tensor, noise: Tensor) -> Tensor:
    """A standard normal between two bounds, at the quantile that ``noise`` has in an uncut one."""
    sign, first, last = _cut(low, high)
    return sign * torch.special.ndtri(first + torch.special.ndtr(noise) * (last - first))


def _noise_of(low: Tensor, high: Tensor, z: Tensor) -> Tensor:
    """What ``cut_normal`` undoes."""
    sign, first, last = _cut(low, high)
    return torch.special.ndtri((torch.special.ndtr(sign * z) - first) / (last - first))


def _log_mass(low: Tensor, high: Tensor) -> Tensor:
    """Infinite where the mass is lost to rounding, so that the density it divides is zero."""
    _, first, last = _cut(low, high)
    return (last - first).abs().where(last != first, math.inf).log()


def log_population(own: Tensor, mean: Tensor, sd: Tensor, bounds: Tensor) -> Tensor:
    """The log-density ``(..., g)`` of ``own (..., g, k)``, for a ``mean`` and ``sd (..., k)``."""
    mean, sd = mean[..., None, :], sd[..., None, :]
    # An infinite bound would give the gradient a NaN.
    log_mass = _log_mass(*((end.clamp(-1e30, 1e30) - mean) / sd for end in bounds))
    return -(((own - mean) / sd).square() / 2 + (sd * math.sqrt(math.tau)).log() + log_mass).sum(-1)


class Sketch(NamedTuple):
    """Each group's log-likelihood as a quadratic about ``centre (g, d)``, the shared ones first."""

    centre: Tensor
    slope: Tensor
    precision: Tensor

    @classmethod
    def of(cls, posterior: Tensor, prior: Tensor) -> Sketch:
        """A Gaussian over a Gaussian, from their draws ``(g, n, d)`` and ``(n, d)``."""
        low, middle, high = prior.quantile(torch.tensor([0.1, 0.5, 0.9]).double(), 0)
        unit = torch.where(high > low, (high - low) / 2.56, 1.0)  # an sd that heavy tails have too
        centre = posterior.mean(1)
        z = (posterior - centre[:, None]) / unit
        variances, axes = torch.linalg.eigh(z.mT @ z / z.shape[1])
        # Where the draws do not vary at all, a discrete parameter is known.
        gains = (1 / variances.clamp(min=1e-12) - 1).clamp(min=0)
        precision = axes * gains[:, None] @ axes.mT / (unit * unit[:, None])
        pull = ((centre - middle) / unit)[:, None] @ (axes * gains.clamp(max=1)[:, None] @ axes.mT)
        return cls(centre, pull[:, 0] / unit, precision)

    def log_likelihood(self, theta: Tensor) -> Tensor:
        offsets = theta - self.centre
        curved = torch.einsum("ngi,gij->ngj", offsets, self.precision)
        return (offsets * (self.slope - curved / 2)).sum(-1)

    def refitted(self, theta: Tensor, scores: Tensor) -> Sketch:
        """Corrected by ridge regression on the true ``scores (n, g)`` at ``theta (n, g, d)``.

        The population holds a group to a part of its likelihood, which a skewed one shapes anew.
        """
        centre, spread, dim = theta.mean(0), theta.std(0), theta.shape[2]
        unit, (rows, columns) = spread.where(spread > 0, 1.0), torch.triu_indices(dim, dim)
        z, errors = (theta - centre) / unit, scores - self.log_likelihood(theta)
        errors = (errors - errors.nanmedian(0).values).nan_to_num().clamp(-_MOST_ERROR, _MOST_ERROR)
        terms = torch.cat([z, z[..., rows] * z[..., columns]], 2)
        terms = (terms - terms.mean(0)).permute(1, 2, 0)
        gram = terms @ terms.mT + _RIDGE * torch.eye(terms.shape[1])
        fit = torch.linalg.solve(gram, terms @ errors.T[..., None])[..., 0]
        half, units = torch.zeros_like(self.precision), unit[:, None] * unit[..., None]
        half[:, rows, columns] = fit[:, dim:]
        values, axes = torch.linalg.eigh(self.precision * units - half - half.mT)
        slope = self.slope - (self.precision @ (centre - self.centre)[..., None])[..., 0]
        precision = axes * values.clamp(min=0)[:, None] @ axes.mT / units
        return Sketch(centre, slope + fit[:, :dim] / unit, precision)


class Top(NamedTuple):
    """At ``n`` points: the ``shared`` parameters, the population, and their prior's density."""

    shared: Tensor
    mean: Tensor
    sd: Tensor
    log_prob: Tensor

    def beside(self, own: Tensor) -> Tensor:
        """Each group's ``theta (n, g, d)``."""
        return torch.cat([self.shared[:, None].expand(-1, own.shape[1], -1), own], 2)


class State(NamedTuple):
    """Of ``n`` chains.

    ``scores (n, g)`` is each group's log-likelihood, and ``ratios`` the log of the population's
    density over the guess.
    """

    top: Tensor
    log_top: Tensor
    noise: Tensor
    own: Tensor
    scores: Tensor
    ratios: Tensor

    @property
    def weights(self) -> Tensor:
        return (self.scores + self.ratios).nan_to_num(-1e30, -1e30, -1e30)

    def moved(self, new: State, taken: Tensor) -> State:
        """``new`` in the chains ``(n,)``, or in the chains' groups ``(n, g)``, that took it."""

        def either(a: Tensor, b: Tensor) -> Tensor:
            return (
                a if a is b else a.where(taken.view(*taken.shape, *[1] * (a.ndim - taken.ndim)), b)
            )

        return State(*map(either, new, self))


@dataclass(frozen=True)
class Model:
    """A hierarchy, as the sampler sees it.

    Attributes:
        log_likelihood: From each group's ``theta (n, g, d)``, the shared ones first, to ``(n, g)``.
        top: Reads unbounded points ``(n, size)``.
        size: Of the top.
        bounds: ``(2, k)``, to which the population is cut.
    """

    log_likelihood: Callable[[Tensor], Tensor]
    top: Callable[[Tensor], Top]
    size: int
    bounds: Tensor
    sketch: Sketch

    def at(self, top: Tensor, noise: Tensor) -> State:
        read = self.top(top)
        own, ratios = self._guess(read, noise=noise)[1:]
        return State(top, read.log_prob, noise, own, self.log_likelihood(read.beside(own)), ratios)

    def under(self, top: Tensor, state: State) -> State:
        """The same groups, under a ``top`` that differs only in its population."""
        read = self.top(top)
        noise, _, ratios = self._guess(read, own=state.own)
        return State(top, read.log_prob, noise, state.own, state.scores, ratios)

    def _guess(
        self, top: Top, noise: Tensor | None = None, own: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A state's ``noise``, ``own`` and ``ratios``, from either of the first two.

        The guess is the sketch times the population, one parameter after another within its bounds.
        """
        (centre, slope, precision), first = self.sketch, top.shared.shape[1]
        sd, offsets = top.sd[:, None].clamp(min=1e-100), top.shared[:, None] - centre[:, :first]
        pull = torch.einsum("gij,ngj->ngi", precision[:, first:, :first], offsets)
        pull = (slope[:, first:] - pull) * sd + (top.mean[:, None] - centre[:, first:]) / sd
        # In units of the population's sd, the matrix stays regular however small that is.
        scaled = precision[:, first:, first:] * sd[..., None] * sd[..., None, :]
        covariance = torch.linalg.inv_ex(scaled + torch.eye(sd.shape[-1]))[0]
        guess = centre[:, first:] + sd * (covariance @ pull[..., None])[..., 0]
        root = sd[..., None] * torch.linalg.cholesky_ex(covariance)[0]
        log_guess, noises = torch.zeros(()), []
        for j, ends in enumerate(self.bounds.T):
            scale = root[..., j, j]
            low, high = ((end - guess[..., j]) / scale for end in ends)
            if noise is not None:
                z = cut_normal(low, high, noise[..., j])
            elif own is not None:
                noises.append(_noise_of(low, high, z := (own - guess)[..., j] / scale))
            guess = guess + root[..., j] * z[..., None]
            log_guess = log_guess - z * z / 2 - scale.log() - _log_mass(low, high)
        ratios = log_population(guess, top.mean, top.sd, self.bounds) - log_guess
        noise = torch.stack(noises, 2) if noise is None else noise
        return noise, guess, ratios.where((noise.abs() < _MOST_NOISE).all(-1), -math.inf)


class Walk:
    """Metropolis steps that keep a fitted Student-t, for each of a batch of targets.

    At a ``size`` of 1 a step is all but a fresh draw, and near 0 a random walk.
    """

    def __init__(self, mean: Tensor, covariance: Tensor, rng: np.random.Generator) -> None:
        self.mean, self.covariance, self.rng = mean, covariance, rng
        self.size = torch.ones_like(mean[..., 0])

    def step(self, points: Tensor, columns: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """New ``points (n, ..., d)``, and the log of the t's density at the old over the new."""
        root = torch.linalg.cholesky(self.covariance[..., columns, :][..., columns])
        z = (root.inverse() @ (points - self.mean)[..., columns, None])[..., 0]
        # A short step now and then leads out of a tail, where fresh draws are refused.
        size = self.size * torch.from_numpy(self.rng.choice([1, 1, 1, 0.5], z.shape[:-1]))
        freedom, before = _FREEDOM + z.shape[-1], _FREEDOM + z.square().sum(-1)
        scale = (before / torch.from_numpy(self.rng.chisquare(freedom, before.shape))).sqrt()
        noise = (size * scale)[..., None] * torch.from_numpy(self.rng.standard_normal(z.shape))
        z, moved = (1 - size * size).sqrt()[..., None] * z + noise, points.clone()
        moved[..., columns] = self.mean[..., columns] + (root @ z[..., None])[..., 0]
        return moved, freedom / 2 * ((_FREEDOM + z.square().sum(-1)) / before).log()

    def accepts(self, gain: Tensor, adapt: bool) -> Tensor:
        if adapt:
            chance = gain.nan_to_num(-math.inf).clamp(max=0).exp().mean(0)
            self.size = (self.size * (chance - _ACCEPTANCE).exp()).clamp(1e-3, 1)
        return gain > -torch.from_numpy(self.rng.standard_exponential(gain.shape))

    def fit(self, draws: Tensor) -> None:
        """Move towards these ``draws (n, ..., d)``, as far as they can tell."""
        self.mean, trust = draws.mean(0), len(draws) / (len(draws) + 30 * draws.shape[-1])
        offsets = (draws - self.mean).movedim(0, -1)
        self.covariance = self.covariance.lerp(offsets @ offsets.mT / len(draws), trust)


class Chains:
    """They start from the top's posterior under the sketch, which needs no network."""

    def __init__(self, model: Model, count: int, rng: np.random.Generator) -> None:
        origin = torch.zeros(len(model.sketch.centre), model.bounds.shape[1]).double()
        sketched = replace(model, log_likelihood=model.sketch.log_likelihood)

        def scores(points: np.ndarray) -> np.ndarray:
            state = sketched.at(torch.from_numpy(points[0]), origin[None])
            return (state.log_top + state.weights.sum(1)).nan_to_num(-1e30)[None].numpy()

        points = fit_proposal(scores, (1, 100 * model.size, model.size), rng).points[0]
        self.model, self.rng, tops = model, rng, torch.from_numpy(rng.permutation(points))
        self.top = Walk(tops.mean(0), tops.T.cov(), rng)
        self.groups = Walk(origin, (origin + 1).diag_embed(), rng)
        noise = torch.from_numpy(rng.standard_normal((count, *origin.shape)))
        self.state = model.at(tops[torch.arange(count) % len(tops)], noise)
        # The mean squared jump of the population's step. Fresh draws make twice the variance.
        self.jumps = torch.zeros_like(self.top.mean)

    def _move_groups(self, old: State, adapt: bool) -> State:
        noise, back = self.groups.step(old.noise)
        new = self.model.at(old.top, noise)._replace(log_top=old.log_top)
        gain = new.weights - old.weights + back + (old.noise.square() - noise.square()).sum(-1) / 2
        return old.moved(new, self.groups.accepts(gain, adapt))

    def _move_top(self, old: State, adapt: bool) -> State:
        # Fewer columns are accepted more often. Those that the population's own step draws well
        # join only now and then, which is enough to leave a funnel's neck.
        slow = (self.jumps < self.top.covariance.diag()) | (self.rng.random() < _SHARE_OF_ALL)
        if not slow.any():
            return old
        top, back = self.top.step(old.top, slow)
        new = self.model.at(top, old.noise)
        gain = new.log_top - old.log_top + (new.weights - old.weights).sum(1) + back
        return old.moved(new, self.top.accepts(gain, adapt))

    def _move_population(self, old: State) -> State:
        """Each mean and sd is resampled from among itself and fresh candidates.

        Given the groups' values the pairs are independent, so all are weighed in one call.
        """
        count, _, pairs = old.own.shape
        centre, spread = self.top.mean, self.top.covariance.diag().sqrt()
        pair = (torch.arange(self.model.size) - self.model.size) // 2 + pairs
        mask = pair == torch.arange(pairs)[:, None]  # (k, size): the columns of each
        shape = _CANDIDATES, count, self.model.size
        z = torch.from_numpy(self.rng.standard_t(_CANDIDATES_FREEDOM, shape))
        z[0] = (old.top - centre) / spread
        tops = (centre + spread * z)[:, :, None].where(mask, old.top[:, None])
        _, mean, sd, log_top = self.model.top(tops)
        # A pair's candidates differ in its own term alone.
        mean, sd = (one.diagonal(dim1=2, dim2=3)[..., None] for one in (mean, sd))
        bounds = self.model.bounds[..., None, None]
        log_weights = log_top + log_population(old.own.mT[..., None], mean, sd, bounds).sum(-1)
        tails = (z * z / _CANDIDATES_FREEDOM).log1p() * (_CANDIDATES_FREEDOM + 1) / 2
        log_weights = (log_weights + tails @ mask.T.double()).nan_to_num(-math.inf, -math.inf)
        chosen = (log_weights + torch.from_numpy(self.rng.gumbel(size=log_top.shape))).argmax(0)
        columns = chosen[:, pair.clamp(min=0)].where(pair >= 0, 0)
        top = (centre + spread * z.gather(0, columns[None])[0]).where(columns > 0, old.top)
        new = self.model.under(top, old)
        return old.moved(new, new.ratios.isfinite().all(1))

    def sweep(self, adapt: bool = False) -> State:
        state = self._move_top(self._move_groups(self.state, adapt), adapt)
        self.state = self._move_population(state)
        if adapt:
            self.jumps = self.jumps.lerp((self.state.top - state.top).square().mean(0), 0.1)
        return self.state

    def fit(self, recent: Sequence[State]) -> None:
        """Fit the sketches and the proposals to where the chains have been, up to now."""
        seen, model = State(*map(torch.cat, zip(*recent, strict=True))), self.model
        theta = model.top(seen.top).beside(seen.own)
        self.model = replace(model, sketch=model.sketch.refitted(theta, seen.scores))
        # A group that the new guess cannot reach has no weight, and so takes its next step.
        seen = self.model.under(seen.top, seen)
        seen = seen._replace(noise=seen.noise.nan_to_num().clamp(-_MOST_NOISE, _MOST_NOISE))
        self.state = State(*(part[-len(self.state.top) :] for part in seen))
        self.top.fit(seen.top)
        self.groups.fit(seen.noise)


def run_grouped(
    model: Model, count: int, settings: McmcSettings, stream: Stream, show_progress: bool
) -> tuple[Tensor, Tensor]:
    """``count`` draws or more: the top ``(n, chains, size)`` and the own ``(n, chains, k g)``.

    Unless ``thin`` is set, the chains run on until they agree, and a typical parameter's draws are
    worth half their number. Each time that they fall short, they are fitted again.
    """
    chains = Chains(model, settings.num_chains, stream.numpy)
    with Progress("MCMC warm-up", settings.warmup_steps, show_progress) as progress:
        for share in _WINDOWS:
            recent = []
            for _ in range(max(round(share * settings.warmup_steps), 4)):
                recent.append(chains.sweep(adapt=True))
                progress.advance()
            chains.fit(recent)
    steps = max(-(-max(count, 500) // settings.num_chains), 50)
    rows: list[Tensor] = []
    with Progress("MCMC, step", show=show_progress) as progress:
        for thin in [settings.thin] if settings.thin else _THINS:
            recent = []
            while len(rows) < thin * steps:
                recent.append(state := chains.sweep())
                rows.append(torch.cat([state.top, state.own.mT.flatten(1)], 1))
                progress.advance()
            draws = torch.stack([rows[int((kept + 1) * thin) - 1] for kept in range(steps)])
            found = convergence(draws)
            enough = 2 * found["ess"].median() > steps * settings.num_chains
            if enough and found["r_hat"].median() < _TYPICAL_R_HAT and not poor(found).any():
                break
            chains.fit(recent[-_MOST_FITTED:])
    return draws[..., : model.size], draws[..., model.size :]
