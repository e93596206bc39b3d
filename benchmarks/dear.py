"""A dear simulator, against its exact posterior.

Run ``python -m benchmarks.dear [CASE ...]``. Each line has the shift and the widths.
"""

from __future__ import annotations

import sys
import tempfile
import warnings
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import special

import sbitool
from sbitool.samplers.importance import fit_proposal

from .posteriordb import distance

# Twelve log-concentrations of a drug in two compartments. The parameters are logs.
DOSE = {
    "uptake": (-1.2, 1.1),
    "clearance": (0, 2.3),
    "volume": (1.6, 3.9),
    "exchange": (0, 3),
    "depot": (3, 5.3),
    "base": (-4.6, -1.2),
}
PRIOR = {name: f"uniform({low}, {high})" for name, (low, high) in DOSE.items()}
TRUTHS = np.array(
    [[0.2, 1.4, 2.7, 1.8, 4.2, -3], [-0.6, 1.9, 3.1, 1, 4.8, -4], [0.7, 0.9, 2.2, 2.4, 3.9, -2]]
)
HOURS = np.array([0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 24, 48, 96])


def curve(theta: np.ndarray, coarse: bool = False) -> np.ndarray:
    uptake, clearance, volume, exchange, depot, base = np.exp(theta).T[..., None]
    back = exchange / depot
    total = (clearance + exchange) / volume + back
    root = np.sqrt(total**2 - 4 * back * clearance / volume)
    rates, level = [(total + root) / 2, (total - root) / 2, uptake], 0.0
    for k, rate in enumerate(rates):
        decay = (1 + rate / 2) ** (-2 * HOURS) if coarse else np.exp(-rate * HOURS)
        level = level + (back - rate) / (rates[k - 1] - rate) / (rates[k - 2] - rate) * decay
    return np.log((100 * uptake / volume * level).clip(0) + base)


def dose(theta: np.ndarray, rng: Generator, coarse: bool = False) -> np.ndarray:
    return rng.normal(curve(np.asarray(theta, float), coarse), 0.1)


def dose_score(theta: np.ndarray, x: np.ndarray) -> np.ndarray:
    low, high = np.array(list(DOSE.values())).T
    score = -0.5 * (((curve(theta.clip(low, high)) - x) / 0.1) ** 2).sum(1)
    return np.where(((theta > low) & (theta < high)).all(1), score, -np.inf)


def exact_draws(x: np.ndarray) -> np.ndarray:
    """By importance sampling with the exact likelihood, on the probits of the uniform prior."""
    low, high = np.array(list(DOSE.values())).T

    def scores(u: np.ndarray) -> np.ndarray:
        return dose_score(low + (high - low) * special.ndtr(u[0]), x) - (u**2).sum(2) / 2

    rng = np.random.default_rng(0)
    u, log_q = fit_proposal(scores, (1, 6000, len(DOSE)), rng, 0.9).proposal.sample(200_000, rng)
    weights = special.softmax(scores(u) - log_q)[0]
    return low + (high - low) * special.ndtr(rng.choice(u[0], 10_000, p=weights))


def unrelated(theta: np.ndarray, rng: Generator) -> np.ndarray:
    """It depends on theta as much as ``dose`` does, and in quite another way."""
    return rng.normal(np.sin(3 * np.asarray(theta)).repeat(2, 1), 0.1)


def run(case: str, number: int) -> tuple[Any, np.ndarray]:
    """The posterior, and the observation that it is for."""
    rng = np.random.default_rng(number)
    x, near = (dose(TRUTHS[number][None] + shift, rng)[0] for shift in (0, 0.1))
    infer = partial(sbitool.infer, dose, PRIOR, seed=number, show_progress_bars=False)
    if case == "300+300":
        with tempfile.TemporaryDirectory() as folder:
            return [infer(budget=n, observed=x, store=folder) for n in (300, 600)][-1], x
    if case == "reuse":
        return infer(budget=200, observed=near, reuse=infer(budget=300, observed=x)), near
    if case == "cheap":
        return infer(budget=100, observed=x, cheap=(partial(dose, coarse=True), 10_000)), x
    if case == "unrelated":
        return infer(budget=100, observed=x, cheap=(unrelated, 1000)), x
    return infer(budget=int(case), observed=x), x


def main() -> None:
    warnings.simplefilter("ignore", sbitool.SbiWarning)
    for case in sys.argv[1:] or ["100", "300", "600", "300+300", "reuse", "cheap", "unrelated"]:
        found = []
        for number in range(len(TRUTHS)):
            posterior, x = run(case, number)
            draws = posterior.sample((4000,), seed=0, show_progress_bars=False).numpy()
            found.append(distance(draws, exact_draws(x)))
        shift, least, most = np.median(found, 0)
        print(
            f"| {case} | {shift:.2f} | {least:.2f} to {most:.2f} |",
            np.round(found, 2).tolist(),
            flush=True,
        )


if __name__ == "__main__":
    main()
