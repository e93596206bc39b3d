"""The parts of one call of ``infer``: how it simulates, and how it trains."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._messages import SbiWarning
from .._random import seeded
from .._tensors import has_float64
from ..estimators import posterior_nn
from ..estimators.rows import join_rows, usable_rows
from ..posteriors import Posterior
from ..posteriors.failures import fit_failures
from ..priors import BasePrior
from ..simulation import simulate
from .trainer import Trainer

_MOST_FAILURE_ROWS = 20_000


@contextmanager
def quietly(pattern: str = "") -> Iterator[None]:
    """Hold back our warnings whose start matches ``pattern``."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", pattern, SbiWarning)
        yield


@dataclass
class Job:
    """``pairs`` has each round's simulations on the host, and ``posterior`` the latest result."""

    simulator: Any
    prior: BasePrior
    trainer_type: Any
    estimator: Any
    training: dict[str, Any]
    device: torch.device
    engine: dict[str, Any]
    show_progress_bars: bool
    pairs: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    posterior: Posterior | None = None

    @property
    def simulations(self) -> tuple[Tensor, Tensor] | None:
        if not self.pairs:
            return None
        thetas, xs = zip(*self.pairs, strict=True)
        return torch.cat(thetas), join_rows(list(xs))

    def simulate(
        self, proposal: Any, count: int, seed: int | None, store: str | os.PathLike[str] | None
    ) -> tuple[Tensor, Tensor]:
        # A device without float64 would round the results before they are centred.
        device = self.device if has_float64(self.device) else "cpu"
        options = {**self.engine, "show_progress_bars": self.show_progress_bars, "store": store}
        theta, x = simulate(self.simulator, proposal, count, seed=seed, device=device, **options)
        return theta.cpu(), x.cpu()

    def trainer(self, ensemble: int) -> Trainer:
        """A new trainer. ``ensemble`` holds only where the user left the estimator to us."""
        estimator = posterior_nn(ensemble=ensemble) if self.estimator is None else self.estimator
        return self.trainer_type(self.prior, estimator, self.device, self.show_progress_bars)

    def learn(self, rounds: list[int], ensemble: int, seed: int, **overrides: Any) -> Posterior:
        """Train on these rounds' pairs by the plain loss, as if they came from the prior."""
        trainer = self.trainer(ensemble)
        # infer counts the failed rows once, for all rounds.
        with quietly():
            for number in rounds:
                trainer.append_simulations(*self.pairs[number])
        with quietly("Failed simulations bias"):  # the failure model below corrects that
            trainer.train(**{"seed": seed, **self.training, **overrides})
        posterior = trainer.build_posterior()
        thetas, xs = zip(*(self.pairs[number] for number in rounds), strict=True)
        worked = torch.cat([usable_rows(x, posterior.estimator.spec) for x in xs])
        with seeded(seed):
            chosen = torch.randperm(len(worked))[:_MOST_FAILURE_ROWS]
            u = self.prior.space.unconstrain(torch.cat(thetas)[chosen])[0]
            failures = fit_failures(u, worked[chosen])
        posterior.target.failures = failures and failures.to(self.device)
        return posterior

    def attach_to(self, error: BaseException) -> None:
        """Put what has been done so far on ``error``, and say so in its message."""
        if not self.pairs:
            return
        vars(error).update(simulations=self.simulations, posterior=self.posterior)
        kept = f"the {sum(len(theta) for theta, _ in self.pairs)} pairs so far in error.simulations"
        if self.posterior is not None:
            self.posterior.record.simulations = self.simulations
            kept += ", and the last finished round's posterior in error.posterior"
        note = (
            f"Nothing is lost: catch this as `error` (in a notebook it is sys.last_value) to find "
            f"{kept}. With store=, the same call resumes."
        )
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]}\n{note}",)
        else:
            error.add_note(note)
