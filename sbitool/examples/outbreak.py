"""Influenza in an English boarding school in 1978, and an SIR model with overdispersed counts.

The counts are the boys in bed on 14 consecutive days, out of 763 (British Medical Journal,
4 March 1978, as tabulated in the R package ``outbreaks``).
"""

from __future__ import annotations

import numpy as np

BOYS = 763
IN_BED = [3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4]
PRIOR = {
    "infection_rate": "loguniform(0.5, 5)",  # per day
    "recovery_rate": "loguniform(0.1, 2)",  # per day
    "first_cases": "loguniform(0.1, 10)",  # on the day before the first count
    "dispersion": "loguniform(1, 100)",  # a count's variance is mean + mean² / dispersion
}
_STEPS_PER_DAY = 6


def expected_in_bed(theta: np.ndarray) -> np.ndarray:
    """The number infected on each day, ``(n, 14)``, by Runge-Kutta steps of the SIR equations."""
    infection_rate, recovery_rate, first_cases = theta[:, :3].T

    def slope(state: np.ndarray) -> np.ndarray:
        susceptible, infected = state
        infections = infection_rate * susceptible * infected / BOYS
        return np.array([-infections, infections - recovery_rate * infected])

    state, step = np.array([BOYS - first_cases, first_cases]), 1 / _STEPS_PER_DAY
    days = []
    for _ in IN_BED:
        for _ in range(_STEPS_PER_DAY):
            a = slope(state)
            b = slope(state + step / 2 * a)
            c = slope(state + step / 2 * b)
            d = slope(state + step * c)
            state = state + step / 6 * (a + 2 * b + 2 * c + d)
        days.append(state[1])
    return np.stack(days, axis=1)


def simulate(theta: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Negative-binomial counts ``(n, 14)`` for parameters ``(n, 4)`` in the order of ``PRIOR``."""
    mean, dispersion = expected_in_bed(theta), theta[:, 3:]
    return rng.poisson(rng.gamma(dispersion, mean / dispersion))
