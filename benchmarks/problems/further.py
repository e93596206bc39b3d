"""The kinds of data in other shapes, signs and directions than those of the studies."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator
from scipy import signal

from ..exact import Bounds, importance, limits, on_grid, tempered
from ..measures import Moments
from ..problem import Case, Folder, Problem, uniform
from .astronomy import OBSERVATIONS, from_prior


def in_contexts(
    bounds: Bounds,
    contexts: Callable[[int, Generator], np.ndarray],
    simulate: Callable[[np.ndarray, np.ndarray, Generator], np.ndarray],
    exact: Callable[[np.ndarray, np.ndarray], Moments],
) -> Problem:
    """Trained once, on drawn ``contexts``. ``exact`` gets an observation and its context."""
    rng = np.random.default_rng(1)
    theta = rng.uniform(*limits(bounds), (OBSERVATIONS, len(bounds)))
    seen = contexts(OBSERVATIONS, rng)
    each = zip(simulate(theta, seen, rng), seen, theta, strict=True)
    cases = [Case(x, partial(exact, x, context), context, truth) for x, context, truth in each]
    return Problem(uniform(bounds), simulate, cases, given_as=None, context=contexts(20_000, rng))


def field_posterior(
    x: np.ndarray, power: Callable[[np.ndarray], np.ndarray], bounds: Bounds
) -> Moments:
    """Of a periodic Gaussian field whose waves have this ``power``, given theta."""
    seen = abs(np.fft.fft2(x)) ** 2 / x.size

    def log_likelihood(theta: np.ndarray) -> np.ndarray:
        return -0.5 * (seen / (total := power(theta)) + np.log(total)).sum((1, 2))

    return on_grid(log_likelihood, *limits(bounds), 14)[0]


def ripples(folder: Folder) -> Problem:
    """A periodic field of 24 x 40, which is stretched along a diagonal."""
    bounds: Bounds = {"log_amp": (-0.5, 0.5), "log_length": (0, 1), "shear": (-0.7, 0.7)}
    down, across = np.meshgrid(*(2 * np.pi * np.fft.fftfreq(n) for n in (24, 40)), indexing="ij")
    bend, twist = 4 - 2 * np.cos(down) - 2 * np.cos(across), 2 * np.sin(down) * np.sin(across)

    def power(theta: np.ndarray) -> np.ndarray:
        log_amp, log_length, shear = theta.T[..., None, None]
        return 10**log_amp / (np.exp(-2 * log_length) + bend + shear * twist) + 0.05

    def simulate(theta: np.ndarray, rng: Generator) -> np.ndarray:
        white = np.fft.fft2(rng.normal(size=(len(theta), *bend.shape)))
        return np.fft.ifft2(white * np.sqrt(power(theta))).real.astype("f4")

    def exact(x: np.ndarray, truth: np.ndarray) -> Moments:
        return field_posterior(x, power, bounds)

    return Problem(uniform(bounds), simulate, from_prior(bounds, simulate, exact), given_as=None)


def absorption(folder: Folder) -> Problem:
    """Poisson counts in 300 bins, with a dark line at an unknown place."""
    bounds: Bounds = {"place": (30, 270), "width": (2, 6), "depth": (0.4, 0.8), "level": (60, 120)}
    low, high = limits(bounds)

    def rates(theta: np.ndarray) -> np.ndarray:
        place, width, depth, level = theta.T[..., None]
        return level * (1 - depth * np.exp(-0.5 * ((np.arange(300) - place) / width) ** 2))

    def simulate(theta: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.poisson(rates(theta)).astype("f4")

    def exact(x: np.ndarray, truth: np.ndarray) -> np.ndarray:
        def log_posterior(theta: np.ndarray) -> np.ndarray:
            mean, inside = rates(theta.clip(low, high)), ((theta > low) & (theta < high)).all(1)
            return np.where(inside, (x * np.log(mean) - mean).sum(1), -np.inf)

        return importance(log_posterior, truth, (2000,) * 3 + (8000,))

    return Problem(uniform(bounds), simulate, from_prior(bounds, simulate, exact), given_as=None)


def cooling(folder: Folder) -> Problem:
    """A decay to a floor, read at 20 to 40 irregular times. Errors have heavy tails."""
    bounds: Bounds = {"start": (2, 5), "log_rate": (-1.2, -0.2), "floor": (-1, 1)}

    def logs(count: int, rng: Generator) -> np.ndarray:
        seen = np.arange(40) < rng.integers(20, 41, (count, 1))
        times = np.sort(np.where(seen, rng.uniform(0, 30, seen.shape), np.nan), 1)
        return np.stack([times, np.where(seen, rng.uniform(0.1, 0.5, seen.shape), np.nan)], -1)

    def curves(theta: np.ndarray, context: np.ndarray) -> np.ndarray:
        start, log_rate, floor = theta.T[..., None]
        return floor + start * np.exp(-(10**log_rate) * context[..., 0])

    def simulate(theta: np.ndarray, context: np.ndarray, rng: Generator) -> np.ndarray:
        return curves(theta, context) + context[..., 1] * rng.standard_t(4, context.shape[:2])

    def exact(x: np.ndarray, context: np.ndarray) -> Moments:
        def log_likelihood(theta: np.ndarray) -> np.ndarray:
            z = (x - curves(theta, context)) / context[:, 1]
            return -2.5 * np.nansum(np.log1p(z**2 / 4), 1)

        return on_grid(log_likelihood, *limits(bounds))[0]

    return in_contexts(bounds, logs, simulate, exact)


def ricker(folder: Folder) -> Problem:
    """120 sizes of a chaotic population, which those of the last two years hold back."""
    bounds: Bounds = {"growth": (1.5, 3.2), "crowding": (0.5, 2), "delay": (0, 0.3)}
    bounds |= {"noise": (0.05, 0.4)}
    low, high = limits(bounds)

    def drift(theta: np.ndarray, last: np.ndarray, before: np.ndarray) -> np.ndarray:
        growth, crowding, delay, _ = theta.T[..., None]
        return np.log(last) + growth - crowding * (last + delay * before)

    def simulate(theta: np.ndarray, rng: Generator) -> np.ndarray:
        sizes = [np.ones((len(theta), 1))] * 2
        for _ in range(120):
            sizes.append(rng.lognormal(drift(theta, sizes[-1], sizes[-2]), theta[:, 3:]))
        return np.hstack(sizes[2:])

    def log_posterior(theta: np.ndarray) -> np.ndarray:
        inside, theta = ((theta > low) & (theta < high)).all(1), theta.clip(low, high)
        past = np.append([1.0, 1.0], y)
        z = (np.log(y) - drift(theta, past[1:-1], past[:-2])) / theta[:, 3:]
        return np.where(inside, -(z**2).sum(1) / 2 - len(y) * np.log(theta[:, 3]), -np.inf)

    truth = np.array([2.8, 1.1, 0.12, 0.2])
    y = simulate(truth[None], np.random.default_rng(1))[0]
    return Problem(uniform(bounds), simulate, [Case(y, partial(importance, log_posterior, truth))])


def clouds(folder: Folder) -> Problem:
    """A log-normal field of 20 x 48 with a power law, which is stretched down or across."""
    bounds: Bounds = {"log_amp": (-1.3, -0.7), "slope": (0.5, 1.5), "stretch": (-1, 1)}
    waves = (2 - 2 * np.cos(2 * np.pi * np.fft.fftfreq(n)) for n in (20, 48))
    down, across = np.meshgrid(*waves, indexing="ij")

    def power(theta: np.ndarray) -> np.ndarray:
        log_amp, slope, stretch = theta.T[..., None, None]
        return 10**log_amp * (0.1 + np.exp(stretch) * down + np.exp(-stretch) * across) ** -slope

    def simulate(theta: np.ndarray, rng: Generator) -> np.ndarray:
        white = np.fft.fft2(rng.normal(size=(len(theta), *down.shape)))
        return np.exp(np.fft.ifft2(white * np.sqrt(power(theta))).real).astype("f4")

    def exact(x: np.ndarray, truth: np.ndarray) -> Moments:
        return field_posterior(np.log(x), power, bounds)

    return Problem(uniform(bounds), simulate, from_prior(bounds, simulate, exact), given_as=None)


def sunspot(folder: Folder) -> Problem:
    """A dark, tilted spot on a sloping image of 28 x 20, with logistic noise."""
    bounds: Bounds = {"row": (5, 22), "column": (5, 14), "depth": (2, 5)}
    rows, columns = np.mgrid[:28, :20]

    def brightness(theta: np.ndarray) -> np.ndarray:
        row, column, depth = theta.T[..., None, None]
        down, across = rows - row, columns - column
        return 10 + 0.1 * rows - depth * np.exp(-(down**2 + down * across + across**2) / 8)

    def simulate(theta: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.logistic(brightness(theta), 0.5).astype("f4")

    def exact(x: np.ndarray, truth: np.ndarray) -> Moments:
        def log_likelihood(theta: np.ndarray) -> np.ndarray:
            return -2 * np.log(np.cosh(x - brightness(theta))).sum((1, 2))

        return on_grid(log_likelihood, *limits(bounds), 20)[0]

    return Problem(uniform(bounds), simulate, from_prior(bounds, simulate, exact), given_as=None)


def ringdown(folder: Folder) -> Problem:
    """A dying tone of unknown frequency, in 200 readings of red noise."""
    bounds: Bounds = {"frequency": (0.05, 0.4), "lifetime": (20, 120), "height": (1, 4)}
    bounds |= {"phase": (-1, 1)}
    times, memory = np.arange(200), 0.7

    def tone(theta: np.ndarray) -> np.ndarray:
        frequency, lifetime, height, phase = theta.T[..., None]
        return height * np.exp(-times / lifetime) * np.cos(2 * np.pi * frequency * times + phase)

    def simulate(theta: np.ndarray, rng: Generator) -> np.ndarray:
        return tone(theta) + signal.lfilter([1], [1, -memory], rng.normal(size=(len(theta), 200)))

    def log_likelihood(theta: np.ndarray) -> np.ndarray:
        return -0.5 * (signal.lfilter([1, -memory], [1], x - tone(theta)) ** 2).sum(1)

    x = simulate(np.array([[0.23, 60, 2.5, 0.3]]), np.random.default_rng(1))[0]
    exact = folder.later("ringdown.npy", lambda: tempered(log_likelihood, *limits(bounds))[0])
    return Problem(uniform(bounds), simulate, [Case(x, exact)])


def traps(folder: Folder) -> Problem:
    """Poisson catches on 30 to 70 irregular days, with a trend, a season and a known effort."""
    bounds: Bounds = {"level": (0.5, 2.5), "trend": (-1, 1), "swing": (0, 1)}

    def visits(count: int, rng: Generator) -> np.ndarray:
        made = np.arange(70) < rng.integers(30, 71, (count, 1))
        days = np.sort(np.where(made, rng.uniform(0, 730, made.shape), np.nan), 1)
        return np.stack([days, np.where(made, rng.uniform(0.5, 2, made.shape), np.nan)], -1)

    def rates(theta: np.ndarray, context: np.ndarray) -> np.ndarray:
        (level, trend, swing), years = theta.T[..., None], context[..., 0] / 365 - 1
        return context[..., 1] * np.exp(level + trend * years + swing * np.sin(2 * np.pi * years))

    def simulate(theta: np.ndarray, context: np.ndarray, rng: Generator) -> np.ndarray:
        mean = rates(theta, context)
        return np.where(np.isnan(mean), np.nan, rng.poisson(np.nan_to_num(mean)))

    def exact(x: np.ndarray, context: np.ndarray) -> Moments:
        def log_likelihood(theta: np.ndarray) -> np.ndarray:
            return np.nansum(x * np.log(mean := rates(theta, context)) - mean, 1)

        return on_grid(log_likelihood, *limits(bounds))[0]

    return in_contexts(bounds, visits, simulate, exact)


_MAKERS = ripples, clouds, absorption, sunspot, cooling, traps, ricker, ringdown
PROBLEMS = {make.__name__: make for make in _MAKERS}
