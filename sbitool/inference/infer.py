"""The whole job in one call."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._messages import check_choice, check_count, warn
from .._random import draw_seed
from .._tensors import Device, as_tensor, resolve_device
from ..estimators import EstimatorSpec
from ..estimators.encoder import Encoder
from ..estimators.rows import read_rows, usable_rows
from ..files.tensor_file import checksum
from ..posteriors import Posterior
from ..priors import as_prior
from ..simulation import Store
from .job import Job, quietly
from .methods import METHODS
from .pairs import LEAST_ROWS
from .round_folder import RoundFolder
from .rounds import default_rounds, run_rounds
from .trainer import check_training_arguments

# An ensemble of three pays while simulations are scarce.
_ENSEMBLE, _AMPLE_BUDGET = 3, 50_000


def infer(
    simulator: Any,
    prior: Any,
    *,
    budget: int = 10_000,
    observed: Any = None,
    rounds: int | None = None,
    method: str = "npe",
    estimator: Any = None,
    training: Mapping[str, Any] | None = None,
    seed: int | None = None,
    device: Device = "auto",
    num_workers: int = 1,
    client: Any = None,
    store: str | os.PathLike[str] | None = None,
    show_progress_bars: bool = True,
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
        rounds: How many rounds; chosen from the budget by default. With 1, all simulations come
            from the prior.
        method: ``"npe"``, ``"nle"``, ``"nre"`` or ``"fmpe"``.
        estimator: What ``posterior_nn`` returns. By default it is an ensemble, which after rounds
            a learned likelihood may correct.
        training: Arguments of ``train``.
        seed: Decides the whole result.
        device: Where training runs and the posterior lives.
        num_workers: Local processes for the simulator.
        client: A ``dask.distributed.Client``, in place of local processes.
        store: A folder that keeps the simulations as they finish. The same call again resumes.
        show_progress_bars: Whether to report progress, and a line per round, on standard error.
    """
    budget = check_count("budget", budget, least=LEAST_ROWS)
    seed = None if seed is None else check_count("seed", seed, least=0)
    rounds = _count_rounds(rounds, budget, observed)
    check_training_arguments({} if training is None else training)
    if prior is None or not (prior := as_prior(prior, "cpu")).has_density:
        raise ValueError("infer needs a prior to draw from. For stored pairs, use SNPE.")
    job = Job(
        simulator,
        prior,
        METHODS[check_choice("method", method, METHODS)],
        estimator,
        dict(training or {}),
        resolve_device(device),
        {"num_workers": num_workers, "client": client},
        show_progress_bars,
    )
    spec = job.trainer(1)._spec
    resuming = store is not None and any(Path(store).expanduser().glob("*"))
    # Left open, a store's own seed is used.
    seed = draw_seed() if seed is None and not resuming else seed
    if observed is not None:
        _check_observation(job, spec, observed, seed, probe=not resuming)
    try:
        if rounds == 1:
            job.pairs.append(job.simulate(prior, budget, seed, store))
            seed = Store(store or "").record["seed"] if seed is None else seed
            ensemble = _ENSEMBLE if budget <= _AMPLE_BUDGET else 1
            posterior = job.posterior = job.learn([0], ensemble, seed)
            if observed is not None:
                posterior.set_default_x(observed).given(None)
        else:
            values = as_tensor(observed, "observed").cpu().double().flatten()
            plan = {"seed": seed, "budget": budget, "rounds": rounds, "method": method}
            plan["observed"] = checksum({"x": values.nan_to_num()})[:16]
            folder = None if store is None else RoundFolder(store, plan)
            seed = folder.seed if folder else seed
            assert seed is not None
            posterior = run_rounds(job, observed, budget, rounds, seed, folder)
    except (Exception, KeyboardInterrupt) as error:
        job.attach_to(error)
        raise
    posterior.record.simulations = job.simulations
    if failed := sum(int((~usable_rows(x, spec)).sum()) for _, x in job.pairs):
        warn(f"Dropped {failed} of {budget} simulations, because they failed or hold NaN or inf.")
    return posterior


def _count_rounds(rounds: int | None, budget: int, observed: Any) -> int:
    if rounds is None:
        return 1 if observed is None else default_rounds(budget)
    rounds = check_count("rounds", rounds)
    if rounds > 1 and observed is None:
        raise ValueError(f"rounds={rounds} needs an observation to aim at. Pass observed=.")
    if budget < rounds * LEAST_ROWS:
        raise ValueError(
            f"A budget of {budget} leaves fewer than {LEAST_ROWS} simulations for each of {rounds} "
            "rounds. Raise the budget, or use fewer rounds."
        )
    return rounds


def _check_observation(
    job: Job, spec: EstimatorSpec, observed: Any, seed: int | None, probe: bool
) -> None:
    """Refuse a broken observation, or one of the wrong shape, before the budget is spent."""
    values = as_tensor(observed, "observed")
    if values.isinf().any() or (values.isnan().any() and not spec.allow_missing):
        raise ValueError(
            "The observation is not finite: it has NaN or inf. Correct those entries, or if they "
            "were not observed, pass estimator=posterior_nn(allow_missing=True)."
        )
    x = None
    if probe and not spec.free_length:
        # These are the run's own first rows. If they fail, the run itself will say why.
        with suppress(Exception), quietly():
            x = read_rows(job.simulate(job.prior, 2, seed, None)[1], spec)
    if x is not None:
        plain = replace(spec, embedding_net=None)
        Encoder(plain, x.shape[1:], None, automatic=False).observations(observed, single=True)
