"""Draws by MCMC: where the chains start, and what they are told about the posterior."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._random import Stream
from .._torch_settings import one_thread
from ..samplers import McmcSettings, convergence, find_starts, importance, run_mcmc
from ..samplers.diagnostics import poor
from ..samplers.slicing import on_host
from .conditional import Conditional
from .direct import draw_directly

_MANY_OBSERVATIONS = 16
_OBSERVATIONS_PER_RUN = 256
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
    particles = 1000 if len(given) < _MANY_OBSERVATIONS else 250
    return find_starts(_for_sampler(given), shape, device, particles, show_progress, stream)


def _through_fitted_draws(
    given: Conditional, count: int, stream: Stream
) -> tuple[Tensor, dict[str, Any]] | None:
    """As ``run_chains``, by importance sampling; ``None`` where its weights are poor."""
    scores, dim = on_host(_for_sampler(given), given.device), given.bijection.dim
    proposal, _, worth = importance.fit_proposal(scores, (1, 200 + 60 * dim, dim), stream.numpy)
    if worth[0] < importance.LEAST_EFFICIENCY:
        return None
    thin, steps = math.ceil(1.2 / worth[0]), -(-max(count, 500) // _FITTED_CHAINS)
    shape = steps * thin, _FITTED_CHAINS
    drawn, worth = importance.independence_chains(scores, proposal, *shape, stream.numpy)
    chains = torch.from_numpy(drawn[thin - 1 :: thin]).float().to(given.device)
    found = convergence(chains)
    return None if worth[0] < importance.LEAST_EFFICIENCY or poor(found).any() else (chains, found)


@one_thread()
def run_chains(
    given: Conditional, count: int, settings: McmcSettings, stream: Stream, show_progress: bool
) -> tuple[Tensor, dict[str, Any]]:
    """Chains of ``u`` as ``(steps, chains, m, d)`` with ``count`` draws or more; diagnostics."""
    quick = given.trials and len(given.observed) >= _MANY_TRIALS and settings == McmcSettings()
    if quick and (found := _through_fitted_draws(given, count, stream)):
        return found
    if len(given) >= _MANY_OBSERVATIONS and settings == McmcSettings():
        # The observations already fill each call, so more chains would only add to the warm-up.
        settings = replace(settings, num_chains=24, warmup_steps=40)
    elif (given.trials or given.cost > _DEAR_STEP) and settings == McmcSettings():
        # Each step is dear here, and the chains start from about the right distribution.
        settings = replace(settings, warmup_steps=60)
    runs = []
    for part in given.split(_OBSERVATIONS_PER_RUN):
        chains = run_mcmc(
            _for_sampler(part),
            starts(part, settings.num_chains, stream, show_progress),
            count,
            method=settings.method,
            warmup_steps=settings.warmup_steps,
            thin=settings.thin,
            show_progress=show_progress,
            stream=stream,
        )
        runs.append(chains)
    chains = torch.cat(runs, 2)
    return chains, convergence(chains)
