"""The whole job in one call."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .._messages import Stages, check_count, warn
from .._noise_text import Stated
from .._options import MOST_ROWS, TrainOptions, check_numbers, check_together
from .._parts import as_given
from .._random import draw_seed
from .._tensors import Array, Device
from .._threads import one_thread
from .._torch_settings import own_settings
from ..data import LEAST_ROWS, Contexts
from ..estimators import Estimator, EstimatorSpec
from ..estimators.questions import Names
from ..inference import screening
from ..inference.round_folder import held_in
from ..noise import noise_of
from ..posteriors import Posterior
from ..priors import as_prior
from ..simulation.earlier_prior import as_recorded
from ..simulation.simulator import Simulator, as_simulator
from ..summaries.own import Function
from ..training.placement import Placement
from . import admission
from .learning import Learning, Observed
from .multifidelity import read_cheap
from .questions import posed
from .reuse import earlier_rounds, seed_apart
from .run import Run
from .simulations import Folder, Simulations
from .trials import Study

if TYPE_CHECKING:
    from distributed import Client


@own_settings
@one_thread()
def infer(
    simulator: Simulator | Callable[..., Array],
    prior: object,
    *,
    budget: int = 10_000,
    observed: Array = None,
    rounds: int | None = None,
    method: str | None = None,
    estimator: EstimatorSpec | Estimator | str | None = None,
    training: Mapping[str, object] | None = None,
    seed: int | None = None,
    device: Device = "auto",
    num_workers: int = 1,
    client: Client | None = None,
    store: Folder | None = None,
    show_progress_bars: bool = True,
    context: Array = None,
    retry_failed: bool = False,
    assume_same: bool = False,
    robust: bool = False,
    trials: Array = None,
    groups: Array = None,
    population: Mapping[str, Sequence[object]] | None = None,
    reuse: Posterior | Folder | tuple[Array, Array] | None = None,
    cheap: tuple[Simulator | Callable[..., Array], int] | None = None,
    noise: Stated | None = None,
    summaries: Mapping[str, Function] | None = None,
    of_interest: Names = None,
    predict: Names = None,
) -> Posterior:
    """Simulate, train, and return the posterior.

    If this fails or is interrupted after simulating, the exception has the attributes
    ``simulations`` and ``posterior``, with what had been finished.

    Args:
        simulator: A ``Simulator``, a ``CommandSimulator`` or a batched function.
        prior: A prior in any form, such as ``{"rate": "loguniform(0.1, 5)"}``.
        budget: The most distinct rows to simulate.
        observed: One observation. The budget is then spent in rounds near it, and it becomes the
            default. Without it, the posterior serves any observation.
        rounds: How many rounds, of equal size. By default each is sized by how far the posterior
            still moves. With 1, all simulations come from the prior.
        method: ``"npe"``, ``"nle"``, ``"nre"`` or ``"fmpe"``. By default ``"npe"``, and
            ``"nle"`` for ``trials``.
        estimator: What ``posterior_nn`` returns. By default it is an ensemble, which after rounds
            a learned likelihood may correct.
        training: Arguments of ``train``.
        seed: Decides the whole result.
        device: Where training runs and the posterior lives. With ``"auto"`` it lives on a GPU,
            if there is one, and trains there only where that pays.
        num_workers: Local processes for the simulator.
        client: A ``dask.distributed.Client``, in place of local processes.
        store: A folder that keeps the simulations as they finish. The same call again resumes,
            and a larger budget goes on.
        show_progress_bars: Whether to show a bar with the stage and the time left, and a line per
            round, on standard error.
        context: What is known and never modelled, for the simulator's parameter of that name.
            Beside ``observed`` it is that observation's. Otherwise it is ``(n, *event)``, and each
            simulation takes one of its rows at random. Rows may be of unequal length, as a list
            or padded with NaN.
        retry_failed: Run the rows again that ``store`` records as failed.
        assume_same: Go on although the simulator differs from the one that filled ``store``, or
            the folder that is reused.
        robust: Let a few entries of an observation be wrong, as ``posterior_nn(robust=True)`` does.
        trials: In place of ``observed``: ``(t, *event)`` independent trials, each with its row of
            ``context``. The simulator makes one trial a row, and ``budget`` counts those.
        groups: A label for each trial, such as its subject.
        population: What differs between the ``groups``. See ``Posterior.hierarchical``.
        reuse: Earlier simulations, which do not count in ``budget``: a posterior from ``infer``,
            the folder of one, or ``(theta, x)`` from the prior.
        cheap: ``(simulator, budget)`` of a coarse version. It steers the rounds and starts the
            networks, if it predicts the dear simulator's pairs. The posterior is the dear one's.
        noise: What is added to the simulator's output to give x: ``"normal(sd)"``,
            ``"lognormal(sd)"``, ``"student(df, sd)"``, ``"poisson"`` or ``"negative_binomial(k)"``,
            each argument a number, a parameter's name or ``error``; a function from
            ``(signal, theta)`` to a torch distribution; or a dict by part. With ``observed`` the
            runs are then weighted by their exact likelihood, which also gives the evidence.
        summaries: Your own functions, by name, from x ``(n, *event)`` to ``(n, k)``. They compete
            with ours, as for ``posterior_nn``, and ``posterior.choices`` says how they did.
        of_interest: The parameters that the posterior is over, in that order. The simulator and
            the store get them all, with the others drawn from their prior.
        predict: The parts of the simulator's output that are never observed, such as a future or
            a hidden state. ``posterior.predict`` draws them.
    """
    method = ("npe" if trials is None else "nle") if method is None else method
    budget = check_count("budget", budget, LEAST_ROWS, MOST_ROWS)
    seed = None if seed is None else check_count("seed", seed, least=0)
    rounds = None if rounds is None else check_count("rounds", rounds)
    given = {"observed": observed, "trials": trials, "groups": groups, "population": population}
    given |= {"reuse": reuse, "cheap": cheap, "robust": robust or None}
    check_together([name for name, value in given.items() if value is not None], budget, rounds)
    held = held_in(store)
    sort = trials is None and not any(one.has_unsorted_steps for one in held[:1])
    contexts, observed = Contexts.read(context, observed, sort)
    data = observed if trials is None else trials
    options = TrainOptions.from_dict({} if training is None else training)
    prior = as_recorded(
        as_recorded(prior, store), reuse if isinstance(reuse, str | os.PathLike) else None
    )
    if prior is None or not (prior := as_prior(prior, "cpu")).has_density:
        raise ValueError("infer needs a prior to draw from. For stored pairs, use SNPE.")
    check_numbers("budget", budget, prior.dim)
    placement, show = Placement(device), show_progress_bars
    learning = Learning.of(prior, estimator, method, options, placement, show)
    learning = learning.having(robust, noise, summaries)
    prior, learning = posed(learning, of_interest, predict, observed, trials)
    spec = learning.final.learner().spec  # which refuses a method or an estimator that cannot be
    simulator = as_simulator(simulator).on_host_or(placement.home)
    stated = noise_of(spec, prior.names)
    simulator = simulator.of_signals() if stated else simulator
    simulations = Simulations(
        simulator, prior, contexts, spec, num_workers, client, retry_failed, show, stated
    )

    with Stages(show):
        earlier = [] if reuse is None else earlier_rounds(reuse, simulations)
        resuming = store is not None and any(Path(store).expanduser().glob("*"))
        seed = draw_seed() if seed is None and not resuming else seed  # or else the store's own
        seed = None if seed is None else seed_apart(seed, earlier, held)
        coarse = None if cheap is None else read_cheap(cheap, simulations, placement.home)
        aim = None if data is None else Observed(data, as_given(contexts.parts))
        study = None if trials is None else Study.read(trials, groups, population, contexts, prior)
        probing = None if resuming else seed
        layout = admission.check_rows(
            simulations, spec, held, earlier, coarse, aim, not study, probing
        )
        reused = held_in(reuse) if isinstance(reuse, str | os.PathLike) else []
        vet = partial(admission.check_stores, simulations, held, reused, budget, assume_same)
        run = Run(simulations, learning, budget, rounds, seed, store, earlier, coarse, vet)
        if study:
            posterior = run.on_trials(study, mixed=estimator is None and method == "nle")
        else:
            posterior = run.at(aim, layout) if aim else run.everywhere(None)
    pairs = posterior.record.simulations
    assert pairs is not None
    if failed := int((~(usable := pairs.usable())).sum()):
        warn(
            f"Dropped {failed} of {budget} simulations, because they failed or hold NaN or inf."
            + screening.gaps_advice(pairs, usable)
        )
    return posterior
