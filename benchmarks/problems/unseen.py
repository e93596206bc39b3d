"""Four more problems with an exact likelihood, which had no part in the design or its limits."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from ..exact import Bounds, limits, on_grid, tempered
from ..measures import Moments
from ..problem import Case, Folder, Problem, uniform
from . import further
from .astronomy import from_prior


def swell(folder: Folder) -> Problem:
    """A sea surface of 36 x 22, whose waves have a usual length and a usual direction."""
    bounds: Bounds = {"log_height": (0.5, 1.2), "wavenumber": (0.12, 0.3), "heading": (-1, 1)}
    down, across = np.meshgrid(np.fft.fftfreq(36), np.fft.fftfreq(22), indexing="ij")
    size, angle = np.hypot(down, across), np.arctan2(down, across)
    inner = np.maximum(abs(down), abs(across)) < 0.5  # the other waves are their own mirror images

    def power(theta: np.ndarray) -> np.ndarray:
        log_height, wavenumber, heading = theta.T[..., None, None]
        shape = -(((size - wavenumber) / 0.06) ** 2) / 2 + 1.5 * (np.cos(2 * (angle - heading)) - 1)
        return 0.3 + 10**log_height * np.exp(shape) * inner

    def simulate(theta: np.ndarray, rng: Generator) -> np.ndarray:
        white = np.fft.fft2(rng.normal(size=(len(theta), *size.shape)))
        return np.fft.ifft2(white * np.sqrt(power(theta))).real.astype("f4")

    def exact(x: np.ndarray, truth: np.ndarray) -> Moments:
        return further.field_posterior(x, power, bounds)

    return Problem(uniform(bounds), simulate, from_prior(bounds, simulate, exact), given_as=None)


def comet(folder: Folder) -> Problem:
    """Photon counts of 18 x 30 from a head with a faint tail, at an unknown place."""
    bounds: Bounds = {"row": (4, 13), "column": (5, 20), "flux": (15, 50)}
    rows, columns = np.mgrid[:18, :30]

    def rates(theta: np.ndarray) -> np.ndarray:
        row, column, flux = theta.T[..., None, None]
        down, across = rows - row, columns - column
        tail = 0.3 * np.exp(-(down**2) / 6 - (across - 3) ** 2 / 16)
        return 6 + flux * (np.exp(-(down**2 + across**2) / 3) + tail)

    def simulate(theta: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.poisson(rates(theta)).astype("f4")

    def exact(x: np.ndarray, truth: np.ndarray) -> Moments:
        def log_likelihood(theta: np.ndarray) -> np.ndarray:
            return (x * np.log(mean := rates(theta)) - mean).sum((1, 2))

        return on_grid(log_likelihood, *limits(bounds), 20)[0]

    return Problem(uniform(bounds), simulate, from_prior(bounds, simulate, exact), given_as=None)


def heartbeat(folder: Folder) -> Problem:
    """A narrow pulse that recurs at an unknown rate, in 400 readings with Laplace noise."""
    bounds: Bounds = {"rate": (0.02, 0.12), "height": (0.8, 3), "phase": (-1.5, 1.5)}
    times = np.arange(400)

    def pulses(theta: np.ndarray) -> np.ndarray:
        rate, height, phase = theta.T[..., None]
        return height * np.exp(2 * (np.cos(2 * np.pi * rate * times + phase) - 1))

    def simulate(theta: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.laplace(pulses(theta), 0.7)

    def log_likelihood(theta: np.ndarray) -> np.ndarray:
        return -abs(x - pulses(theta)).sum(1) / 0.7

    x = simulate(np.array([[0.071, 1.6, -0.4]]), np.random.default_rng(1))[0]
    exact = folder.later("heartbeat.npy", lambda: tempered(log_likelihood, *limits(bounds))[0])
    return Problem(uniform(bounds), simulate, [Case(x, exact)])


def tumour(folder: Folder) -> Problem:
    """A volume that grows by a random Gompertz law, and is scanned on 25 to 50 irregular days."""
    bounds: Bounds = {"log_rate": (-1.7, -0.7), "ceiling": (2, 5), "noise": (0.05, 0.3)}

    def scans(count: int, rng: Generator) -> np.ndarray:
        made = np.arange(50) < rng.integers(25, 51, (count, 1))
        return np.where(made, rng.gamma(1.5, 2, made.shape).cumsum(1), np.nan)[..., None]

    def step(theta: np.ndarray, last: np.ndarray, gap: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the sd of the next log volume."""
        log_rate, ceiling, noise = theta.T[..., None]
        kept = np.exp(-(rate := 10**log_rate) * gap)
        return ceiling + kept * (last - ceiling), noise * np.sqrt((1 - kept**2) / (2 * rate))

    def simulate(theta: np.ndarray, context: np.ndarray, rng: Generator) -> np.ndarray:
        logs = [np.zeros((len(theta), 1))]
        for gap in np.diff(context[..., 0], prepend=0).T:
            mean, sd = step(theta, logs[-1], gap[:, None])
            logs.append(mean + sd * rng.normal(size=mean.shape))
        return np.exp(np.hstack(logs[1:]))

    def exact(x: np.ndarray, context: np.ndarray) -> Moments:
        logs, gaps = np.append(0, np.log(x)), np.diff(context[:, 0], prepend=0)

        def log_likelihood(theta: np.ndarray) -> np.ndarray:
            mean, sd = step(theta, logs[:-1], gaps)
            return -np.nansum(((logs[1:] - mean) / sd) ** 2 / 2 + np.log(sd), 1)

        return on_grid(log_likelihood, *limits(bounds))[0]

    return further.in_contexts(bounds, scans, simulate, exact)


PROBLEMS = {make.__name__: make for make in (swell, comet, heartbeat, tumour)}
