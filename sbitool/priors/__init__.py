"""Priors, and their bijections to unbounded space."""

from .base import BasePrior
from .bijection import Bijection, build_bijection
from .prior import BoxUniform, EmpiricalPrior, Prior, as_prior, build_prior
from .transform import mcmc_transform

__all__ = [
    "BasePrior",
    "Bijection",
    "BoxUniform",
    "EmpiricalPrior",
    "Prior",
    "as_prior",
    "build_bijection",
    "build_prior",
    "mcmc_transform",
]
