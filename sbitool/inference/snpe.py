"""Neural posterior estimation, in one round or in several."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._messages import warn
from .._tensors import Device
from ..estimators import Estimator, PosteriorEstimator
from ..estimators.densities import softened
from ..priors import BasePrior
from ..training import Rows
from ..training.fit import Loss
from ..training.rows import Batch
from .pairs import Origin
from .trainer import Trainer


class SNPE(Trainer):
    """Learns the posterior directly. Pairs from a proposal get the atomic loss of SNPE-C.

    Args:
        prior: Optional in the first round. With it, no draw can leave its support.
        density_estimator: ``"nsf"``, ``"maf"``, ``"mdn"``, what ``posterior_nn`` returns, or a
            trained estimator to go on from.
        device: Where training runs and the posterior lives.
        show_progress_bars: Whether long work reports its progress on standard error.
    """

    estimator_type = PosteriorEstimator

    def __init__(
        self,
        prior: Any = None,
        density_estimator: Any = "nsf",
        device: Device = "cpu",
        show_progress_bars: bool = True,
    ) -> None:
        super().__init__(prior, density_estimator, device, show_progress_bars)

    def _objective(
        self, estimator: Estimator, split: tuple[Tensor, Tensor], atoms: int | None
    ) -> tuple[Loss, Rows, Rows]:
        if atoms is None or not (self._pairs.origins == Origin.PROPOSAL).any():
            return super()._objective(estimator, split, atoms)
        if self.prior is None or not self._has_prior:
            raise ValueError(
                "Pairs from a proposal need the atomic loss, and that needs the prior's density. "
                "Pass the prior: SNPE(prior)."
            )
        if "dropped rows" in self._said:
            warn(
                "Failed simulations bias the atomic loss: it cannot learn that they fail, and may "
                "put mass there. posterior.truncated_prior() and infer have no such bias."
            )
        assert isinstance(estimator, PosteriorEstimator)
        prepare = partial(_prepare_atoms, estimator, self.prior)
        training, validation = (self._pairs.rows(index, prepare, True) for index in split)
        return partial(_atomic_loss, atoms=atoms), training, validation


NPE = SNPE


def _prepare_atoms(
    estimator: PosteriorEstimator, prior: BasePrior, theta: Tensor, x: Tensor, origin: Tensor
) -> Batch:
    u, log_det = estimator.unbounded(theta)
    # Read back through the bijection, so that a row on a bound has a finite density.
    log_prior = prior.log_prob(estimator.bijection.constrain_unrounded(u)) - log_det
    from_prior = (origin == Origin.PRIOR).to(u.device)
    return u, estimator.prepare_x(x), log_prior.nan_to_num(neginf=0.0), from_prior


def _atomic_loss(estimator: PosteriorEstimator, *batch: Tensor, atoms: int) -> Tensor:
    """Pick each x's own theta from among its neighbours' (Greenberg et al. 2019).

    That fixes the density only up to the mass that it puts where there are no atoms, so pairs
    from the prior also keep their plain loss.
    """
    u, prepared, log_prior, from_prior = batch
    rows = torch.arange(len(u), device=u.device)
    index = (rows[:, None] + rows[:atoms]) % len(u)
    log_density = estimator.member_log_density(u[index], estimator.embed(prepared))
    contrast = softened(-(log_density - log_prior[index]).log_softmax(-1)[..., 0], estimator.dim)
    plain = softened(estimator.start.log_det - log_density[..., 0], estimator.dim)
    return contrast + from_prior * plain
