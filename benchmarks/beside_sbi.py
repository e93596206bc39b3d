"""Speed beside ``sbi``, with the accuracy that it buys. Both toolkits share a process."""

from __future__ import annotations

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.distributions import Distribution, Independent, MultivariateNormal, Uniform

import sbitool
from sbitool.priors import as_prior

from . import problems
from .exact import limits
from .problem import Folder, Problem
from .problems import trials
from .runs import Each, Result
from .solve import QUIET, inferred

T = TypeVar("T")


def _timed(call: Callable[[], T], device: str = "cpu") -> tuple[T, float]:
    """The result, and the seconds until the device has finished."""
    wait = torch.get_device_module(torch.device(device).type).synchronize
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    return result, time.perf_counter() - start


@contextlib.contextmanager
def _elsewhere() -> Iterator[None]:
    """sbi writes logs into the working directory."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def _moved(prior: Distribution | Mapping[str, object], device: str) -> Distribution:
    """sbi needs the prior's own tensors on the device. One by names must be a box."""
    if isinstance(prior, Mapping):
        box = as_prior(prior, device).support.base_constraint
        return Independent(Uniform(box.lower_bound, box.upper_bound, validate_args=False), 1)
    if isinstance(prior, Independent):
        return Independent(_moved(prior.base_dist, device), 1)
    if isinstance(prior, MultivariateNormal):
        return MultivariateNormal(prior.loc.to(device), prior.covariance_matrix.to(device))
    arguments = {name: getattr(prior, name).to(device) for name in prior.arg_constraints}
    return type(prior)(**arguments, validate_args=False)


def _train_and_draw(
    trainer: Any, problem: Problem, pairs: Sequence[torch.Tensor], device: str
) -> tuple[float, float, list[np.ndarray]]:
    """The seconds to train, the median seconds to draw, and the draws for each case."""
    training = _timed(trainer.append_simulations(*pairs).train, device)[1]
    draw = partial(trainer.build_posterior().sample, (problem.draws,), **QUIET)
    observed = [torch.as_tensor(case.observed).float().to(device) for case in problem.cases]
    drawn = [_timed(partial(draw, x=x), device) for x in observed * 3]
    drawing = statistics.median(seconds for _, seconds in drawn)
    return training, drawing, [draws.cpu().numpy() for draws, _ in drawn[: len(observed)]]


def speed(
    folder: Folder,
    task: Each[str] = tuple(problems.GROUPS["five_tasks"]),
    seed: Each[int] = (0, 1),
    budget: int = 10_000,
    device: str = "cpu",
) -> Result:
    """SNPE beside sbi's NPE: the same pairs, a spline flow and default settings each.

    Each reads an image with its own CNN.
    """
    from sbi.inference import NPE
    from sbi.neural_nets import posterior_nn
    from sbi.neural_nets.embedding_nets import CNNEmbedding

    problem = problems.named(task, folder)
    pairs = [rows.float().to(device) for rows in problem.pairs(budget, seed)]
    is_image = len(shape := tuple(pairs[1].shape[1:])) == 2
    spec = sbitool.posterior_nn(embedding_net="cnn" if is_image else None)
    own = partial(sbitool.SNPE, problem.prior, spec, device, **QUIET)
    _train_and_draw(own(), problem, [rows[:200] for rows in pairs], device)  # loads the kernels
    torch.manual_seed(seed)
    ours = _train_and_draw(own(), problem, pairs, device)
    with _elsewhere():
        net = posterior_nn("nsf", embedding_net=CNNEmbedding(shape)) if is_image else "nsf"
        other = NPE(_moved(problem.prior, device), net, device=device, **QUIET)
        theirs = _train_and_draw(other, problem, pairs, device)
    rows = []
    for toolkit, (training, drawing, draws) in {"sbitool": ours, "sbi": theirs}.items():
        each = zip(draws, problem.cases, strict=True)
        figures = [problem.measure(some, case.exact()) for some, case in each]
        row = {"task": task, "seed": seed, "toolkit": toolkit, "training, s": f"{training:.1f}"}
        row["draws, ms"] = f"{1e3 * drawing:.1f}"
        rows.append(row | {k: f"{np.mean([one[k] for one in figures]):.3f}" for k in figures[0]})
    ratios = {"training": theirs[0] / ours[0], "drawing": theirs[1] / ours[1]}
    return {"rows": rows, "times as fast": ratios}


def mnle(folder: Folder, budget: int = 100_000, draws: int = 1000) -> Result:
    """Drawing for 300 trials, beside sbi's MNLE with its default network and sampler."""
    from sbi.inference import MNLE, MCMCPosterior
    from sbi.inference.potentials.likelihood_based_potential import LikelihoodBasedPotential
    from sbi.utils import BoxUniform, mcmc_transform

    def floats(*arrays: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(arrays, -1)).float()

    problem, rng, (low, high) = (
        trials.decisions(folder),
        np.random.default_rng(0),
        limits(trials.BOUNDS),
    )
    case, prior = problem.cases[0], BoxUniform(floats(low), floats(high))
    posterior = inferred(problem, case, budget, seed=0)
    ours, seconds = _timed(lambda: posterior.sample((draws,), seed=0, **QUIET))
    theta = rng.uniform(low, high, (budget // 5, len(low)))
    x, context = (part[:, 0] for part in trials.experiment(theta, 1, rng))
    # Only drawing is compared, so its training is cut short. Its chains start amid our draws,
    # and warm up for 25 steps in place of 200, which favours it.
    with _elsewhere():
        trainer = MNLE(**QUIET).append_simulations(floats(theta, context), floats(x))
        likelihood = LikelihoodBasedPotential(trainer.train(max_num_epochs=3), prior)
        likelihood.set_x(floats(case.observed), x_is_iid=True)
        potential = likelihood.condition_on_theta(floats(case.context), [*range(len(low))], prior)
        starts = BoxUniform(*floats(np.quantile(ours, [0.25, 0.75], axis=0)))
        options = {"warmup_steps": 25, "init_strategy": "proposal"}
        theirs = MCMCPosterior(potential, starts, mcmc_transform(prior), **options)
        other = _timed(lambda: theirs.sample((draws,), floats(case.observed)))[1]
    worth = f"{posterior.diagnostics['ess'].min():.0f}"
    row = {"draws": draws, "s": f"{seconds:.1f}", "least ESS": worth, "s, sbi": f"{other:.0f}"}
    return {"rows": [row]}
