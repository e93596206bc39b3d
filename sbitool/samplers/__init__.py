"""MCMC on a batched log-density over unbounded space."""

from .diagnostics import convergence, warn_if_poor
from .mcmc import McmcSettings, run_mcmc

__all__ = ["McmcSettings", "convergence", "run_mcmc", "warn_if_poor"]
