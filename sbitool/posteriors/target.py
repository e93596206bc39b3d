"""The posterior's density on unbounded space: an estimator, a prior, and any corrections."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .._random import seeded
from .._tensors import as_tensor
from ..estimators import Estimator
from ..files.tensor_file import checksum
from ..priors import BasePrior, Bijection
from .failures import FailureModel
from .mixture import Mixture

LogLikelihood = Callable[[Tensor, Tensor], Any]
_CELL_POINTS = 32
_BLEND_HEADROOM = 5.0  # nats
_ROWS_PER_CALL = 2**17


def same_state(a: nn.Module, b: nn.Module) -> bool:
    return checksum(a.state_dict()) == checksum(b.state_dict())


def cell_points(bijection: Bijection, u: Tensor, count: int = _CELL_POINTS) -> Tensor:
    """``u (..., d)`` as ``(..., count, d)``, with discrete entries spread over their cells."""
    jitter = torch.quasirandom.SobolEngine(bijection.dim).draw(count) + 0.5 / count
    theta = bijection.constrain_unrounded(u.detach())[..., None, :]
    spread = bijection.unconstrain(theta.expand(*u.shape[:-1], *jitter.shape), jitter)[0]
    return torch.where(torch.tensor(bijection.discrete, device=u.device), spread, u[..., None, :])


class Blend(nn.Module):
    """Makes the posterior ``flow ** (1 - share) * (likelihood * prior) ** share``."""

    def __init__(self, likelihood: Estimator, share: float) -> None:
        super().__init__()
        self.likelihood, self.share = likelihood.requires_grad_(False).eval(), share


class Target(nn.Module):
    """The estimator's posterior is reweighted where its pairs did not come from ``prior``:

    they came from ``old_prior``, or from the rounds' ``proposals``, or the estimator did not know
    the prior's bounds or the simulator's ``failures``. After rounds, a ``blend`` may correct it
    too. ``log_likelihood`` replaces all of that by the exact posterior.
    """

    def __init__(
        self,
        estimator: Estimator,
        prior: BasePrior,
        old_prior: BasePrior | None = None,
        proposals: Mixture | None = None,
        log_likelihood: LogLikelihood | None = None,
    ) -> None:
        super().__init__()
        self.estimator, self.prior, self.old_prior = estimator, prior, old_prior
        self.proposals, self.log_likelihood = proposals, log_likelihood
        self.failures: FailureModel | None = None
        self.blend: Blend | None = None
        self.compare_spaces()

    def compare_spaces(self) -> None:
        """Note whether the estimator's bijection is the prior's own, which no draw can leave."""
        prior = self.prior
        self.in_prior_space = same_state(self.estimator.bijection, prior.space)
        self.leaks = prior.has_density and not (self.in_prior_space and prior.rectangular)

    @property
    def bijection(self) -> Bijection:
        return self.estimator.bijection

    @property
    def names(self) -> list[str] | None:
        """The parameters' names, where the estimator knows them."""
        return self.estimator.names

    @property
    def direct(self) -> bool:
        """Whether the estimator can draw from this density, or from one near it."""
        return self.estimator.gives_posterior

    def contains(self, theta: Tensor) -> Tensor:
        return self.prior.contains(theta)

    @property
    def reweighted(self) -> bool:
        corrections = self.old_prior, self.proposals, self.failures, self.log_likelihood
        return self.leaks or any(correction is not None for correction in corrections)

    def log_prior(self, u: Tensor) -> Tensor:
        """The prior's density of the estimator's ``u``."""
        if self.in_prior_space:
            return self.prior.log_prob_unbounded(u)
        bijection = self.estimator.bijection
        return self.prior.log_prob(bijection.constrain(u)) + bijection.log_jacobian(u)

    def log_chance(self, u: Tensor) -> Tensor | float:
        """Of a simulation working, which a likelihood learned from working rows leaves out."""
        return 0.0 if self.failures is None else self.failures.log_chance(u)

    def given(self, x: Tensor, trials: bool = False) -> Conditional:
        """The density for checked observations ``(m, *event)``, which are encoded here, once."""
        with torch.no_grad():
            blocks = x.split(max(1, 2**22 // x[0].numel()))
            context = torch.cat([self.estimator.encode(block) for block in blocks])
        return self.conditional(x, context, trials)

    def conditional(self, x: Tensor, context: Tensor, trials: bool) -> Conditional:
        return Conditional(self, x, context, trials)


class Conditional:
    """The posteriors of ``m`` observations, or the one posterior of them all as ``trials``.

    Points ``u`` are ``(m, r, d)``, and densities ``(m, r)``.
    """

    def __init__(self, target: Target, x: Tensor, context: Tensor, trials: bool = False) -> None:
        self.target, self.x, self.context, self.trials = target, x, context, trials
        self.estimator, self.bijection = target.estimator, target.bijection

    def __len__(self) -> int:
        return 1 if self.trials else len(self.context)

    def split(self, size: int) -> list[Conditional]:
        if self.trials:
            return [self]
        pieces = zip(self.x.split(size), self.context.split(size), strict=True)
        return [self.target.conditional(x, context, False) for x, context in pieces]

    def log_density(self, u: Tensor) -> Tensor:
        """Up to a constant, unless the estimator gives a posterior that needs no weights."""
        if self.target.log_likelihood is not None:
            return self._log_likelihood(u) + self.target.log_prior(u)
        if self.trials:
            blocks = self.context.split(max(1, _ROWS_PER_CALL // max(u.shape[1], 1)))
            terms = (self.estimator.log_density(u, block).sum(0) for block in blocks)
            return sum(terms, self._log_prior(u, len(self.context)))
        value = self.estimator.log_density(u, self.context)
        if not self.estimator.gives_posterior:
            return value + self._log_prior(u, 1)
        return value + self._correction(u, value) if self.target.reweighted else value

    def _log_prior(self, u: Tensor, trials: int) -> Tensor:
        """The prior, times the chance that this many simulations work."""
        return self.target.log_prior(u) + trials * self.target.log_chance(u)

    def propose(self, count: int) -> tuple[Tensor, Tensor]:
        """Draws from the estimator, and the log-weights that turn them into the posterior's."""
        u = self.estimator.draw(count, self.context)
        if self.target.log_likelihood is None:
            log_weights = self._correction(u)
        else:
            log_weights = self.log_density(u) - self.estimator.log_density(u, self.context)
        return u, log_weights.nan_to_num(-math.inf, neginf=-math.inf)

    def _undo_proposals(self, u: Tensor, log_flow: Tensor | None = None) -> Tensor:
        target, blend = self.target, self.target.blend
        assert target.proposals is not None
        log_prior = (target.old_prior or target.prior).log_prob_unbounded(u)
        log_weights = target.proposals.log_weight(u, log_prior)
        if blend is None:
            return log_weights
        log_flow = self.estimator.log_density(u, self.context) if log_flow is None else log_flow
        joint = blend.likelihood.log_density(u, self._likelihood_context) + log_prior
        return log_weights.lerp(joint + target.log_chance(u) - log_flow, blend.share)

    @cached_property
    def _likelihood_context(self) -> Tensor:
        assert self.target.blend is not None
        with torch.no_grad():
            return self.target.blend.likelihood.encode(self.x)

    @cached_property
    def _most_log_weight(self) -> Tensor:
        """A cap, ``(m, 1)``: weights are largest in the flow's tails, where it is least right.

        A blend mends those tails. Its cap only keeps the density down where the flow never draws,
        and the likelihood saw no pairs.
        """
        blended = self.target.blend is not None
        count = 4096 if len(self) == 1 else 256 if blended else 1024
        with torch.no_grad(), seeded(0, self.estimator.device):
            log_weights = self._undo_proposals(self.estimator.draw(count, self.context))
        log_weights = log_weights.nan_to_num(-math.inf)
        if blended:
            return log_weights.amax(1, keepdim=True) + _BLEND_HEADROOM
        return log_weights.topk(count // 200, 1).values[:, -1:]

    def _correction(self, u: Tensor, log_flow: Tensor | None = None) -> Tensor:
        """Log-weights, for the flow's own draws or for any points with their ``log_flow``."""
        target, log_weights = self.target, u.new_zeros(u.shape[:-1])
        if target.proposals is not None:
            log_weights = self._undo_proposals(u, log_flow)
            if target.blend is None or log_flow is not None:
                log_weights = log_weights.minimum(self._most_log_weight)
        if target.failures is not None:
            log_weights = log_weights + target.failures.fence(u)
        if target.old_prior is None and not target.leaks:
            return log_weights
        theta = self.bijection.constrain(u)
        if target.old_prior is not None:
            log_weights = (
                log_weights + target.prior.log_prob(theta) - target.old_prior.log_prob(theta)
            )
        return torch.where(target.prior.contains(theta), log_weights, -math.inf)

    def _log_likelihood(self, u: Tensor) -> Tensor:
        assert self.target.log_likelihood is not None
        thetas, values = self.bijection.constrain(u), []
        for theta, x in zip(thetas, self.x, strict=True):
            x = x.to(theta.dtype) if x.is_floating_point() else x
            result = self.target.log_likelihood(theta, x[None].to(theta.device, copy=True))
            value = as_tensor(result, "What log_likelihood returned").squeeze()
            if value.numel() != len(theta):
                raise ValueError(
                    f"log_likelihood returned shape {tuple(value.shape)} for {len(theta)} rows of "
                    f"theta; expected ({len(theta)},). Sum over the entries of x."
                )
            values.append(value.float().reshape(-1).to(u.device))
        return torch.stack(values)

    def log_normaliser(self) -> Tensor:
        """``(m,)``; a Monte Carlo estimate with a fixed seed where the density is reweighted."""
        if not (self.estimator.gives_posterior and self.target.reweighted):
            return self.context.new_zeros(len(self))
        count, estimates = max(2**15 // len(self), 2**9 if self.target.blend else 2**11), []
        with torch.no_grad(), seeded(0, self.estimator.device):
            for part in self.split(64):
                estimates.append(part.propose(count)[1].logsumexp(1) - math.log(count))
        return torch.cat(estimates).nan_to_num(neginf=-math.log(count))

    def log_height(self, u: Tensor) -> Tensor:
        """``log_density`` as a density of theta, which for discrete entries is a mass."""
        # A likelihood is constant over each cell, and a flow only nearly so.
        if not (any(self.bijection.discrete) and self.estimator.gives_posterior):
            return self.log_density(u) - self.bijection.log_jacobian(u)
        heights = []
        for block in u.split(max(1, _ROWS_PER_CALL // (_CELL_POINTS * len(u))), 1):
            points = cell_points(self.bijection, block).flatten(1, 2)
            values = self.log_density(points) - self.bijection.log_jacobian(points)
            heights.append(values.view(*block.shape[:2], _CELL_POINTS).logsumexp(-1))
        return torch.cat(heights, 1) - math.log(_CELL_POINTS)

    def log_prob(self, theta: Tensor) -> Tensor:
        """The density of ``theta (m, r, d)``."""
        u, log_det = self.bijection.unconstrain(theta)
        discrete = any(self.bijection.discrete)
        value = self.log_height(u) if discrete else self.log_density(u) + log_det
        value = value - self.log_normaliser()[:, None]
        return torch.where(self.target.contains(theta) & ~value.isnan(), value, -math.inf)
