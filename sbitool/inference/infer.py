"""The whole job in one call."""

from __future__ import annotations

from typing import Any

from ..posteriors import Posterior
from .snpe import SNPE


def infer(
    simulator: Any,
    prior: Any,
    *,
    budget: int = 10_000,
    observed: Any = None,
    estimator: Any = None,
    training: Any = None,
    seed: int | None = None,
    device: Any = "auto",
    num_workers: int = 1,
) -> Posterior:
    from ..simulation import simulate

    inference = SNPE(prior, estimator or "nsf", device)
    theta, x = simulate(simulator, inference.prior, budget, seed=seed, num_workers=num_workers)
    inference.append_simulations(theta, x).train(seed=seed, **(training or {}))
    posterior = inference.build_posterior()
    posterior.record.simulations = theta.cpu(), x.cpu()
    return posterior if observed is None else posterior.set_default_x(observed)
