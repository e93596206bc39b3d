"""Mixtures of Student-t's that are fitted to points, one for each target."""

from __future__ import annotations

import math

import numpy as np

from .weights import choose

NORMAL = 1e6  # degrees of freedom
_SIZES = (1, 3, 10)  # the numbers of components that are tried
_MANY_MODES = 32  # tried as well, for a few targets, where the largest of those clearly won
_BLOCK = 2**19  # numbers at a time, which stay in the cache


class StudentMixture:
    """Student-t's with ``weights (m, k)``, ``means (m, k, d)``, ``covariances (m, k, d, d)``."""

    def __init__(self, weights: np.ndarray, means: np.ndarray, covariances: np.ndarray) -> None:
        targets, size, dim = means.shape
        self.weights, self.means, self.covariances = weights, means, covariances
        self.freedom = 4.0 + 2 * dim  # heavy tails, but not so heavy that jumps fail in high d
        self.factors = np.linalg.cholesky(covariances)
        whiten = np.linalg.inv(self.factors)
        self._whiten = whiten.reshape(targets, size * dim, dim)
        self._shift = (whiten @ means[..., None]).reshape(targets, size * dim, 1)
        self._heights = np.log(weights) - np.log(self.factors.diagonal(0, -2, -1)).sum(-1)

    @classmethod
    def standard(cls, targets: int, dim: int) -> StudentMixture:
        """About N(0, I), which is the prior on unbounded space."""
        return cls.covering(np.zeros((targets, 1, dim)))

    @classmethod
    def covering(cls, points: np.ndarray) -> StudentMixture:
        """One component about ``(m, n, d)``, at least as wide as a standard normal."""
        covariance = (1 + points.var(1))[:, None, None] * np.eye(points.shape[-1])
        return cls(np.ones((len(points), 1)), points.mean(1, keepdims=True), covariance)

    def beside(self, other: StudentMixture, share: float) -> StudentMixture:
        """The components of both, where ``other``'s have that ``share`` of the weight."""
        ours = (1 - share) * self.weights, self.means, self.covariances
        theirs = share * other.weights, other.means, other.covariances
        return StudentMixture(*(np.concatenate(both, 1) for both in zip(ours, theirs, strict=True)))

    def distances(self, points: np.ndarray) -> np.ndarray:
        """Squared distances of ``(m, n, d)`` from each component, as ``(m, k, n)``."""
        z = self._whiten @ points.swapaxes(1, 2) - self._shift
        return np.square(z, out=z).reshape(*self.means.shape, -1).sum(2)

    def evaluate(self, distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-density up to a constant ``(m, n)``, and the components' shares ``(m, k, n)``."""
        power = (self.freedom + self.means.shape[-1]) / 2
        terms = self._heights[..., None] - power * np.log(self.freedom + distances)
        top = terms.max(1)
        shares = np.exp(terms - top[:, None])
        total = shares.sum(1)
        return top + np.log(total), shares / total[:, None]

    def shares(self, points: np.ndarray) -> np.ndarray:
        """Each component's part in each of ``(m, n, d)``, as ``(m, k, n)``."""
        return self.evaluate(self.distances(points))[1]

    def log_prob(self, points: np.ndarray) -> np.ndarray:
        dim, half = points.shape[-1], self.freedom / 2
        constant = math.lgamma(half + dim / 2) - math.lgamma(half) - dim / 2 * math.log(math.pi)
        size = max(_BLOCK // self.means.size, 64)
        blocks = np.array_split(points, 1 + points.shape[1] // size, 1)
        heights = np.concatenate([self.evaluate(self.distances(one))[0] for one in blocks], 1)
        return heights + half * math.log(self.freedom) + constant

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draws ``(m, count, d)``, and their normalised log-density ``(m, count)``."""
        (targets, _, dim), half = self.means.shape, self.freedom / 2
        part = choose(self.weights.repeat(count, 0), rng).reshape(targets, count)
        index = np.arange(targets)[:, None], part
        noise = (self.factors[index] @ rng.standard_normal((targets, count, dim, 1)))[..., 0]
        points = self.means[index] + noise * np.sqrt(half / rng.gamma(half, size=(*part.shape, 1)))
        return points, self.log_prob(points)

    def replaced(self, targets: np.ndarray, other: StudentMixture) -> StudentMixture:
        """With ``other``'s mixtures for these ``targets``, and weightless components to fill up."""
        size = max(self.weights.shape[1], other.weights.shape[1])

        def filled(one: StudentMixture) -> list[np.ndarray]:
            index = np.arange(size) % one.weights.shape[1]
            weights = np.where(index == np.arange(size), one.weights[:, index], 1e-300)
            return [weights, one.means[:, index], one.covariances[:, index]]

        arrays = filled(self)
        for ours, theirs in zip(arrays, filled(other), strict=True):
            ours[targets] = theirs
        return StudentMixture(*arrays)

    def pooled_covariance(self) -> np.ndarray:
        """The covariance within a typical component, ``(m, d, d)``."""
        return (self.weights[..., None, None] * self.covariances).sum(1)


def fit_students(points: np.ndarray, rng: np.random.Generator, least: int = 15) -> StudentMixture:
    """Fit ``(m, n, d)``, which is ordered by chain. The last chains choose the size.

    Each component has at least ``least * (d + 1)`` points.
    """
    count, dim = points.shape[1:]
    train, held_out = np.split(points, [3 * count // 4], 1)
    sizes = sorted({min(size, max(1, count // (least * (dim + 1)))) for size in _SIZES})
    fits = [fit_by_em(train, size, rng, 8) for size in sizes]
    scores = [fit.log_prob(held_out).mean() for fit in fits]
    if len(points) <= 8 and len(fits) == len(_SIZES) and scores[-1] > scores[-2] + 0.5:
        fits.append(fit_by_em(train, _MANY_MODES, rng, 4))
        scores.append(fits[-1].log_prob(held_out).mean())
    return refined(fits[int(np.argmax(scores))], points, 3)


def has_many_modes(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """``(m,)`` for ``(m, n, d)``: whether many components fit a nat better than a few do."""
    train, held_out = points[:, ::2], points[:, 1::2]
    few, many = (fit_by_em(train, size, rng, 4).log_prob(held_out).mean(1) for size in _SIZES[1:])
    return many > few + 1


def fit_by_em(
    points: np.ndarray, size: int, rng: np.random.Generator, steps: int, freedom: float = 0.0
) -> StudentMixture:
    """``size`` components for ``(m, n, d)``, each with the mean and covariance of its points.

    Those are shared out as by Student-t's with this ``freedom``; by default the mixture's own.
    """
    return refined(_seed(points, size, rng), points, steps if size > 1 else 0, freedom)


def _seed(points: np.ndarray, size: int, rng: np.random.Generator) -> StudentMixture:
    """Components about centres that lie far apart (k-means++)."""
    targets, count, _ = points.shape
    gaps: list[np.ndarray] = []
    nearest = np.ones((targets, count))
    for _ in range(size):
        pick = choose(nearest + 1e-300, rng)
        gaps.append(np.square(points - points[np.arange(targets), pick, None]).sum(-1))
        nearest = np.min(gaps, 0)
    return _moments(points, 1.0 * (np.argmin(gaps, 0)[:, None] == np.arange(size)[:, None]))


def refined(
    mixture: StudentMixture, points: np.ndarray, steps: int, freedom: float = 0.0
) -> StudentMixture:
    """After so many further ``steps`` of expectation and maximisation."""
    for _ in range(steps):
        mixture.freedom = freedom or mixture.freedom
        mixture = _moments(points, mixture.shares(points))
    return mixture


def _moments(points: np.ndarray, shares: np.ndarray) -> StudentMixture:
    dim = points.shape[-1]
    counts = shares.sum(-1) + 1e-9
    means = shares @ points / counts[..., None]
    centred = points.swapaxes(1, 2)[:, None] - means[..., None]
    scatter = (centred * shares[:, :, None]) @ centred.swapaxes(-1, -2)
    pooled = scatter.sum(1, keepdims=True) / points.shape[1]
    pooled = pooled + np.eye(dim) * (1e-9 * pooled + 1e-20)
    # A small component borrows the pooled shape, at its own size.
    size = (np.linalg.inv(pooled) * scatter).sum((-1, -2)) / dim
    borrowed = (dim + 2) * (size + 0.1) / (counts + 0.1)
    covariances = scatter + borrowed[..., None, None] * pooled
    weights = (counts + 1) / (counts + 1).sum(1, keepdims=True)
    return StudentMixture(weights, means, covariances / (counts + dim + 2)[..., None, None])
