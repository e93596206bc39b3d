"""A likelihood whose false hills the flow rules out."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from .._random import Stream
from ..data import Dataset
from ..estimators import Bound, Estimator, Factor, register

_DRAWS = 64
_SLACK = 15.0  # nats, and one more for each parameter: about six of the flow's sds


@register
class Vetoed(Factor):
    """``likelihood``, which falls with the ``flow`` once that is far below its usual density.

    Where pairs are sparse, a sum of many small errors can rise as high as the true hill. Nearer
    by, the flow has no say, so the likelihood may still move the answer by several sds.
    """

    kind = "vetoed"

    def __init__(self, likelihood: Factor, flow: Estimator) -> None:
        super().__init__()
        self.likelihood, self.flow = likelihood, flow

    @property
    def cost(self) -> float:
        return self.likelihood.cost

    def given(self, observed: Dataset) -> Bound:
        own, flow = self.likelihood.given(observed), self.flow.given(observed)
        with torch.no_grad():
            heights = flow.log_density(flow.weighted_draws(_DRAWS, Stream(0))[0])
            edge = heights.median(1, keepdim=True).values - _SLACK - self.flow.dim
        return Bound(lambda u: own.log_density(u) - (edge - flow.log_density(u)).relu())

    def _parts(self) -> Iterator[Factor]:
        """The product around it has the same flow, which speaks for itself."""
        yield self.likelihood
