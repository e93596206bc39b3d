"""Draws by MCMC: where the chains start, and what they are told about the posterior."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..samplers import McmcSettings, convergence, run_mcmc
from .direct import draw_directly
from .target import Conditional


def run_chains(
    given: Conditional, count: int, settings: McmcSettings, show_progress: bool
) -> tuple[Tensor, dict[str, Any]]:
    """Chains of ``u`` as ``(steps, chains, m, d)`` with ``count`` draws or more, and their quality."""
    initial = draw_directly(given, settings.num_chains)[0].transpose(0, 1)
    chains = run_mcmc(
        lambda u: given.log_density(u.transpose(0, 1)).T,
        initial,
        count,
        method=settings.method,
        warmup_steps=settings.warmup_steps,
        thin=settings.thin,
        show_progress=show_progress,
    )
    return chains, convergence(chains)
