"""Draws by MCMC: where the chains start, and what they are told about the posterior."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._random import draw_seed
from ..samplers import McmcSettings, convergence, find_starts, run_mcmc
from ..samplers.mixture import fit_mixture
from .direct import draw_directly
from .target import Conditional

_MANY_OBSERVATIONS = 16
_OBSERVATIONS_PER_RUN = 256


def _for_sampler(given: Conditional) -> Callable[[Tensor], Tensor]:
    """The log-density with the chains first: from ``(r, m, d)`` to ``(r, m)``."""
    return lambda u: given.log_density(u.transpose(0, 1)).T


def _starts(given: Conditional, count: int, show_progress: bool = False) -> Tensor:
    """``(count, m, d)`` points, shared among the modes by their mass."""
    if given.target.direct:
        return draw_directly(given, count)[0].transpose(0, 1)
    shape, device = (count, len(given), given.bijection.dim), given.estimator.device
    particles = 1000 if len(given) < _MANY_OBSERVATIONS else 250
    return find_starts(_for_sampler(given), shape, device, particles, show_progress)


def run_chains(
    given: Conditional, count: int, settings: McmcSettings, show_progress: bool
) -> tuple[Tensor, dict[str, Any]]:
    """Chains of ``u`` as ``(steps, chains, m, d)`` with ``count`` draws or more; diagnostics."""
    if len(given) >= _MANY_OBSERVATIONS and settings == McmcSettings():
        # The observations already fill each call, so more chains would only add to the warm-up.
        settings = replace(settings, num_chains=24, warmup_steps=40)
    elif (given.trials or given.estimator.kind == "fmpe") and settings == McmcSettings():
        # Each step is dear here, and the chains start from about the right distribution.
        settings = replace(settings, warmup_steps=60)
    runs = []
    for part in given.split(_OBSERVATIONS_PER_RUN):
        chains = run_mcmc(
            _for_sampler(part),
            _starts(part, settings.num_chains, show_progress),
            count,
            method=settings.method,
            warmup_steps=settings.warmup_steps,
            thin=settings.thin,
            show_progress=show_progress,
        )
        runs.append(chains)
    chains = torch.cat(runs, 2)
    return chains, convergence(chains)


def log_integral(given: Conditional) -> Tensor:
    """The log of each density's integral, ``(m,)``, by importance sampling from a mixture."""
    count = max(2**13 // len(given), 2**9)
    rng = np.random.default_rng(draw_seed())
    mixture = fit_mixture(_starts(given, 250).transpose(0, 1).cpu().double().numpy(), rng)
    points, log_q = (torch.from_numpy(array).float() for array in mixture.sample(count, rng))
    device = given.estimator.device
    log_weights = given.log_density(points.to(device)) - log_q.to(device)
    return log_weights.nan_to_num(-math.inf, neginf=-math.inf).logsumexp(1) - math.log(count)
