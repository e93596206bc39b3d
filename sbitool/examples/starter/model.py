"""A decaying signal, measured with noise. Put your own simulator in its place."""

import numpy as np

TIMES = np.arange(8)
NOISE = 0.2


def simulate(theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """From parameters (n, 2), in the order of the config's prior, to data (n, 8).

    Draw all noise from rng, so that the config's seed decides the result.
    """
    amplitude, rate = theta[:, :1], theta[:, 1:]
    signal = amplitude * np.exp(-rate * TIMES)
    return signal + rng.normal(0, NOISE, signal.shape)
