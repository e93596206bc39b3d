"""``infer`` with its defaults against Stan's exact posterior, on eight problems of posteriordb.

Run ``python -m benchmarks.real FOLDER [PROBLEM...] [--budgets 10000 2000] [--seeds 3]``, where
FOLDER is the ``posterior_database`` of a clone of github.com/stan-dev/posteriordb. ``--stored``
trains on pairs of the prior, blind to the observation, and ``--plot FILE`` draws the first problem.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np

import sbitool

from . import long_problems, posteriordb


def word(shift: float, least: float, most: float) -> str:
    if shift <= 0.5 and least >= 0.8 and most <= 1.25:
        return "matches"
    return "usable" if shift <= 1 and least >= 0.7 and most <= 1.6 else "off"


def solve(problem: posteriordb.Problem, budget: int, seed: int, stored: bool) -> np.ndarray:
    simulator = sbitool.Simulator(problem.simulate, arrays="numpy", batch_size=2000)
    options = {"budget": budget, "seed": seed, "observed": None if stored else problem.observed}
    posterior = sbitool.infer(simulator, problem.prior, show_progress_bars=False, **options)
    draws = posterior.sample((10_000,), x=problem.observed, seed=0, show_progress_bars=False)
    return draws.cpu().numpy()


def plot(problem: posteriordb.Problem, draws: np.ndarray, path: str) -> None:
    from matplotlib.figure import Figure

    ours, names = problem.comparable(draws), list(problem.prior)
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    above, below = figure.subfigures(2)
    data = above.subplots()
    data.plot(problem.observed, color="black", linewidth=0.8)
    data.set(xlabel="entry", ylabel="the data")
    axes = below.subplots(1, len(names))
    for axis, name, mine, exact in zip(axes, names, ours.T, problem.reference.T, strict=True):
        style = {"bins": np.histogram_bin_edges(np.append(mine, exact), 35), "density": True}
        axis.hist(exact, color="0.75", label="Stan, with the likelihood", **style)
        axis.hist(mine, histtype="step", color="#0072B2", lw=1.5, label="infer, without", **style)
        axis.set(xlabel=name, yticks=[])
    below.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("problems", nargs="*", default=list(posteriordb.PROBLEMS))
    parser.add_argument("--budgets", nargs="+", type=int, default=[10_000, 2000])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--stored", action="store_true")
    parser.add_argument("--plot")
    options = parser.parse_args()
    for name in options.problems:
        if name in long_problems.PROBLEMS:
            problem = long_problems.PROBLEMS[name]()
        else:
            problem = posteriordb.PROBLEMS[name](posteriordb.from_folder(options.folder))
        for budget in options.budgets:
            began = time.process_time()
            runs = [solve(problem, budget, seed, options.stored) for seed in range(options.seeds)]
            seconds = (time.process_time() - began) / options.seeds
            shift, least, most = np.median([problem.distance(draws) for draws in runs], 0)
            print(
                f"{name}, {budget} simulations: shift {shift:.2f}, widths {least:.2f} to "
                f"{most:.2f}: {word(shift, least, most)}; {seconds:.0f} s of CPU",
                flush=True,
            )
            if options.plot and (name, budget) == (options.problems[0], options.budgets[0]):
                plot(problem, runs[0], options.plot)


if __name__ == "__main__":
    main()
