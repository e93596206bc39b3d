"""Real data with an exact posterior far narrower than the prior: hares and lynxes, 1900 to 1920.

The counts are thousands of pelts traded by the Hudson's Bay Company. The model is Lotka and
Volterra's, with unknown starting numbers and a log-normal noise level for each species.
"""

from __future__ import annotations

import numpy as np
from scipy import stats

from .tasks import integrate

HARES = "30 47.2 70.2 77.4 36.3 20.6 18.1 21.4 22 25.4 27.1 40.3 57 76.6 52.3 19.5 11.2 7.6 14.6 16.2 24.7"  # noqa: E501
LYNXES = "4 6.1 9.8 35.2 59.4 41.7 19 13 8.3 9.1 7.4 8 12.3 19.5 45.7 51.1 29.7 15.8 9.7 10.1 8.6"
OBSERVED = np.array(f"{HARES} {LYNXES}".split(), dtype=float)
PRIOR = {
    "birth": stats.truncnorm(-2, np.inf, 1, 0.5),
    "predation": stats.truncnorm(-1, np.inf, 0.05, 0.05),
    "death": stats.truncnorm(-2, np.inf, 1, 0.5),
    "conversion": stats.truncnorm(-1, np.inf, 0.05, 0.05),
    "first_hares": stats.lognorm(1, scale=10),
    "first_lynxes": stats.lognorm(1, scale=10),
    "hare_noise": stats.lognorm(1, scale=np.exp(-1)),
    "lynx_noise": stats.lognorm(1, scale=np.exp(-1)),
}


def log_means(theta: np.ndarray) -> np.ndarray:
    birth, predation, death, conversion = theta[:, :4].T

    def slope(logs: np.ndarray) -> np.ndarray:
        hares, lynxes = np.exp(logs.clip(max=12)).T
        return np.stack([birth - predation * lynxes, conversion * hares - death], axis=1)

    logs = integrate(slope, np.log(theta[:, 4:6]), gap=1, count=21, steps=10)
    return logs.reshape(-1, 42).clip(-20, 20)


def simulate(theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.lognormal(log_means(theta), theta[:, 6:].repeat(21, 1))


def exact_draws(count: int = 10_000) -> np.ndarray:
    """By importance sampling with the exact likelihood, from a Student-t that adapts to it."""
    rng = np.random.default_rng(0)
    mean, covariance = np.log([0.55, 0.028, 0.8, 0.024, 34, 6, 0.25, 0.25]), 0.01 * np.eye(8)
    for size in (20_000,) * 5 + (200_000,):
        proposal = stats.multivariate_t(mean, covariance, df=8, seed=rng)
        logs = proposal.rvs(size)
        theta = np.exp(logs)
        scores = stats.norm.logpdf(np.log(OBSERVED), log_means(theta), theta[:, 6:].repeat(21, 1))
        priors = sum(p.logpdf(column) for p, column in zip(PRIOR.values(), theta.T, strict=True))
        log_weights = scores.sum(1) + priors + logs.sum(1) - proposal.logpdf(logs)
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        mean, covariance = weights @ logs, np.cov(logs.T, aweights=weights)
    if 1 / (weights**2).sum() < 2 * count:
        raise RuntimeError("The reference's importance weights are too uneven to trust.")
    return theta[rng.choice(size, count, replace=False, p=weights)]
