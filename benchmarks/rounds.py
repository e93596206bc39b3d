"""The accuracy of ``infer`` with its defaults, as the mean C2ST over observations 1 to 3.

Run ``python -m benchmarks.rounds [TASK...] [--budgets 1000 10000] [--method nle] [--plot FILE]``.
The task ``pelts`` is the real data of ``pelts.py``.
"""

from __future__ import annotations

import argparse
import itertools
from typing import Any

import numpy as np
import torch
from joblib import Parallel, delayed

import sbitool

from . import pelts
from .tasks import OTHER_TASKS, TASKS, c2st

# The benchmark's best method at 10,000 simulations. The last three are from its authors' rerun
# with sbi 0.23 (github.com/sbi-benchmark/results), which left out sir.
PUBLISHED = {
    "two_moons": 0.528,
    "gaussian_mixture": 0.551,
    "gaussian_linear": 0.536,
    "lotka_volterra": 0.738,
    "slcp": 0.713,
    "gaussian_linear_uniform": 0.523,
    "bernoulli_glm": 0.561,
    "bernoulli_glm_raw": 0.668,
}


def draws(simulate: Any, prior: Any, observed: Any, **options: Any) -> np.ndarray:
    simulator = sbitool.Simulator(simulate, arrays="numpy", batch_size=2000)
    posterior = sbitool.infer(
        simulator, prior, observed=observed, show_progress_bars=False, **options
    )
    return posterior.sample((10_000,), seed=0, show_progress_bars=False).cpu().numpy()


def score(name: str, number: int, **options: Any) -> str | float:
    """The C2ST at one observation; for the real data, a line on one seed's errors."""
    torch.set_num_threads(1)
    if name != "pelts":
        task = {**TASKS, **OTHER_TASKS}[name]
        x_o, reference = task.reference(number)
        return c2st(reference, draws(task.simulate, task.prior, x_o, seed=number, **options))
    exact = pelts.exact_draws()
    ours = draws(pelts.simulate, pelts.PRIOR, pelts.OBSERVED, seed=number, **options)
    shifts, widths = abs(ours.mean(0) - exact.mean(0)) / exact.std(0), ours.std(0) / exact.std(0)
    return (
        f"seed {number}: means within {shifts.max():.2f} sd, "
        f"widths {widths.min():.2f} to {widths.max():.2f} times"
    )


def plot(curves: dict[str, dict[int, float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.2 * len(curves), 2.7), layout="constrained")
    axes = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for axis, (name, curve) in zip(axes, curves.items(), strict=True):
        axis.semilogx(list(curve), list(curve.values()), "o-", color="#0072B2", label="infer")
        if name in PUBLISHED:
            axis.plot(10_000, PUBLISHED[name], "x", color="#D55E00", label="best published")
        axis.axhline(0.5, color="grey", linewidth=0.8, linestyle=":")
        axis.set(title=name, xlabel="simulations", ylim=(0.46, 1))
    axes[0].set_ylabel("C2ST (0.5 is exact)")
    axes[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*TASKS, *OTHER_TASKS, "pelts"])
    parser.add_argument("--budgets", nargs="+", type=int, default=[1000, 10_000])
    parser.add_argument("--method", default="npe")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--plot")
    options = parser.parse_args()
    settings = {"method": options.method, "device": options.device}
    cases = list(itertools.product(options.tasks, options.budgets))
    results = Parallel(-1, return_as="generator")(
        delayed(score)(name, number, budget=budget, **settings)
        for name, budget in cases
        for number in (1, 2, 3)
    )
    curves: dict[str, dict[int, float]] = {}
    for name, budget in cases:
        three = list(itertools.islice(results, 3))
        if name == "pelts":
            print(f"pelts, {budget} simulations", *three, sep="\n  ")
            continue
        mean = curves.setdefault(name, {})[budget] = float(np.mean(three))
        print(f"{name}, {budget} simulations: C2ST {mean:.3f}; {np.round(three, 3)}")
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
