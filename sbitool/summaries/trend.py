"""Linear compression of a long row whose entries have means of their own, as in a regression."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._tensors import Constant, as_floats
from .._threads import side_by_side

_FOLDS = 10  # each fold's fit is then nearly as good as the whole one
_REACHES = (4.0, 20.0, 300.0)  # in sds of the pairs that matter
_MOST_PAIRED = 12
_JUDGED_ROWS = 500
_DECADES = 100.0
_LARGEST = 1e6


class Trend(nn.Module):
    """Splits rows ``(n, entries)`` into a signal, which moves with theta, and residuals.

    Each entry is regressed on theta, and the row is projected onto the slopes, with entries
    weighted by their noise. That is the score of a normal likelihood: MOPED (Heavens, Jimenez and
    Lahav 2000). It takes a few coefficients for each entry, so time and memory are linear in the
    length, and simulations from a much wider region pin the slopes down where the model is linear.
    """

    VIEWS = ("signal", "bounded residuals", "residuals' sizes", "residuals' neighbours")
    knee: Tensor
    noise: Tensor
    basis: Tensor

    def __init__(self, entries: int, dim: int) -> None:
        super().__init__()
        self.rank = min(2 * dim, entries // 4)
        self.size = len(self.VIEWS) * self.rank
        self.centre = Constant(torch.zeros(entries))
        self.register_buffer("knee", torch.zeros(()))
        self.register_buffer("noise", torch.ones(entries))
        self.register_buffer("basis", torch.zeros(self.rank, entries))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Features ``(n, size)`` and the residuals, on the rows' device."""
        basis = self.basis.to(x.device)
        return _split(self._scaled(x), basis, basis.T)

    def fit(self, theta: Tensor, u: Tensor, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Fit to host pairs: the first ``count`` matter, and the others serve as far as they help.

        Returns what ``forward`` would for those rows, each from a fit that left it out.
        """
        self._fit_units(x[: min(count, _JUDGED_ROWS)].double())
        y = torch.cat([self._scaled(block) for block in x.split(256)])
        distance = _whitened(u, count).square().mean(1).sqrt()
        distance[:count] = 0
        designs = _with_constant(_whitened(theta, count)), quadratic(u, count)
        fits = side_by_side(lambda design: _widest_fit(design, y, distance, count), designs)
        fit = min(fits, key=lambda fit: fit.loss)
        noise = fit.entry_noise()
        slopes = fit.slopes / noise
        spread = torch.linalg.cholesky(fit.design[:count, 1:].T.cov() + _ridge(len(slopes) - 1))
        signal = spread.T @ slopes[1:]
        energy, axes = torch.linalg.eigh(signal @ signal.T)
        rotation = (axes * energy.clamp(min=1e-12).rsqrt()).flip(1)[:, : self.rank].T @ spread.T
        rotation = functional.pad(rotation, (0, 0, 0, self.rank - len(rotation)))
        self.centre = Constant(self.centre.exact() + fit.slopes[0] * self.noise)
        self.noise, self.basis = self.noise * noise.float(), (rotation @ slopes[1:]).float()
        features, residuals = torch.empty(count, self.size), y[:count]
        for fold in torch.arange(count).tensor_split(_FOLDS):
            slopes = fit.without(fold) / noise
            basis, centred = rotation @ slopes[1:], y[fold] / noise - slopes[0]
            features[fold], residuals[fold] = _split(
                centred.float(), basis.float(), torch.linalg.pinv(basis, rtol=1e-6).float()
            )
        return features, residuals

    def _fit_units(self, x: Tensor) -> None:
        # Positive entries that range over decades are read as logs.
        low, high = x.where(x > 0, math.nan).nanquantile(x.new_tensor([0.05, 0.95]), 0)
        if (x >= 0).all() and (high / low).nanmedian() > _DECADES:
            self.knee = low.nanmedian().float()
        x = self._logged(x)
        centre = x.nanmedian(0).values
        distances = (x - centre).abs()
        spread = distances.nanquantile(0.68, 0)
        spread = spread.where(spread > 0, distances.nan_to_num().amax(0))
        self.centre = Constant(centre.nan_to_num())
        self.noise = spread.where(spread > 0, 1.0).clamp(1e-30, 1e30).float()

    def _logged(self, x: Tensor) -> Tensor:
        return (x / self.knee.to(x.device)).asinh() if self.knee else x

    def _scaled(self, x: Tensor) -> Tensor:
        x = self._logged(as_floats(x))
        y = ((x - self.centre.like(x)) / self.noise.to(x.device)).clamp(-_LARGEST, _LARGEST)
        return y.float().nan_to_num()


class _Fit:
    """Weighted least squares of ``y`` on ``design``, judged on its first rows, each left out."""

    def __init__(self, design: Tensor, y: Tensor, weights: Tensor, count: int) -> None:
        self.design, self.y, self.weights, self.count = design, y, weights, count
        self.gram, self.products = self._sums(weights.nonzero()[:, 0])
        self.gram += _ridge(len(self.gram)) * self.gram.diagonal().clamp(min=1)
        self.slopes = torch.linalg.solve(self.gram, self.products)
        rows = torch.arange(min(count, _JUDGED_ROWS))
        leverage = (torch.linalg.solve(self.gram, design[rows].T).T * design[rows]).sum(1)
        slack = (1 - weights[rows] * leverage).clamp(min=1e-6)
        self.loss = float((self._variances(rows) / slack**2).log().mean())

    def without(self, rows: Tensor) -> Tensor:
        gram, products = self._sums(rows)
        return torch.linalg.solve(self.gram - gram, self.products - products)

    def precisions(self, used: Tensor) -> Tensor:
        """Weights for the ``used`` rows: low for noisy ones, and for those that fit badly."""
        variances = torch.full((len(used),), math.inf, dtype=torch.float64)
        variances[used] = self._variances(used.nonzero()[:, 0])
        return (variances[: self.count].median() / variances).clamp(max=3)

    def entry_noise(self) -> Tensor:
        blocks = torch.arange(self.count).split(256)
        squares = sum(self.weights[rows] @ self._residuals(rows) ** 2 for rows in blocks)
        return (squares / self.weights[: self.count].sum()).sqrt().clamp(min=1e-6)

    def _sums(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        weighted = self.design[rows] * self.weights[rows, None]
        blocks = zip(weighted.split(256), rows.split(256), strict=True)
        products = torch.zeros(weighted.shape[1], self.y.shape[1], dtype=torch.float64)
        for block, index in blocks:
            products.addmm_(block.T, self.y[index].double())
        return weighted.T @ self.design[rows], products

    def _residuals(self, rows: Tensor) -> Tensor:
        return torch.addmm(self.y[rows].double(), self.design[rows], self.slopes, alpha=-1)

    def _variances(self, rows: Tensor) -> Tensor:
        norms = torch.cat([self._residuals(block).norm(dim=1) for block in rows.split(256)])
        return norms**2 / self.y.shape[1] + 1e-14


def _widest_fit(design: Tensor, y: Tensor, distance: Tensor, count: int) -> _Fit:
    """Take in rows from further and further away, while that predicts the near ones better."""
    used = distance == 0
    fit = _Fit(design, y, used / (1 + y.norm(dim=1).double() ** 2 / y.shape[1]), count)
    fit = _Fit(design, y, fit.precisions(used), count)
    for reach in _REACHES:
        if (distance <= reach).sum() > used.sum():
            used = distance <= reach
            wider = _Fit(design, y, fit.precisions(used), count)
            if wider.loss > fit.loss:
                break
            fit = wider
    return fit


def _split(y: Tensor, basis: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """Beside the signal come the scores of heavy-tailed, uneven and correlated noise."""
    signal = y @ inverse
    residuals = torch.addmm(y, signal, basis, alpha=-1)
    size = residuals.abs().mean(1, keepdim=True) + 1e-12
    relative = residuals / size
    neighbours = residuals.roll(1, 1) + residuals.roll(-1, 1)
    views = relative.tanh() * size, relative.square().log1p(), neighbours
    return torch.cat([signal, *(view @ inverse for view in views)], 1), residuals


def _whitened(values: Tensor, count: int) -> Tensor:
    """In the units of the first ``count`` rows."""
    values = values.double() - values[:count].double().mean(0)
    values = values / values[:count].std(0).clamp(min=1e-30)
    covariance = values[:count].T @ values[:count] / count + _ridge(values.shape[1])
    return values @ torch.linalg.cholesky(covariance).inverse().T


def quadratic(u: Tensor, count: int) -> Tensor:
    """A constant, whitened ``u``, and as many of its products as ``count`` rows can bear."""
    u, dim = _whitened(u, count), u.shape[1]
    first, second = torch.triu_indices(dim, dim)
    products = u[:, first] * u[:, second] if dim <= min(_MOST_PAIRED, (count / 5) ** 0.5) else u**2
    return _with_constant(torch.cat([u, products - products[:count].mean(0)], 1))


def _with_constant(columns: Tensor) -> Tensor:
    return functional.pad(columns, (1, 0), value=1.0)


def _ridge(size: int) -> Tensor:
    return 1e-11 * torch.eye(size, dtype=torch.float64)
