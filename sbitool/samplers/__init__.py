"""MCMC on a batched log-density over unbounded space."""

from .diagnostics import convergence, warn_if_poor
from .mcmc import McmcSettings, run_mcmc
from .tempering import find_starts

__all__ = ["McmcSettings", "convergence", "find_starts", "run_mcmc", "warn_if_poor"]
