"""Trials and hierarchies against the exact likelihood.

Run ``python -m benchmarks.trials JOB FOLDER [ARGUMENT ...]``, with one of the jobs in ``JOBS``.
Trained posteriors are kept in the folder, and later jobs use them. Times are CPU seconds.
"""

from __future__ import annotations

import pickle
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import sbitool
from sbitool.posteriors import Posterior
from sbitool.samplers import McmcSettings, convergence

from . import posteriordb
from .trial_models import (
    BOUNDS,
    EXPERIMENTS,
    HIGH,
    LOW,
    TRIALS,
    decide,
    exact_study,
    experiment,
    study,
    uniform,
)

QUIET = {"seed": 0, "show_progress_bars": False}
say = partial(print, flush=True)


def distance(draws: Any, exact: np.ndarray) -> str:
    return "shift {:.2f}, widths {:.2f} to {:.2f}".format(*posteriordb.distance(draws, exact))


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.process_time()
    return work(*arguments, **options), time.process_time() - start


def inferred(file: Path, *model: Any, **options: Any) -> Posterior:
    """A posterior's file lacks the sets for ``check`` and the time, so those lie beside it."""
    if not file.exists():
        posterior, seconds = timed(sbitool.infer, *model, **options, **QUIET)
        posterior.save(file)
        file.with_suffix(".pickle").write_bytes(
            pickle.dumps((posterior.record.trial_sets, seconds))
        )
    posterior = sbitool.load(file)
    posterior.record.trial_sets, seconds = pickle.loads(file.with_suffix(".pickle").read_bytes())
    epochs = [one["epochs_trained"] for one in posterior.history]
    say(f"{file.stem}: infer took {seconds:.0f} s, with {epochs} epochs")
    return posterior


def drawn(posterior: Posterior) -> tuple[np.ndarray, str]:
    draws, seconds = timed(posterior.sample, (1000,), **QUIET)
    return draws.numpy(), mixing(posterior.diagnostics, seconds)


def mixing(found: dict[str, Any], seconds: float) -> str:
    ess, tail, r_hat = found["ess"].min(), found["ess_tail"].min(), found["r_hat"].max()
    return (
        f"1,000 draws in {seconds:.1f} s, least ESS {ess:.0f} ({ess / seconds:.2f} a second) and "
        f"{tail:.0f} in the tails, R-hat up to {r_hat:.3f}"
    )


def of_one_subject(folder: Path, name: str) -> Posterior:
    one = EXPERIMENTS[name]()
    data = {"trials": one.trials, "context": one.context, "budget": 100_000}
    return inferred(folder / f"{name}.sbi", one.simulate, uniform(one.bounds), **data)


def of_subjects(folder: Path) -> Posterior:
    data = study(14, TRIALS)[1]
    return inferred(folder / "subjects.sbi", decide, uniform(BOUNDS), budget=300_000, **data)


def alone(folder: Path, *names: str) -> None:
    """300 trials of one subject, for these of ``EXPERIMENTS`` or else for all."""
    for name in names or EXPERIMENTS:
        posterior = of_one_subject(folder, name)
        said = drawn(posterior)[1]
        draws = posterior.sample((4000,), **QUIET).numpy()
        say(f"  {distance(draws, EXPERIMENTS[name]().exact())}; {said}")


def samplers(folder: Path) -> None:
    """Importance sampling beside the slice sampler."""
    posterior = of_one_subject(folder, "decisions-0")
    sliced = posterior.changed(mcmc=McmcSettings(warmup_steps=60))  # as when it is the fallback
    exact = EXPERIMENTS["decisions-0"]().exact()
    for name, one in ("importance sampling", posterior), ("the slice sampler", sliced):
        draws, said = drawn(one)
        say(f"{name}: {said}; {distance(draws, exact)}")


def mnle(folder: Path) -> None:
    """Drawing beside ``sbi``'s MNLE, with its default network, sampler and number of chains.

    Only drawing is compared, so its training is cut short. Its chains start amid our draws, and
    warm up for 25 steps in place of 200, which favours it.
    """
    from sbi.inference import MNLE, MCMCPosterior
    from sbi.inference.potentials.likelihood_based_potential import LikelihoodBasedPotential
    from sbi.utils import BoxUniform, mcmc_transform

    from .beside_sbi import sbi_at_work

    def floats(*arrays: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(arrays, -1)).float()

    one, rng = EXPERIMENTS["decisions-0"](), np.random.default_rng(0)
    ours, said = drawn(of_one_subject(folder, "decisions-0"))
    say(f"sbitool: {said}")
    theta = rng.uniform(LOW, HIGH, (20_000, len(LOW)))
    x, context = (part[:, 0] for part in experiment(theta, 1, rng))
    prior = BoxUniform(floats(LOW), floats(HIGH))
    with sbi_at_work():
        inference = MNLE(show_progress_bars=False)
        inference.append_simulations(floats(theta, context), floats(x))
        likelihood = LikelihoodBasedPotential(inference.train(max_num_epochs=3), prior)
        likelihood.set_x(floats(one.trials), x_is_iid=True)
        potential = likelihood.condition_on_theta(floats(one.context), [*range(len(LOW))], prior)
        starts = BoxUniform(*floats(np.quantile(ours, [0.25, 0.75], axis=0)))
        options = {"warmup_steps": 25, "init_strategy": "proposal"}
        theirs = MCMCPosterior(potential, starts, mcmc_transform(prior), **options)
        draws, seconds = timed(theirs.sample, (1000,), floats(one.trials))
    chains = draws.unflatten(0, (theirs.num_chains, -1)).transpose(0, 1)
    say(f"MNLE: {mixing(convergence(chains), seconds)}")
    say(f"  Were they independent, that would be {len(draws) / seconds:.1f} a second.")


def checks(folder: Path, *names: str) -> None:
    """``check`` on the sets that ``infer`` put aside."""
    for name in names or EXPERIMENTS:
        report, seconds = timed(sbitool.check, of_one_subject(folder, name), **QUIET)
        say(f"  check took {seconds:.0f} s\n{report}")


def wrong(folder: Path) -> None:
    """``check`` of a likelihood that is 2 sds off, as the simulator's parameters are shifted.

    The directions are the hardest to see in any one parameter: the posterior's narrowest, and one
    that is spread over all its axes.
    """
    posterior, exact = of_one_subject(folder, "decisions-0"), EXPERIMENTS["decisions-0"]().exact()
    variances, axes = np.linalg.eigh(np.corrcoef(exact.T))
    shifts = 2 * exact.std(0)[:, None] * axes * np.sqrt(variances)
    for shift in shifts[:, 0], shifts.sum(1) / np.sqrt(len(shifts)):

        def shifted(theta: Any, context: Any, rng: Any, shift: np.ndarray = shift) -> np.ndarray:
            return decide(np.asarray(theta) + shift, context, rng)

        report = sbitool.check(posterior, simulator=shifted, budget=20, **QUIET)
        say(f"shifted by {(shift / exact.std(0)).round(1)} sds: {report['calibration']}")


def subjects(folder: Path) -> None:
    """14 subjects of 300 trials."""
    (theta, data), posterior = study(14, TRIALS), of_subjects(folder)
    draws, said = drawn(posterior)
    exact = exact_study(theta, *(data[part].reshape(14, -1, 2) for part in ("trials", "context")))
    ess = convergence(torch.from_numpy(exact)[:, None])["ess"].min()
    shifts, widths = (draws.mean(0) - exact.mean(0)) / exact.std(0), draws.std(0) / exact.std(0)
    say(f"{said}; the reference's least ESS is {ess:.0f}")
    for name, shift, width in zip(posterior.names[:9], shifts, widths, strict=False):
        say(f"{name}: shift {shift:.2f}, width {width:.2f}")
    say(f"the subjects' own: {(abs(shifts[9:]) < 1).sum()} of {len(shifts) - 9} within 1 sd")


def scaling(folder: Path, trials: str = "300") -> None:
    """20 and 200 subjects, with the likelihood of ``subjects``."""
    posterior = of_subjects(folder)
    for count in 20, 200:
        say(count, "subjects:", drawn(posterior.hierarchical(**study(count, int(trials))[1]))[1])


def schools(folder: Path, database: str) -> None:
    """Eight groups of one trial, against Stan's draws in posteriordb's ``posterior_database``."""
    read = posteriordb.from_folder(Path(database))
    data = posteriordb.load(read, "eight_schools-eight_schools_noncentered")[0]
    problem = posteriordb.eight_schools(read)
    posterior = inferred(
        folder / "schools.sbi",
        lambda theta, context, rng: rng.normal(theta[:, 0], context),
        {"effect": "normal(0, 30)"},
        trials=data["y"],
        context=data["sigma"],
        groups=range(8),
        population={"effect": (problem.prior["mu"], problem.prior["tau"])},
    )
    said, draws = drawn(posterior)[1], posterior.sample((4000,), **QUIET).roll(-2, 1)
    say(f"  {distance(draws.numpy(), problem.reference)}; {said}")


JOBS: dict[str, Callable[..., None]] = {
    job.__name__: job for job in (alone, samplers, mnle, checks, wrong, subjects, scaling, schools)
}

if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(exist_ok=True)
    JOBS[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
