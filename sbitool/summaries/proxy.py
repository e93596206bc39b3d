"""A closed-form stand-in for the posterior's density, by which sets of columns are scored."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._rule import winner
from ..priors import Bijection
from ..priors.part import normal_cdf
from ..priors.units import Units
from ..regression.polynomial import degrees, products
from ..regression.ridge import student_scores
from ..regression.scoring import Residuals
from .selection import Selection

_REWEIGHTINGS = 3


class Fit(NamedTuple):
    """Each left-out row's log-density and ``errors (n, d)``, and the ``columns`` that gave them.

    The ``estimates`` are from the fit to all rows. One that left its row out leans away from that
    row, and a further regression would read the row's target from it.
    """

    scores: Tensor
    estimates: Tensor
    errors: Tensor
    columns: Tensor


class Proxy:
    """Student's t for ``targets (n, d)``, whose mean and log sds follow a few of the ``features``.

    Both may also follow a polynomial in a first estimate. Without it, statistics would be chosen
    merely to follow a curve. Rows count by their ``weights``, and wild ones less.
    With the ``observed`` features, a column must be trusted there.
    """

    def __init__(
        self, features: Tensor, targets: Tensor, weights: Tensor, observed: Tensor | None = None
    ) -> None:
        self.features, self.targets, self.observed = features, targets, observed
        self.plain = Selection(features, weights)
        columns = self.plain.path(targets, observed=observed)
        errors, some = self.plain.regressed(targets, columns)[1], torch.arange(len(columns))
        for _ in range(_REWEIGHTINGS):
            selection = Selection(features[:, columns], weights * student_scores(errors)[1])
            errors = selection.regressed(targets, some)[1]
        self.robust = Selection(features, weights * student_scores(errors)[1])

    def fit(self, allowed: Tensor | None = None, forced: Tensor | None = None) -> Fit:
        """On the columns that ``Selection.path`` takes, given these arguments."""
        targets, observed, (rows, dim) = self.targets, self.observed, self.targets.shape
        columns = self.robust.path(targets, allowed, forced, observed)
        estimates = self.robust.regressed(targets, columns)[0]
        estimates = estimates / estimates.std(0).clamp(min=1e-12)
        curves = products(estimates, degrees(dim, rows)[-1])
        curved = Selection(torch.cat([self.features[:, columns], curves], 1), self.robust.weights)
        first = torch.zeros(len(curved.gram), dtype=torch.bool)
        first[: len(columns)] = False if forced is None else forced[columns]
        kept = curved.path(targets, forced=first)
        fitted, errors = curved.regressed(targets, kept)
        columns = columns[kept[kept < len(columns)]]

        # The network also needs what tells of the posterior's width, or of its modes.
        sizes = (errors / errors.abs().median(0).values.clamp(min=1e-12)).square().log1p() / 2
        smooth = Selection(torch.cat([estimates, curves], 1), self.plain.weights)
        rest = smooth.regressed(sizes, smooth.path(sizes))[1]
        widths = self.plain.path(rest, allowed, observed=observed)
        # What is left out of a regression is not left out of the choice of its columns.
        rivals = self.features.shape[1] if allowed is None else int(allowed.sum())
        luck = self.robust.luck(dim, rivals)
        unexplained = rest, self.plain.regressed(rest, widths)[1]
        # For a wild row, a fit that left it out can say anything.
        log_sds = ((sizes - one).clamp(*sizes.aminmax(dim=0)) for one in unexplained)
        even, varying = (Residuals.of(errors, one).scores() for one in log_sds)
        scores = [one - luck * len(columns) / 2 for one in (even, varying - luck * len(widths) / 2)]
        if winner(scores):
            return Fit(scores[1], fitted, errors, torch.cat([columns, widths]))
        return Fit(scores[0], fitted, errors, columns)


def targets_of(u: Tensor, space: Bijection, features: Tensor) -> Tensor:
    """``u (n, d)`` in the units in which the first rows' ``features`` predict it best.

    An angle that spreads around its circle becomes its cosine and its sine.
    """
    selection = Selection(features, torch.ones(len(features)).double())

    def regress(t: Tensor) -> Tensor:
        return selection.regressed(t, selection.path(t))[1]

    targets = list(Units(space.dim).fit(u, space, regress, len(features)).split(1, 1))
    for column in torch.tensor(space.periodic).nonzero()[:, 0]:
        angle = math.tau * normal_cdf(u[:, column, None].double())
        cos, sin = angle.cos(), angle.sin()
        centred = (angle - sin.mean().atan2(cos.mean()) + math.pi).remainder(math.tau)
        is_arc = torch.hypot(cos.mean(), sin.mean()) > 0.5
        targets[column] = centred / centred.std() if is_arc else torch.cat([cos, sin], 1)
    return torch.cat(targets, 1)
