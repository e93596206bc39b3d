"""``infer`` with 100 to 1,000 simulations, on five tasks of the SBI benchmark.

Run ``python -m benchmarks.scarce c2st BUDGET [TASK...]`` for the random forest's C2ST at
observations 1 to 3, or ``python -m benchmarks.scarce coverage BUDGET [TASK...]``.
"""

from __future__ import annotations

import argparse
import time
import warnings

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split
from torch import Tensor

import sbitool

from .tasks import OTHER_TASKS, TASKS, Task

FIVE = ["two_moons", "slcp", "bernoulli_glm", "sir", "lotka_volterra"]


def forest_c2st(reference: np.ndarray, samples: np.ndarray) -> float:
    """The accuracy of scikit-learn's default forest on a held-out fifth, as one fold of five."""
    points = (np.concatenate([reference, samples]) - reference.mean(0)) / reference.std(0)
    labels = np.repeat([0, 1], [len(reference), len(samples)])
    train, test, known, wanted = train_test_split(points, labels, test_size=0.2, random_state=1)
    return float(RandomForestClassifier(random_state=1).fit(train, known).score(test, wanted))


def draws(task: Task, observed: Tensor, budget: int, seed: int, count: int) -> np.ndarray:
    simulator = sbitool.Simulator(task.simulate, arrays="numpy", batch_size=2000)
    options = {"budget": budget, "observed": observed, "seed": seed, "show_progress_bars": False}
    posterior = sbitool.infer(simulator, task.prior, device="cpu", **options)
    return posterior.sample((count,), seed=0, show_progress_bars=False).numpy()


def c2st(task: Task, budget: int) -> str:
    scores = []
    for number in (1, 2, 3):
        observed, reference = task.reference(number)
        scores.append(forest_c2st(reference, draws(task, observed, budget, number, 10_000)))
    return f"C2ST {np.mean(scores):.3f}, of {np.round(scores, 3)}"


def coverage(task: Task, budget: int, observations: int = 50) -> str:
    """A run of its own for each observation, whose truth is from the prior."""
    covered = []
    for seed, (truth, x) in enumerate(zip(*task.pairs(observations, seed=0), strict=True)):
        low, high = np.quantile(draws(task, x, budget, seed, 1000), [0.05, 0.95], axis=0)
        covered.append((low < truth.numpy()) & (truth.numpy() < high))
    return f"the 90% intervals cover {np.mean(covered):.1%}; by parameter {np.mean(covered, 0)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["c2st", "coverage"])
    parser.add_argument("budget", type=int)
    parser.add_argument("tasks", nargs="*", default=FIVE)
    options = parser.parse_args()
    warnings.simplefilter("ignore", sbitool.SbiWarning)
    for name in options.tasks:
        began, measure = time.process_time(), c2st if options.measure == "c2st" else coverage
        found = measure({**TASKS, **OTHER_TASKS}[name], options.budget)
        print(
            f"{name}, {options.budget}: {found} ({time.process_time() - began:.0f} s)", flush=True
        )


if __name__ == "__main__":
    main()
