"""The closed-form log-density by which the rule judges a regression on left-out rows."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._rule import Choice, winner
from .._threads import side_by_side
from .ridge import student_scores


class Residuals(NamedTuple):
    """Each row's ``z (n, d)`` in a fit that left it out, and each column's ``log|dz/du|``."""

    z: Tensor
    log_det: Tensor

    @classmethod
    def of(cls, errors: Tensor, log_scale: Tensor | None = None) -> Residuals:
        log_scale = torch.zeros_like(errors) if log_scale is None else log_scale
        return cls(errors * (-log_scale).exp(), -log_scale)

    def taking(self, other: Residuals, columns: Tensor) -> Residuals:
        return Residuals(*(new.where(columns, old) for old, new in zip(self, other, strict=True)))

    def scores(self) -> Tensor:
        """``(n,)``: the log-density of ``u``, up to a constant, if ``z`` is Student's t."""
        return student_scores(self.z)[0] + self.log_det.sum(1)

    def marginal_scores(self) -> Tensor:
        """``(d, n)``."""
        return student_scores(self.z.T[..., None])[0] + self.log_det.T


def improved(
    old: Residuals, new: Residuals, choice: Choice | None = None, allowed: Tensor | None = None
) -> Tensor:
    """The parameters for which ``new`` wins, as a mask. The ``choice`` records that.

    To mend parameters one by one can blur a thin direction across them. So those that gain alone
    compete with none, and with all that are ``allowed``, by the joint density.
    """
    sound = (new.z + new.log_det).isfinite().all(0)
    allowed = sound if allowed is None else allowed & sound
    pairs = zip(old.marginal_scores(), old.taking(new, allowed).marginal_scores(), strict=True)
    alone = torch.tensor([winner(pair) == 1 for pair in pairs])
    masks = [torch.zeros_like(alone), alone, allowed]
    distinct = {tuple(mask.tolist()): mask for mask in masks}
    found = side_by_side(lambda mask: old.taking(new, mask).scores(), distinct.values())
    scores = [found[list(distinct).index(tuple(mask.tolist()))] for mask in masks]
    best = winner(scores)
    if choice is not None:
        choice.gain, choice.used = float((scores[best or 2] - scores[0]).mean()), best > 0
    return masks[best]
