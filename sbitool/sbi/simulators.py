"""``sbi.simulators``: the linear Gaussian model, ``x ~ N(theta + shift, cov)``."""

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal


def diagonal_linear_gaussian(theta: Tensor, std: float = 1.0) -> Tensor:
    return theta + std * torch.randn_like(theta)


def linear_gaussian(
    theta: Tensor, likelihood_shift: Tensor, likelihood_cov: Tensor, num_discarded_dims: int = 0
) -> Tensor:
    kept = torch.atleast_2d(theta)[:, : -num_discarded_dims or None]
    return MultivariateNormal(kept + likelihood_shift, likelihood_cov).sample()


def true_posterior_linear_gaussian_mvn_prior(
    x_o: Tensor,
    likelihood_shift: Tensor,
    likelihood_cov: Tensor,
    prior_mean: Tensor,
    prior_cov: Tensor,
) -> MultivariateNormal:
    """The rows of ``x_o`` are independent trials."""
    trials, each = torch.atleast_2d(x_o) - likelihood_shift, likelihood_cov.inverse()
    precision = prior_cov.inverse() + len(trials) * each
    pull = prior_cov.inverse() @ prior_mean + each @ trials.sum(0)
    return MultivariateNormal(precision.inverse() @ pull, precision_matrix=precision)
