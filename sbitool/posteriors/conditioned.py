"""A posterior with some parameters held at given values."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cached_property
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from .._messages import check_choice, listed
from .._random import seeded
from .._tensors import Constant, as_tensor
from ..priors import BasePrior, Bijection, EmpiricalPrior
from ..priors.families import MultivariateNormal
from .mcmc import log_integral
from .target import Conditional, Target, cell_points


def read_fixed(values: Any, names: list[str]) -> dict[str, float]:
    """The user's values by name. A key may also be a column's number."""
    if not isinstance(values, Mapping):
        raise TypeError(f"condition got {values!r}; expected a dict such as {{{names[0]!r}: 0.5}}.")
    fixed = {}
    for key, value in values.items():
        by_place = isinstance(key, Integral) and 0 <= int(key) < len(names)
        name = check_choice("A key of condition", names[int(key)] if by_place else key, names)
        number = as_tensor(value, f"The value of {name}").detach().cpu().double()
        if number.numel() != 1 or not number.isfinite().all():
            raise ValueError(f"The value of {name} is {value!r}; expected one finite number.")
        fixed[name] = float(number)
    if not 0 < len(fixed) < len(names):
        raise ValueError(
            f"condition fixes {len(fixed)} of the parameters {listed(names)}; expected some but "
            "not all. For the density at one point, use log_prob."
        )
    return fixed


def _check_possible(fixed: dict[int, float], names: list[str], prior: BasePrior) -> None:
    rows = prior.sample((256,), seed=0).cpu().double()
    rows[:, list(fixed)] = torch.tensor(list(fixed.values()), dtype=torch.float64)
    if not prior.contains(rows).any():
        given = listed(f"{names[column]} = {value:.8g}" for column, value in fixed.items())
        whole = [names[column] for column in fixed if prior.space.discrete[column]]
        hint = f" An integer or categorical parameter ({listed(whole)}) takes whole numbers only."
        raise ValueError(
            f"{given} is outside the prior's support; expected a value that the prior can draw."
            + (hint if whole else "")
        )


def _restrict(space: Bijection, fixed: dict[int, float]) -> tuple[Bijection, Tensor]:
    """The bijection of the free columns, and the matrix that carries its ``u`` into ``space``'s."""
    free = [column for column in range(space.dim) if column not in fixed]
    lift, placed = torch.eye(space.dim, dtype=torch.float64)[free], []
    for columns, part in zip(space.columns, space.parts, strict=True):
        kept = [index for index, column in enumerate(columns) if column in free]
        held = [index for index, column in enumerate(columns) if column in fixed]
        places, numbers = [free.index(columns[index]) for index in kept], part.on_host()
        if not kept:
            continue
        if part.columnwise or not held:
            own = {k: v[kept] if held else v for k, v in numbers.items()}
            placed.append((places, type(part)(own, part.exact, part.sides)))
        elif isinstance(part, MultivariateNormal):
            mean, whiten = numbers["mean"], numbers["whiten"] / numbers["sd"][:, None]
            offsets = torch.tensor([fixed[columns[i]] for i in held], dtype=mean.dtype) - mean[held]
            covariance = (whiten[kept] @ whiten[kept].T).inverse()
            centre = mean[kept] - covariance @ whiten[kept] @ (offsets @ whiten[held])
            root = torch.linalg.cholesky(covariance)
            placed.append((places, MultivariateNormal.of(centre.numpy(), root.numpy())))
            lift[torch.tensor(places)[:, None], torch.tensor(columns)] = root.T @ whiten[kept]
        else:
            raise ValueError(
                f"condition does not support fixing some of a {part.kind} prior's parameters. "
                "Fix all of them or none, or give each its own prior."
            )
    return Bijection(placed), lift.float()


class ConditionedTarget(Target):
    """A slice through ``parent``, whose ``u`` is an affine function of the free parameters'."""

    lift: Tensor
    offsets: Tensor
    log_weights: Tensor
    order: Tensor

    def __init__(self, parent: Target, fixed: dict[str, float]) -> None:
        nn.Module.__init__(self)
        self.parent, self.fixed, self.leaks = copy.deepcopy(parent).cpu(), fixed, False
        self.log_likelihood, self.blend = parent.log_likelihood, None
        prior, space = self.parent.prior, self.parent.bijection
        names = parent.names or prior.names
        columns = {names.index(name): value for name, value in fixed.items()}
        free = [column for column in range(space.dim) if column not in columns]
        self.free_space, lift = _restrict(space, columns)
        _check_possible(columns, names, prior)
        if prior.has_density and not prior.foreign:
            self.prior = BasePrior(_restrict(prior.space, columns)[0])
        else:
            self.prior = EmpiricalPrior(prior.sample((5000,), seed=0)[:, free])
        self.prior.names = [names[column] for column in free]
        self.prior.named = prior.named or parent.names is not None
        self.values = Constant(list(columns.values()))
        self.register_buffer("order", torch.tensor([*free, *columns]).argsort())
        self.register_buffer("lift", lift)

        origin = self.free_space.constrain_unrounded(torch.zeros(len(free), dtype=torch.float64))
        smooth = parent.estimator.gives_posterior and any(space.discrete[c] for c in columns)
        offsets = space.unconstrain(self.complete(origin)[None])[0]
        offsets = cell_points(space, offsets, count=4)[0] if smooth else offsets
        offsets[:, [column for column in free if space.discrete[column]]] = 0
        self.register_buffer("offsets", offsets)
        self.register_buffer("log_weights", (-space.log_jacobian(offsets)).log_softmax(0))

    @property
    def estimator(self) -> Any:  # type: ignore[override]
        return self.parent.estimator

    @property
    def bijection(self) -> Bijection:
        return self.free_space

    @property
    def names(self) -> list[str] | None:
        return self.prior.names if self.prior.named else None

    @property
    def direct(self) -> bool:
        return False

    def complete(self, theta: Tensor) -> Tensor:
        """Rows of the free parameters as rows of all."""
        values = self.values.like(theta).expand(*theta.shape[:-1], -1)
        return torch.cat([theta, values], -1).index_select(-1, self.order.to(theta.device))

    def contains(self, theta: Tensor) -> Tensor:
        return self.parent.contains(self.complete(theta))

    def conditional(self, x: Tensor, context: Tensor, trials: bool) -> Conditional:
        return _Slice(self, x, context, trials)


class _Slice(Conditional):
    target: ConditionedTarget

    @cached_property
    def _whole(self) -> Conditional:
        return self.target.parent.conditional(self.x, self.context, self.trials)

    def log_density(self, u: Tensor) -> Tensor:
        target = self.target
        points = (u @ target.lift)[:, :, None] + target.offsets
        values = self._whole.log_density(points.flatten(1, 2)).view(points.shape[:3])
        return (values + target.log_weights).logsumexp(-1)

    def log_normaliser(self) -> Tensor:
        if not self.estimator.gives_posterior:
            return super().log_normaliser()
        with torch.no_grad(), seeded(0, self.estimator.device):
            return torch.cat([log_integral(part) for part in self.split(256)])
