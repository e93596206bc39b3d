"""Checks on pairs before training, and on the result after it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._messages import listed, warn
from ..estimators import Estimator
from ..priors import BasePrior
from ..training import FitState, TensorRows

_REFERENCE_DRAWS = 4000


def check_inside(theta: Tensor, prior: BasePrior) -> None:
    outside = ~prior.contains(theta).cpu()
    if outside.any():
        row = int(outside.nonzero()[0])
        values = theta[row].cpu().double()
        beyond = (values < prior.space.gather("low")) | (values > prior.space.gather("high"))
        columns = beyond.nonzero()[:, 0].tolist() or range(prior.dim)
        entries = listed(f"{prior.names[i]} = {values[i]:.8g}" for i in columns)
        raise ValueError(
            f"{int(outside.sum())} of {len(theta)} rows of theta are outside the prior's support, "
            f"the first with {entries}. Check the prior, and the order and units of the columns. "
            "An integer or categorical parameter takes whole numbers only."
        )


def unlike_prior(theta: Tensor, prior: BasePrior) -> list[str]:
    """The parameters whose values plainly did not come from the prior (Kolmogorov-Smirnov)."""
    rows = theta[:: max(1, len(theta) // _REFERENCE_DRAWS)].cpu().double().T.sort().values
    reference = prior.sample((_REFERENCE_DRAWS,), seed=0).cpu().double().T.sort().values
    rows, reference = rows.contiguous(), reference.contiguous()
    points = torch.cat([rows, reference], 1)
    first, second = (
        torch.searchsorted(side, points, right=True) / side.shape[1] for side in (rows, reference)
    )
    # Chance passes 2.7 standard units about once in a million.
    limit = max(0.1, 2.7 * math.sqrt(1 / rows.shape[1] + 1 / _REFERENCE_DRAWS))
    return [prior.names[i] for i in ((first - second).abs().amax(1) > limit).nonzero()[:, 0]]


def warn_of_outcome(state: FitState) -> None:
    if state.outcome == "diverged":
        warn(
            f"Training diverged by epoch {state.epoch}. The best weights, from epoch "
            f"{state.best_epoch}, are kept. Try a lower learning_rate."
        )
    elif state.outcome == "limit" and state.stalled_at is None:
        warn(
            f"Training was cut short by the epoch limit (max_num_epochs) after {state.epoch} "
            "epochs, before it had converged. Raise the limit. A trainer goes on from here with "
            "train(resume_training=True)."
        )


@torch.no_grad()
def warn_if_uninformed(estimator: Estimator, theta: Tensor, x: Tensor) -> None:
    """Warn unless the held-out pairs score clearly better than the same rows mismatched."""

    def losses(theta: Tensor) -> Tensor:
        batches = TensorRows(theta, x, prepare=estimator.prepare).batches(256, shuffle=False)
        return torch.cat([estimator.batch_loss(*batch).mean(0) for batch in batches]).cpu()

    gains = (losses(theta.roll(1, 0)).roll(-1) - losses(theta)).clamp(-3, 3)
    if not gains.mean() > max(0.01, 2 * float(gains.std()) / math.sqrt(len(gains))):
        warn(
            f"Training learned nothing beyond the prior, as far as {len(theta)} validation rows "
            "can tell. Check that x depends on theta and that their rows are in the same order, "
            "or add simulations."
        )
