"""Draws by MCMC: where the chains start, and what they are told about the posterior."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .._random import Stream, seeded
from .._threads import one_thread
from ..samplers import McmcSettings, convergence, find_starts, importance, run_mcmc
from ..samplers.diagnostics import poor
from ..samplers.slicing import on_host
from ..samplers.students import has_many_modes
from ..samplers.tempering import particles_for
from .conditional import Conditional
from .direct import DEAR, draw_directly

Chains = tuple[Tensor, dict[str, Tensor]]
_MANY_OBSERVATIONS = 16
_OBSERVATIONS_PER_RUN, _OBSERVATIONS_PER_RERUN = 256, 8
_DEAR_STEP = 10  # passes of the default flow
# With fewer trials a posterior may have any shape, and the slice sampler is quick enough.
_MANY_TRIALS = 10
_FITTED_CHAINS = 8


def _for_sampler(given: Conditional) -> Callable[[Tensor], Tensor]:
    """The log-density with the chains first: from ``(r, m, d)`` to ``(r, m)``."""
    return lambda u: given.log_density(u.transpose(0, 1)).T


def starts(given: Conditional, count: int, stream: Stream, show_progress: bool = False) -> Tensor:
    """``(count, m, d)`` points, shared among the modes by their mass."""
    if given.can_draw:
        return draw_directly(given, count, stream)[0].transpose(0, 1)
    shape, device = (count, len(given), given.bijection.dim), given.device
    particles = particles_for(len(given))
    return find_starts(_for_sampler(given), shape, device, particles, show_progress, stream)


def _through_fitted_draws(
    given: Conditional, count: int, stream: Stream, anyway: bool
) -> Chains | None:
    """By importance sampling. Unless ``anyway``, ``None`` but for one mode with good weights."""
    scores, dim = on_host(_for_sampler(given), given.device), given.bijection.dim
    fitted = importance.fit_proposal(
        scores, (len(given), importance.stage_size(dim), dim), stream.numpy
    )
    worth, least = float(fitted.efficiency.min()), importance.LEAST_EFFICIENCY
    if not anyway and (worth < least or importance.has_other_hills(scores, fitted)[0]):
        return None
    thin, steps = math.ceil(1.2 / max(worth, least)), -(-max(count, 500) // _FITTED_CHAINS)
    shape = steps * thin, _FITTED_CHAINS
    drawn, worths = importance.independence_chains(scores, fitted.proposal, *shape, stream.numpy)
    chains = torch.from_numpy(drawn[thin - 1 :: thin]).float().to(given.device)
    found = convergence(chains)
    return (chains, found) if anyway or (worths[0] >= least and not poor(found).any()) else None


def _is_estimated(given: Conditional) -> bool:
    """Whether the density is a random estimate, which only independence chains take rightly."""
    u = Stream(0).normal(1, 8, given.bijection.dim, device=given.device)
    return not torch.allclose(given.log_density(u), given.log_density(u), equal_nan=True)


@one_thread()
def run_chains(
    given: Conditional, count: int, settings: McmcSettings, stream: Stream, show_progress: bool
) -> Chains:
    """Chains of ``u`` as ``(steps, chains, m, d)`` with ``count`` draws or more; diagnostics."""
    quick = given.trials and len(given.observed) >= _MANY_TRIALS and settings == McmcSettings()
    if given.factor.cost >= DEAR:  # the user's likelihood, which may draw random numbers
        with seeded(stream.seed(), given.device):
            if _is_estimated(given) and (
                fitted := _through_fitted_draws(given, count, stream, True)
            ):
                return fitted
    if quick and (fitted := _through_fitted_draws(given, count, stream, False)):
        return fitted
    full, lean = McmcSettings(), settings
    if settings == full and len(given) >= _MANY_OBSERVATIONS:
        # The observations already fill each call, so more chains would only add to the warm-up.
        lean = replace(full, num_chains=24, warmup_steps=40)
    elif settings == full and (given.trials or given.cost > _DEAR_STEP):
        # Each step is dear here, and the chains start from about the right distribution.
        lean = replace(full, warmup_steps=60)
    chains = _chains(given, count, lean, stream, show_progress)
    found, size = convergence(chains), chains.shape[:2].numel()
    if lean == settings:
        return chains, found
    # Those savings fail where there are many modes: the chains then disagree, or lose one.
    doubtful = (found["r_hat"] > found["r_hat_limit"]).any(1).cpu().numpy()
    if lean.num_chains < full.num_chains:
        points = chains[-20:].flatten(0, 1).transpose(0, 1).cpu().double().numpy()
        doubtful |= has_many_modes(points, stream.numpy)
    if not doubtful.any():
        return chains, found
    for rows in torch.from_numpy(doubtful).nonzero()[:, 0].split(_OBSERVATIONS_PER_RERUN):
        part = given if given.trials else replace(given, observed=given.observed[rows])
        again = _chains(part, size, full, stream, show_progress)
        # Each new chain's steps stay together, so that R-hat still compares chains.
        steps = again.transpose(0, 1).flatten(0, 1)
        kept = steps[torch.arange(size, device=steps.device) * len(steps) // size]
        chains[:, :, rows.to(kept.device)] = kept.unflatten(0, (-1, len(chains))).transpose(0, 1)
    return chains, convergence(chains)


def _chains(
    given: Conditional, count: int, settings: McmcSettings, stream: Stream, show_progress: bool
) -> Tensor:
    runs = [
        run_mcmc(
            _for_sampler(part),
            starts(part, settings.num_chains, stream, show_progress),
            count,
            method=settings.method,
            warmup_steps=settings.warmup_steps,
            thin=settings.thin,
            show_progress=show_progress,
            stream=stream,
        )
        for part in given.split(_OBSERVATIONS_PER_RUN)
    ]
    return torch.cat(runs, 2)
