"""A likelihood from a few hundred simulations: a Gaussian process for the mean of each entry."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .._tensors import has_float64
from .._threads import side_by_side
from ..data import Dataset, Layout, groups_of
from ..estimators.base import Estimator
from ..estimators.factor import Factor, register
from ..estimators.inputs import ParameterFeatures
from ..estimators.spec import EstimatorSpec
from ..priors import BasePrior
from ..regression.process import affine, fading, kernel, kernel_family, regress, spread, tuned
from .base import Likelihood, Setting

_MOST_ENTRIES = 64  # their correlations are estimated one by one
_POINTS, _COMPONENTS = 200, 160  # the kernel's inducing points, and its leading eigenvectors there
_SIGNIFICANT = 9.0  # a chance slope in the noise would pass for information, so it needs 3 sds
_FREEDOMS = torch.tensor([6.0, 12, 25, 50, 200], dtype=torch.float64)[:, None]


def is_short(layout: Layout, most: int = _MOST_ENTRIES) -> bool:
    """Whether x has few enough entries to be modelled all at once, and no gaps."""
    whole = not any(field.ragged or field.missing for _, _, field in layout.parts())
    return whole and sum(field.entries for field in layout.x.values()) <= most


@register
class SyntheticLikelihood(Estimator, Likelihood):
    """A synthetic likelihood, with a Gaussian process for its mean (Meeds and Welling 2014).

    ``x ~ t(m(theta), D(theta) R D(theta))``. The sds ``D`` hold the process's own doubt, and they
    and the correlations ``R`` are those of the errors at rows that were left out. So it errs wide
    where it has few rows. It has a closed form, and ``spec.hidden_features`` counts its points.
    """

    kind, title = "emulator", "synthetic likelihood"
    is_cheap = steers = True
    # Far from its rows it is vague, and no held-out pair sees that. So the flow keeps a trace.
    stacking_weights = (0.95, 0.75, 0.5, 0.25)
    prior_power = 0
    is_method, takes_proposals = False, True
    lengths: Tensor
    shear: Tensor
    focus: Tensor
    power: Tensor
    points: Tensor
    basis: Tensor
    weights: Tensor
    doubts: Tensor
    noise: Tensor
    growth: Tensor
    bends: Tensor
    limits: Tensor
    whitening: Tensor
    freedom: Tensor

    @classmethod
    def suits(cls, layout: Layout, rows: int) -> bool:
        return is_short(layout)

    @classmethod
    def fit(cls, pairs: Dataset, setting: Setting) -> SyntheticLikelihood:
        """Unlike the flow, it is not hindered by rows that lie far away."""
        data = Dataset.join([*setting.wider, pairs])
        tuning = setting.tuning if isinstance(setting.tuning, Tensor) else None
        return cls.fitted(data, setting.prior, setting.coarse, tuning)

    @classmethod
    def stages(cls, pairs: Dataset, setting: Setting) -> Iterator[tuple[Factor, Tensor]]:
        likelihood = cls.fit(pairs, setting)
        yield likelihood, torch.tensor(likelihood.tuning, dtype=torch.float64)

    @classmethod
    @torch.no_grad()
    def fitted(
        cls,
        data: Dataset,
        prior: BasePrior,
        coarse: Dataset | None = None,
        tuning: Tensor | None = None,
    ) -> SyntheticLikelihood:
        """From usable host rows, the last of which lie where it matters most.

        The ``coarse`` rows of a cheap simulator give a first mean, and ``data`` the difference.
        """
        data = data[groups_of(data.theta) == torch.arange(len(data))]
        both = data if coarse is None else Dataset.join([coarse, data])
        spec = EstimatorSpec(hidden_features=min(len(both), _POINTS))
        likelihood = cls.from_data(spec, both, prior, None)
        likelihood._fit(both, len(both) - len(data), tuning)
        return likelihood.float().to(prior.device)

    def complete(self, spec: EstimatorSpec, layout: Layout) -> EstimatorSpec:
        return replace(
            spec, embedding_net={name or role: "none" for role, name, _ in layout.parts()}
        )

    def build(self) -> None:
        self.features = ParameterFeatures(self.bijection)
        rows, size, dim = self.spec.hidden_features or 1, self.reader.size, self.dim
        kept = min(rows, _COMPONENTS)
        buffers = {
            "lengths": torch.zeros(dim),
            "points": torch.zeros(rows, dim),
            "basis": torch.zeros(rows, kept),
            "weights": torch.zeros(kept + 1, size),
            "doubts": torch.zeros(kept, size),
            "noise": torch.zeros(size),
            "growth": torch.zeros(dim + 1, size),
            "whitening": torch.zeros(size, size),
            "shear": torch.zeros(dim, dim),
            "focus": torch.zeros(dim + 1, dim),
            "power": torch.ones(1),
            "bends": torch.zeros(dim + 1, size),
            "limits": torch.tensor([[-30.0], [30.0]]).repeat(1, size),
            "freedom": torch.zeros(1),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def _fit(self, data: Dataset, coarse: int, tuning: Tensor | None) -> None:
        u = self.unbounded(data.theta)[0]
        self.features.fit(u, self.bijection)
        # A count that is nearly always 0 would otherwise seem to have no noise.
        data = replace(data, x={name: _dequantised(part) for name, part in data.x.items()})
        inputs, y = self.features(u, self.bijection).double(), self.summarise(data).double()
        centre, own = y[-len(y) // 3 :].mean(0), slice(coarse, None)
        tuning = tuned(inputs[own], y[own] - centre) if tuning is None else tuning
        for name, value in kernel_family(inputs[own])(tuning).items():
            setattr(self, name, value)
        places = self._placed(inputs)
        points = spread(places[own], _POINTS)
        self.points = torch.cat([spread(places[:coarse], len(self.points) - len(points)), points])
        energies, axes = torch.linalg.eigh(kernel(self.points, self.points))
        basis = (axes / energies.clamp(min=1e-6).sqrt())[:, -_COMPONENTS:]
        trust = fading(inputs, self.focus, self.power).rsqrt()
        features, errors = kernel(places, self.points) @ basis * trust, (y - centre) * trust
        total = features.new_zeros(self.doubts.shape)
        for rows in [slice(coarse), own] if coarse else [own]:
            axes = torch.linalg.eigh(features[rows].T @ features[rows])[1]
            weights, variances, self.noise = regress(features[rows] @ axes, errors[rows])
            total, errors = total + axes @ weights, errors - features @ axes @ weights
        self.basis, self.doubts = basis @ axes, variances * self.noise
        self.weights = torch.cat([axes.T @ total, centre[None]])
        slack = (1 - (features[own] @ axes).square() @ variances).clamp(min=1e-6)
        means = y[own] - errors[own] / slack / trust[own]  # as each row's would be without it
        self._fit_noise(inputs[own], means, errors[own] / slack.sqrt(), trust[own] ** 2)
        self.tuning = tuning.tolist()

    def _fit_noise(self, inputs: Tensor, means: Tensor, errors: Tensor, counts: Tensor) -> None:
        """From each row's ``errors (n, k)``, of which it ``counts (n, 1)`` for so much."""
        size, counts = errors.shape[1], counts / counts.sum()
        shared = torch.cat([inputs, inputs**2], 1).expand(size, -1, -1)
        slopes, level = _log_variance(torch.cat([shared, means.T[..., None]], 2), errors.T, counts)
        self.growth, self.bends = torch.cat([slopes[: self.dim], level]), slopes[self.dim :]
        log_variance = self._log_variance(inputs, means)
        self.limits = torch.stack(log_variance.aminmax(dim=0))
        z, rows = errors * (-log_variance / 2).exp(), 1 / counts.square().sum()
        # Correlations shrink by their sampling variance (Schäfer and Strimmer 2005).
        moments, apart = z.T @ (z * counts), 1 - torch.eye(size)
        unsure = (((z**2).T @ (z**2 * counts) - moments**2) * apart).sum() / rows
        share = (unsure / (moments * apart).square().sum()).nan_to_num(1.0)
        share = share.clamp(size / (rows + size) / 4, rows.new_ones(()))
        moments = moments * (1 - share * apart) + 1e-6 * torch.eye(size)
        whitening = torch.linalg.cholesky(moments).inverse().T
        distances, half = (z @ whitening).square().sum(1), (_FREEDOMS + size) / 2
        fits = half.lgamma() - (_FREEDOMS / 2).lgamma() - size / 2 * (_FREEDOMS - 2).log()
        self.freedom = _FREEDOMS[
            (fits - half * (distances / (_FREEDOMS - 2)).log1p() @ counts).argmax()
        ]
        # Whatever was estimated from these same rows makes their errors look smaller.
        caution = 1 + 2 * ((1 - share) * size + self.dim + 3) / rows
        self.whitening = whitening / caution.sqrt()

    def _placed(self, inputs: Tensor) -> Tensor:
        return (inputs + inputs @ self.shear) / self.lengths

    def _log_variance(self, inputs: Tensor, means: Tensor) -> Tensor:
        bent = inputs.square() @ self.bends[:-1] + means * self.bends[-1]
        return (affine(inputs, self.growth) + bent).clamp(*self.limits)

    def log_density(self, u: Tensor, encoded: Tensor) -> Tensor:
        blocks = self.features(u, self.bijection).split(max(1, 512 // len(u)), 1)
        return torch.cat(side_by_side(lambda block: self._log_density(block, encoded), blocks), 1)

    def _log_density(self, inputs: Tensor, encoded: Tensor) -> Tensor:
        # The basis cancels large terms. In float32 their rounding adds to the doubt.
        exact = torch.float64 if has_float64(inputs.device) else torch.float32
        places = self._placed(inputs).to(exact)
        basis = kernel(places, self.points.to(places)) @ self.basis.to(places)
        unexplained = (1 - basis.square().sum(-1, keepdim=True)).relu().float()
        means = affine(basis := basis.float(), self.weights)
        doubt = (basis.square() @ self.doubts + unexplained) / self.noise
        log_variance = (doubt + fading(inputs, self.focus, self.power)).log()
        log_variance = log_variance + self._log_variance(inputs, means)
        z = (encoded[:, None] - means) * (-log_variance / 2).exp()
        distance = (z @ self.whitening).square().sum(-1)
        power = (self.freedom + z.shape[-1]) / 2
        return -power * (distance / self.freedom).log1p() - log_variance.sum(-1) / 2


def _dequantised(rows: Tensor) -> Tensor:
    whole = (rows.double() % 1 == 0).all(0)
    return rows.double() + whole * (torch.rand(rows.shape) - 0.5)


def _log_variance(features: Tensor, errors: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Slopes ``(f, k)`` and levels ``(1, k)`` for ``features (k, n, f)`` and ``errors (k, n)``.

    It is Fisher scoring, and each of the first steps lets in one feature that the errors demand.
    """
    centre = counts.T @ features
    features, squares = features - centre, errors[..., None].square() + 1e-10
    slopes, level = torch.zeros_like(centre), (counts.T @ squares).log()
    chosen = torch.zeros_like(centre, dtype=torch.bool)
    for step in range(8):
        excess = (squares / (level + features @ slopes.mT).exp() - 1).clamp(max=8)
        scores = (excess * counts).mT @ features
        noise = (counts.T @ excess**2).clamp(min=1.5) * (counts.T**2 @ features**2)
        evidence = scores**2 / (noise + 1e-12) * ~chosen
        chosen |= (evidence >= evidence.amax(2, keepdim=True).clamp(min=_SIGNIFICANT)) & (step < 5)
        used = features * chosen
        information = used.mT @ (used * counts) + 1e-6 * torch.eye(used.shape[2])
        slopes = slopes + torch.linalg.solve(information, scores * chosen, left=False)
        level = level + counts.T @ excess
    return slopes[:, 0].T, (level - centre @ slopes.mT)[:, 0].T
