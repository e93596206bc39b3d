"""Ridge regression on the host, in float64."""

from __future__ import annotations

import math
from functools import reduce

import torch
from torch import Tensor, nn

from .._threads import side_by_side

_PENALTIES = torch.logspace(-7, 2, 28, dtype=torch.float64, device="cpu")
_BLOCK = 2**17  # entries
_JUDGES = 2000  # more rows would choose the same penalty
_FREEDOM = 5.0  # so that a few wild rows decide no comparison
_MOST_REFITS, _SETTLED = 8, 0.01
_WILD = 6.0  # median errors, or 4 sds of a normal
_LOG_GAP = 0.41  # between a normal's log mean size and its mean log size


class Ridge:
    """Regressions on ``features (n, f)``. Those that weigh the rows alike share most of the work.

    Each target gets the penalty with the least leave-one-out error.
    """

    def __init__(self, features: Tensor) -> None:
        self.features = features.double()
        self._typical = typical_rows(self.features, 8)
        self._last: _Rotated | None = None

    def robust(self, targets: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Regress ``targets (n, d)``, leaving out a few wild rows.

        Returns the slope, the intercept, each row's error when it is left out of the fit, and a
        mask of the rows that were used.
        """
        targets = targets.double()
        tidy = typical_rows(targets, 20) & self._typical
        slope, intercept, errors = self._fit(targets, tidy.double())
        still = typical_rows(errors, 10)
        if not still.all():
            tidy[tidy.clone()] = still
            slope, intercept, errors = self._fit(targets, tidy.double())
        residuals = targets - self.features @ slope - intercept
        residuals[tidy] = errors
        return slope, intercept, residuals, tidy

    def weights(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """``robust`` in float32: the slope with the intercept as its last row, and the errors."""
        slope, intercept, errors, _ = self.robust(targets)
        return torch.cat([slope, intercept[None]]).float(), errors.float()

    def student(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """As ``weights``, where many rows may miss by far, as when a peak goes undetected.

        Rows are weighed down by their errors for as long as that sharpens the fit of the others.
        """
        targets = targets.double()
        tidy = (typical_rows(targets, 20) & self._typical).double().clamp(min=1e-9)
        weights, before = tidy, torch.tensor(math.inf)
        for _ in range(_MOST_REFITS):
            slope, intercept, errors = self._fit(targets, weights)
            typical = _ranked(errors.abs(), (len(errors) + 1) // 2).clamp(min=1e-12)
            misses = (errors / typical).abs().amax(1) / _WILD
            if (typical > 0.95 * before).all() or misses.max() < 2:
                break
            weights, before = tidy / (1 + misses**4).clamp(max=1e12), typical
        return torch.cat([slope, intercept[None]]).float(), errors.float()

    def log_sizes(self, errors: Tensor) -> tuple[Tensor, Tensor]:
        """Regress the log of the mean ``|errors|``: the weights, and each left-out row's value."""
        sizes = errors.abs().clamp(min=1e-3 * errors.abs().median(0).values + 1e-20)
        target = sizes.log() + _LOG_GAP
        for _ in range(3):  # Fisher scoring
            weights, misses = self.weights(target)
            left_out = target - misses
            target = left_out + (sizes / left_out.exp() - 1).clamp(max=4)
        return weights, left_out

    def _fit(self, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The slope, the intercept, and the left-out errors of the rows that have any weight."""
        if not (self._last and self._last.weights.equal(weights)):
            self._last = _Rotated(self.features, weights)
        return self._last.fit(targets)


class _Rotated:
    """The rows with any weight, on their principal axes, where all penalties cost little."""

    def __init__(self, features: Tensor, weights: Tensor) -> None:
        self.weights, self.used = weights, slice(None) if weights.all() else weights > 0
        features, weights = features[self.used], weights[self.used]
        self.shares, self.roots = weights / weights.sum(), weights.sqrt()[:, None]
        self.offset = self.shares @ features
        size = max(_BLOCK // (features.shape[1] + 1), features.shape[1])
        blocks = (features - self.offset).mul_(self.roots).split(size)
        gram = reduce(Tensor.add_, side_by_side(lambda block: block.T @ block, blocks))
        energy, self.axes = torch.linalg.eigh(gram)
        self.scores = torch.cat(side_by_side(lambda block: block @ self.axes, blocks))
        self.gains = 1 / (energy.clamp(min=0) + weights.sum() * _PENALTIES[:, None])
        self.slack = (-self.gains @ self.scores.T**2).add_(1 - self.shares).clamp_(min=1e-9)

    def fit(self, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores, gains, slack = self.scores, self.gains, self.slack
        mean = self.shares @ (targets := targets[self.used])
        targets = (targets - mean).mul_(self.roots)
        fitted, judges = scores.T @ targets, slice(None, None, -(-len(targets) // _JUDGES))

        def losses(some: Tensor) -> Tensor:
            errors = (gains[some, None] * fitted.T @ scores[judges].T).sub_(targets[judges].T)
            return errors.div_(slack[some, None, judges]).square_().sum(-1)

        penalties = torch.arange(len(gains)).split(max(1, _BLOCK // targets[judges].numel()))
        best = torch.cat(side_by_side(losses, penalties)).argmin(0)
        rotated = gains[best].T * fitted
        slope, errors = self.axes @ rotated, (targets - scores @ rotated) / slack[best].T
        return slope, mean - self.offset @ slope, errors / self.roots


def predicted(weights: Tensor, features: Tensor) -> Tensor:
    """By what ``Ridge.weights`` gives."""
    return torch.addmm(weights[-1], features, weights[:-1])


class Hinges(nn.Module):
    """A basis for smooth curves of a unit-scale value: soft hinges that rise outwards."""

    size = 6
    knots: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("knots", torch.tensor([-1.6, -1.1, -0.5, 0.5, 1.1, 1.6]))

    def forward(self, values: Tensor) -> Tensor:
        return nn.functional.softplus((values[..., None] - self.knots) * self.knots.sign(), beta=4)


def student_scores(errors: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a Student's t to ``errors (..., n, d)``.

    Returns:
        Each row's log-density up to a constant, and its robust weight, both ``(..., n)``.
    """
    errors, dim = errors.double().contiguous(), errors.shape[-1]
    weights = torch.ones_like(errors[..., 0])
    for _ in range(8):
        scatter = errors.mT @ (errors * (weights / weights.sum(-1, keepdim=True))[..., None])
        floor = torch.diag_embed(1e-10 * scatter.diagonal(0, -2, -1) + 1e-30)
        root = torch.linalg.cholesky(scatter + floor)
        distances = (errors @ root.inverse().mT).square().sum(-1)
        before, weights = weights, (_FREEDOM + dim) / (_FREEDOM + distances)
        if (weights / before - 1).abs().mean(-1).max() < _SETTLED:
            break
    volume = root.diagonal(0, -2, -1).log().sum(-1, keepdim=True)
    return (_FREEDOM + dim) / 2 * weights.log() - volume, weights.clamp(max=1)


def typical_rows(rows: Tensor, limit: float) -> Tensor:
    """Rows within ``limit`` robust sds in every column; all rows if over 5% would be lost."""
    if rows.shape[1] == 0:
        return torch.ones(len(rows), dtype=torch.bool)
    distance = (rows - _ranked(rows, (len(rows) + 1) // 2)).abs()
    spread = _ranked(distance, max(1, int(0.9 * len(rows)))) / 1.645
    typical = ((distance <= limit * spread) | (spread == 0)).all(1)
    return typical if typical.float().mean() >= 0.95 else torch.ones_like(typical)


def _ranked(rows: Tensor, rank: int) -> Tensor:
    """Each column's ``kthvalue``, which NumPy finds several times faster than torch."""

    def ranked(block: Tensor) -> Tensor:
        columns = block.T.numpy().copy(order="C")
        columns.partition(rank - 1)
        return torch.from_numpy(columns[:, rank - 1])

    return torch.cat(side_by_side(ranked, rows.detach().split(max(8, _BLOCK // len(rows)), 1)))


def colouring_of(u: Tensor) -> Tensor:
    """What turns white noise into rows with the covariance of ``u (n, d)``."""
    covariance = u.double().T.cov().reshape(u.shape[1], -1)
    floor = torch.diag(1e-9 * covariance.diagonal() + 1e-20)
    return torch.linalg.cholesky(covariance + floor).T.float().contiguous()


def frame_of(u: Tensor) -> Tensor:
    """``(d + 1, d)``: what whitens the rows ``u (n, d)``, and then their mean."""
    return torch.cat([colouring_of(u).inverse(), u.mean(0, keepdim=True)])


def whitened(u: Tensor, frame: Tensor) -> Tensor:
    return (u - frame[-1]) @ frame[:-1]
