"""Long data that are simulated here, each with an exact posterior, for ``benchmarks.real``."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy import optimize, special, stats

from .posteriordb import Problem, regression, where_allowed


def exact_draws(log_posterior: Callable[[np.ndarray], np.ndarray], start: np.ndarray) -> np.ndarray:
    """By importance sampling from a Student's t that is fitted again and again."""
    rng = np.random.default_rng(0)
    mean = optimize.minimize(lambda t: -log_posterior(t[None])[0], start, method="Nelder-Mead").x
    covariance = 0.01 * np.eye(len(start))
    for count in (3000, 3000, 3000, 3000, 40_000):
        proposal = stats.multivariate_t(mean, 1.5 * covariance, df=5, seed=rng)
        draws = proposal.rvs(count)
        weights = special.softmax(log_posterior(draws) - proposal.logpdf(draws))
        mean, covariance = weights @ draws, np.cov(draws.T, aweights=weights)
    return draws[rng.choice(count, 10_000, p=weights)]


def long_regression(entries: int = 2000) -> Problem:
    """Eleven slopes of correlated covariates and a noise level; the prior hardly counts."""
    rng = np.random.default_rng(5)
    design = rng.normal(size=(entries, 11))
    design += 0.6 * design[:, :1] + 0.5
    design[:, 0] = 1
    y = rng.normal(design @ rng.normal(size=11), 1.5)
    slopes, squares = np.linalg.lstsq(design, y)[:2]
    noise = np.sqrt(squares / rng.chisquare(entries - 12, 10_000))
    spread = rng.multivariate_normal(np.zeros(11), np.linalg.inv(design.T @ design), 10_000)
    draws = np.column_stack([slopes + noise[:, None] * spread, noise])
    columns = {str(k): column for k, column in enumerate(draws.T)}
    return regression(y, design, ["normal(0, 5)"] * 11, "halfnormal(5)", columns)


def garch() -> Problem:
    """500 returns whose variance follows its own past."""

    def walk(theta: np.ndarray, step: Callable[[int, np.ndarray], np.ndarray]) -> tuple:
        (mean, floor, shock, memory), variance, returns, total = theta.T, 1.0, [], 0.0
        for t in range(500):
            sd = np.sqrt(np.abs(variance))
            returns.append(step(t, sd))
            total = total - np.log(sd) - ((returns[-1] - mean) / sd) ** 2 / 2
            variance = floor + shock * (returns[-1] - mean) ** 2 + memory * variance
        return returns, total

    def allowed(theta: np.ndarray) -> np.ndarray:
        inside = (theta > [-2, 0, 0, 0]) & (theta < [2, 2, 1, 1])
        return inside.all(1) & (theta[:, 2] + theta[:, 3] < 1)

    def simulate(theta: np.ndarray, rng: Generator) -> np.ndarray:
        returns = walk(theta, lambda t, sd: rng.normal(theta[:, 0], sd))[0]
        return where_allowed(allowed(theta), np.stack(returns, 1))

    def log_posterior(theta: np.ndarray) -> np.ndarray:
        return np.where(allowed(theta), walk(theta, lambda t, sd: y[t])[1], -np.inf)

    truth = np.array([0.3, 0.25, 0.3, 0.5])
    y = simulate(truth[None], np.random.default_rng(1))[0]
    prior = {"mean": "uniform(-2, 2)", "floor": "uniform(0, 2)"}
    prior |= {"shock": "uniform(0, 1)", "memory": "uniform(0, 1)"}
    return Problem(prior, simulate, y, exact_draws(log_posterior, truth))


def logistic() -> Problem:
    """800 answers of yes or no, with an intercept and four covariates."""
    rng = np.random.default_rng(2)
    design = np.column_stack([np.ones(800), rng.normal(0.5, 1, (800, 4))])

    def simulate(theta: np.ndarray, rng: Generator) -> np.ndarray:
        return (rng.logistic(size=(len(theta), 800)) < theta @ design.T).astype(float)

    def log_posterior(theta: np.ndarray) -> np.ndarray:
        fit = special.log_expit(theta @ design.T * (2 * y - 1)).sum(1)
        return fit - (theta**2).sum(1) / (2 * 2.5**2)

    truth = np.array([-0.5, 1.0, -0.7, 0.3, 0.0])
    y = simulate(truth[None], rng)[0]
    prior = {f"beta{k}": "normal(0, 2.5)" for k in range(5)}
    return Problem(prior, simulate, y, exact_draws(log_posterior, truth))


def state_space() -> Problem:
    """300 noisy readings of a hidden autoregression. The data's noise has heavier tails."""

    def simulate(theta: np.ndarray, rng: Generator, freedom: float = 1e9) -> np.ndarray:
        (level, memory, drive, noise), readings = theta.T, []
        state = rng.normal(0, drive / np.sqrt(1 - memory**2))
        for _ in range(300):
            readings.append(level + state + noise * rng.standard_t(freedom, len(theta)))
            state = rng.normal(memory * state, drive)
        return np.stack(readings, 1)

    def log_posterior(theta: np.ndarray) -> np.ndarray:
        inside = ((theta > [-10, -0.95, 0.05, 0.05]) & (theta < [10, 0.95, 3, 3])).all(1)
        level, memory, drive, noise = np.where(inside[:, None], theta, truth).T
        mean, variance, total = 0.0, drive**2 / (1 - memory**2), 0.0
        for reading in y:  # the Kalman filter
            error, spread = reading - level - mean, variance + noise**2
            total = total - (np.log(spread) + error**2 / spread) / 2
            mean = memory * (mean + variance / spread * error)
            variance = memory**2 * variance * noise**2 / spread + drive**2
        return np.where(inside, total, -np.inf)

    truth = np.array([2.0, 0.75, 0.6, 0.5])
    y = simulate(truth[None], np.random.default_rng(3), freedom=5)[0]
    prior = {"level": "uniform(-10, 10)", "memory": "uniform(-0.95, 0.95)"}
    prior |= {"drive": "uniform(0.05, 3)", "noise": "uniform(0.05, 3)"}
    return Problem(prior, simulate, y, exact_draws(log_posterior, truth))


def seasonal_counts() -> Problem:
    """Five years of weekly cases, each week's rate a season plus a share of the last count."""
    angles = 2 * np.pi * np.arange(260) / 52

    def seasons(theta: np.ndarray) -> np.ndarray:
        return np.exp(theta[:, :3] @ np.stack([np.ones(260), np.sin(angles), np.cos(angles)]))

    def simulate(theta: np.ndarray, rng: Generator) -> np.ndarray:
        counts = [np.zeros(len(theta))]
        for rate in seasons(theta).T:
            counts.append(rng.poisson(rate + theta[:, 3] * counts[-1]))
        return np.stack(counts[1:], 1).astype(float)

    def log_posterior(theta: np.ndarray) -> np.ndarray:
        rates = seasons(theta) + theta[:, 3:].clip(0) * np.append(0, y[:-1])
        fit = (y * np.log(rates) - rates).sum(1) - (theta[:, :3] ** 2).sum(1) / (2 * 1.5**2)
        return np.where((theta[:, 3] > 0) & (theta[:, 3] < 0.95), fit, -np.inf)

    truth = np.array([0.8, 0.6, -0.3, 0.45])
    y = simulate(truth[None], np.random.default_rng(4))[0]
    prior = dict.fromkeys(("level", "sine", "cosine"), "normal(0, 1.5)")
    prior |= {"contagion": "uniform(0, 0.95)"}
    return Problem(prior, simulate, y, exact_draws(log_posterior, truth))


_MAKERS = long_regression, garch, logistic, state_space, seasonal_counts
PROBLEMS = {make.__name__: make for make in _MAKERS}
PROBLEMS |= {f"regression_{size}": partial(long_regression, size) for size in (1000, 10_000)}
