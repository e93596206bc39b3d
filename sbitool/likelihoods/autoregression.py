"""The likelihood of a series that is linear and normal, in closed form."""

from __future__ import annotations

import math
from functools import reduce
from itertools import combinations_with_replacement, product

import torch
from torch import Tensor
from torch.nn import functional

from .._tensors import Constant
from .._threads import side_by_side
from ..data import Dataset, Layout
from ..estimators.factor import Bound, register
from ..priors import Bijection
from ..regression.ridge import whitened
from .base import Likelihood, Setting

# These fix the meaning of the weights, and so are part of the posterior file's format.
_LAGS, _MEMORY, _RATES = 8, 32, (0.2, 0.07)
_REACH = 12.0  # in sds of the posterior; a polynomial says nothing beyond them
_NEAR = 5.0  # likewise: how far the rows that count most reach
_MOST_CHANNELS, _LEAST_STEPS = 4, 32
_MOST_DEGREE, _MOST_WEIGHTS = 3, 1500
_PRICE, _SHRINKINGS = 1.0, 10  # that price drops a weight within two standard errors of 0
_LOST = 1e-4
_MOST_ENTRIES = 2**22  # enough to pin the weights down, however long the series


@register
class Autoregression(Likelihood):
    """``x_t ~ N(a(theta) . past_t, s(theta)^2)``, where ``a`` and ``log s`` are polynomials in u.

    That covers ARMA and linear state-space models. The first step has weights of its own, and each
    channel also reads those before it. A network would learn the same on simulations, and then err
    on real series, which always have some structure that their model lacks. This form has too few
    weights to respond to it, and so ignores what the exact likelihood ignores.

    Args:
        frame: Whitens the posterior around which the polynomials hold.
        units: ``(2, channels)``: the centre and the scale of x.
        weights: ``(terms, 2, channels, columns + 1)``: for the first step and for the others, what
            turns a row of the table into a residual, and then ``log s``.
    """

    kind = "autoregression"
    is_local = needs_flow = True
    # On real series it steers better than a flow that is as good on simulations.
    steers, least_gain = True, -0.025
    stacking_weights = (1.0,)  # unless it does as well as the flow, the form is wrong
    frame: Tensor
    weights: Tensor
    exponents: Tensor

    def __init__(self, frame: Tensor, units: Tensor, weights: Tensor) -> None:
        super().__init__()
        self.units = Constant(units)
        self.register_buffer("frame", frame)
        self.register_buffer("weights", weights)
        self.register_buffer("exponents", _exponents(frame.shape[1])[: len(weights)])

    def arguments(self) -> dict[str, Tensor]:
        return {"frame": self.frame, "units": self.units.exact(), "weights": self.weights}

    @property
    def cost(self) -> float:
        return 0.5

    @classmethod
    def suits(cls, layout: Layout, rows: int) -> bool:
        """Whether x is one whole series, with no context that varies."""
        field, *others = layout.x.values()
        if others or field.ragged or field.missing:
            return False
        fixed = all(one.fixed for one in layout.context.values())
        return fixed and field.steps >= _LEAST_STEPS and field.channels <= _MOST_CHANNELS

    @classmethod
    def fit(cls, pairs: Dataset, setting: Setting) -> Autoregression:
        return cls.fitted(pairs, setting.prior.bijection(), setting.frame, setting.steering)

    @classmethod
    @torch.no_grad()
    def fitted(
        cls, data: Dataset, space: Bijection, frame: Tensor, rough: bool = False
    ) -> Autoregression:
        """By least squares on usable host rows, around the posterior that ``frame`` whitens."""
        most: float = _MOST_WEIGHTS // 2**rough
        data = data[-max(500, _MOST_ENTRIES // 4**rough // data.entries) :]
        u, x = space.unconstrain(data.theta.to(space.device))[0].cpu().double(), _by_step(data)
        centre = x[:300].flatten(0, 1).median(0).values
        spread = (x[:300] - centre).abs().mean(1).median(0).values.clamp(min=1e-30)
        blocks = ((x - centre) / spread).split(64)
        grams, counts = map(torch.cat, zip(*side_by_side(_sums, blocks), strict=True))
        w, exponents = whitened(u, frame.cpu().double()), _exponents(u.shape[1])
        # Far rows would own a polynomial. Weights that depend on theta alone bias nothing.
        near = (-(w / _NEAR).square().mean(1) * u.shape[1] ** 0.5).exp()
        most = min(most // grams.shape[-1], near.sum() ** 2 / near.square().sum() / 15)
        sizes = [math.comb(u.shape[1] + degree, degree) for degree in range(_MOST_DEGREE + 1)]
        terms = _terms(w, exponents[: max(size for size in sizes if size <= max(most, sizes[1]))])
        weights = torch.zeros(terms.shape[1], 2, x.shape[2], grams.shape[-1] + 1)
        for channel in range(x.shape[2]):
            end = grams.shape[-1] - x.shape[2] + channel + 1
            first, rest = grams[..., :end, :end].unbind(1)
            slopes, log_sd = _regress(terms, rest, counts[:, 1], near)
            weights[:, :, channel, -1], weights[:, 1, channel, :end] = log_sd[:, None], slopes
            # One step of each series bears only a linear fit, in the units of the others' noise.
            first = first * (-2 * terms @ log_sd).exp()[:, None, None]
            slopes, log_sd = _regress(terms[:, : sizes[1]], first, counts[:, 0], near)
            weights[: sizes[1], 0, channel, :end] = slopes
            weights[: sizes[1], 0, channel, -1] += log_sd
        return cls(frame, torch.stack([centre, spread]), weights).to(space.device)

    def given(self, observed: Dataset) -> Bound:
        centre, spread = self.units.exact()
        z = (_by_step(observed) - centre) / spread
        roots = torch.cat([_roots(_table(block)) for block in z.split(64)]).to(self.frame)
        counts = roots.new_tensor([[1], [z.shape[1] - 1]])

        def log_density(u: Tensor) -> Tensor:
            terms = _terms(whitened(u, self.frame), self.exponents)
            rows = torch.einsum("mrt,tpck->mprck", terms, self.weights)
            squares = (rows[..., :-1].flatten(2, 3) @ roots.mT).square().sum(-1)
            log_sd = rows[..., -1].clamp(-20, 20)
            scaled = squares.unflatten(2, log_sd.shape[2:]) * (-2 * log_sd).exp()
            return -(scaled / 2 + counts[..., None] * log_sd).sum((1, 3))

        return Bound(log_density)


def _by_step(data: Dataset) -> Tensor:
    ((name, x),) = data.x.items()
    return data.layout.x[name].by_step(x.cpu().double())


def _table(z: Tensor) -> Tensor:
    """``(n, steps, columns)``: a constant, a fading start, the past, and last the step itself."""
    z, lags = z.clamp(-1e6, 1e6), max(2, _LAGS // z.shape[2])
    window = functional.pad(z, (0, 0, _MEMORY, 0)).unfold(1, _MEMORY, 1)[:, :-1]
    decay = (1 - z.new_tensor(_RATES)) ** torch.arange(_MEMORY).flip(0)[:, None]
    fading = z.new_tensor([1.0, 0.1, 0.5]) ** (torch.arange(z.shape[1])[:, None] - 1).clamp(min=0)
    past = torch.cat([window[..., -lags:], window @ (decay / decay.sum(0))], -1).flatten(2)
    return torch.cat([fading.expand(len(z), -1, -1), past, z], 2)


def _roots(table: Tensor) -> Tensor:
    """``(n, 2, columns, columns)``, as good as the table itself for any sum of squares."""
    size = table.shape[2]
    parts = (functional.pad(part, (0, 0, 0, size)) for part in (table[:, :1], table[:, 1:]))
    return torch.stack([torch.linalg.qr(part, "r")[1] for part in parts], 1)


def _sums(z: Tensor) -> tuple[Tensor, Tensor]:
    """The products of the table's columns, and the count of steps, for the first and the others.

    A series that explodes counts less as it does. Weights from the past alone bias nothing.
    """
    table = _table(z)
    weights = 1 / (1 + (table[..., : -z.shape[2]].abs().amax(2, keepdim=True) / 5) ** 4)
    parts = [(table[:, steps], weights[:, steps]) for steps in (slice(1), slice(1, None))]
    grams = torch.stack([rows.mT @ (rows * weight) for rows, weight in parts], 1)
    return grams, torch.cat([weight.sum(1) for _, weight in parts], 1)


def _regress(terms: Tensor, grams: Tensor, counts: Tensor, near: Tensor) -> tuple[Tensor, Tensor]:
    """The weights that make the last column a residual, ``(terms, columns)``, and its log sd's."""
    size, log_variance = terms.shape[1], terms.new_zeros(terms.shape[1])
    # A variance that is further off than chance has it is the mean's fault.
    wildest = 4 * (2 / counts.median()).sqrt() + 8 / counts.median()
    information = (scores := terms.T * near * counts / 2) @ terms
    for solve in (_solved, _sparse):
        precisions = near * (-terms @ log_variance).exp()
        total = _kronecker_sum(terms, grams * precisions[:, None, None])
        square = total[:, :-1, :, :-1].flatten(2).flatten(0, 1)
        slopes = solve(square, total[:, :-1, 0, -1].flatten()).view(size, -1)
        slopes = torch.cat([-slopes, torch.eye(size, 1)], 1)
        rows = terms @ slopes
        variances = ((rows[:, None] @ grams @ rows[..., None]).flatten() / counts).clamp(min=1e-12)
        target = variances.log()
        for _ in range(6):  # Fisher scoring
            fitted = terms @ _solved(information, scores @ target)
            target = fitted + (variances / fitted.exp() - 1).clamp(max=wildest)
        log_variance = solve(information, scores @ target)
    return slopes, log_variance / 2


def _kronecker_sum(terms: Tensor, grams: Tensor) -> Tensor:
    """``einsum("ni,nj,nab->iajb", terms, terms, grams)``, in which both pairs are symmetric."""
    (i, j), (a, b) = (torch.triu_indices(one.shape[1], one.shape[1]) for one in (terms, grams))

    def summed(rows: Tensor) -> Tensor:
        some = terms[rows].T.contiguous()
        return (some[i] * some[j]) @ grams[rows][:, a, b]

    upper = reduce(Tensor.add_, side_by_side(summed, torch.arange(len(terms)).split(512)))
    total = terms.new_empty(2 * (terms.shape[1], grams.shape[1]))
    for (first, second), (left, right) in product([(i, j), (j, i)], [(a, b), (b, a)]):
        total[first[:, None], left, second[:, None], right] = upper
    return total


def _solved(square: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.solve(square + torch.diag(1e-9 * square.diagonal() + 1e-12), right)


def _sparse(square: Tensor, right: Tensor) -> Tensor:
    """The broken adaptive ridge (Kawaguchi et al. 2020), for equations in units of their noise.

    Most weights are truly 0, and a real series can multiply the noise in each many times over.
    """
    weights = _solved(square, right)
    for _ in range(_SHRINKINGS):
        # A weight that is this far below its standard error never comes back.
        alive = (weights**2 * square.diagonal() > _LOST).nonzero()[:, 0]
        shrunk = square[alive][:, alive] + torch.diag(_PRICE / weights[alive] ** 2)
        weights = torch.zeros_like(weights).index_put((alive,), _solved(shrunk, right[alive]))
    return weights


def _exponents(dim: int) -> Tensor:
    """For each term, the lowest degrees first, its factors among 1 and the ``dim`` values."""
    factors = combinations_with_replacement(range(dim + 1), _MOST_DEGREE)
    return torch.tensor(sorted(factors, key=lambda term: -term.count(0)))


def _terms(w: Tensor, exponents: Tensor) -> Tensor:
    values = functional.pad(w.clamp(-_REACH, _REACH), (1, 0), value=1.0)
    return reduce(torch.mul, (values.index_select(-1, factor) for factor in exponents.T))
