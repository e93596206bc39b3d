"""The half of a trainer that takes pairs and screens them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from .._messages import listed, say, warn
from .._tensors import Device, as_theta, column_names, resolve_device
from ..estimators import Estimator, EstimatorSpec
from ..estimators.rows import check_like, read_rows, usable_rows
from ..posteriors.builder import check_parameters
from ..posteriors.target import same_state
from ..posteriors.truncated import TruncatedPrior
from ..priors import as_prior
from . import screening
from .pairs import Origin, Pairs

if TYPE_CHECKING:
    from ..simulation.store import Store


class Collector:
    """Holds the prior and the pairs. A call that is refused changes neither."""

    estimator_type: ClassVar[type[Estimator]]

    def __init__(
        self,
        prior: Any,
        spec: EstimatorSpec,
        estimator: Estimator | None,
        device: Device,
        show_progress_bars: bool,
    ) -> None:
        self.device, self.show_progress_bars = resolve_device(device), show_progress_bars
        self.prior = None if prior is None else as_prior(prior, self.device)
        self._spec, self._estimator, self._pairs = spec, estimator, Pairs(self.device)
        self._names = self.prior.names if self.prior and self.prior.named else None
        self._x_names: list[str] | None = None
        if estimator is not None:
            if self.prior is not None:
                check_parameters(estimator, self.prior)
            self._names, self._x_names = self._names or estimator.names, estimator.encoder.names
        self._said: set[str] = set()

    @property
    def _has_prior(self) -> bool:
        return self.prior is not None and self.prior.has_density

    @property
    def _shapes(self) -> tuple[int | None, tuple[int, ...] | None]:
        """The number of parameters and the shape of one x, as far as they are settled."""
        if self._estimator is not None:
            return self._estimator.dim, self._estimator.encoder.shape
        return self._pairs.shapes or (None if self.prior is None else self.prior.dim, None)

    def append_simulations(
        self,
        theta: Any,
        x: Any,
        proposal: Any = None,
        exclude_invalid_x: bool = True,
        data_device: Device | None = None,
    ) -> Self:
        """Add a copy of these pairs, and return the trainer.

        Args:
            theta: Parameters, ``(n, d)``.
            x: What the simulator made of them, ``(n, *event)``.
            proposal: What theta was drawn from, if that was not the prior.
            exclude_invalid_x: Drop rows that hold NaN or inf, with a warning. With ``False``
                they are an error.
            data_device: Where the pairs are kept, if not on the training device. Then only
                batches move.
        """
        home = None if data_device is None else resolve_device(data_device)
        names = self._names or _table_names(theta), self._x_names or _table_names(x)
        theta = as_theta(theta, self._shapes[0], self._names).detach()
        x = read_rows(x, self._spec, self._x_names)
        if len(theta) != len(x):
            raise ValueError(
                f"theta has {len(theta)} rows and x has {len(x)} rows; expected one x for each "
                f"theta (their shapes are {tuple(theta.shape)} and {tuple(x.shape)})."
            )
        self._check_like(x)
        finite, worked = theta.isfinite().all(1).cpu(), usable_rows(x, self._spec)
        if not exclude_invalid_x and not (finite & worked).all():
            raise ValueError(
                f"{int((~(finite & worked)).sum())} of {len(x)} rows hold NaN or inf, which "
                "training cannot use. Pass exclude_invalid_x=True to drop them."
            )
        origin = self._origin(proposal)
        self._check_inside(_rows(theta, finite))
        if proposal is None:
            self._warn_if_unlike_prior(_rows(theta, finite))
        usable = self._report_dropped(finite, worked)
        if usable.any():
            self._pairs.add(_rows(theta, usable), _rows(x, usable), origin, home)
            self._names, self._x_names = names
        return self

    def append_store(self, path: str | os.PathLike[str] | Store) -> Self:
        """Add the finished rows of a store, and return the trainer.

        x stays on disk, and training streams it. The store's record says whether its pairs came
        from a proposal. A new trainer without a prior takes the recorded one.

        Args:
            path: The folder of ``simulate(..., store=path)``, or a ``Store``. Appending it again
                adds only the rows that have been finished since.
        """
        from . import stored

        store = stored.open_store(path)
        x = stored.StoredX(store, self._spec)
        columns = stored.matching_columns(store, self._names, self._shapes[0])
        drawn, worked = x.scan(self._pairs.stores, self.show_progress_bars)
        if not len(drawn):
            warn(f"The store {store.path} was appended before, and has no new rows.")
            return self
        theta = as_theta(drawn[:, columns])
        self._check_like(x[torch.arange(min(len(x), 1))])
        self._check_inside(theta)
        prior = self.prior if self._has_prior else None
        origin = self._origin(stored.origin_of(store, drawn, columns, prior))
        is_new = self.prior is None and self._shapes[0] is None
        usable = self._report_dropped(torch.ones_like(worked), worked)
        if usable.any():
            self._pairs.add(_rows(theta, usable), x, origin, None)
            self._names = self._names or stored.given_names(store)
            if is_new and (recorded := stored.recorded_prior(store)) is not None:
                self.prior = recorded.to(self.device)
                say(f"No prior was given, so the one that filled {store.path} is used.")
        return self

    def _check_like(self, x: Tensor) -> None:
        if (shape := self._shapes[1]) is not None:
            check_like(x, shape, self._spec)

    def _check_inside(self, theta: Tensor) -> None:
        if self.prior is not None and self._has_prior and len(theta):
            screening.check_inside(theta, self.prior)

    def _origin(self, proposal: Any) -> Origin:
        if isinstance(proposal, Origin):
            return proposal
        if proposal is None:
            return Origin.PRIOR
        if isinstance(proposal, TruncatedPrior):
            return Origin.TRUNCATED_PRIOR
        if getattr(proposal, "is_proposal", False):
            return Origin.PROPOSAL
        proposal = as_prior(proposal)
        is_prior = self.prior is not None and same_state(proposal, self.prior)
        return Origin.PRIOR if is_prior else Origin.PROPOSAL

    def _warn_if_unlike_prior(self, theta: Tensor) -> None:
        matters = self.estimator_type.gives_posterior and "unlike prior" not in self._said
        if self.prior is None or not (matters and self._has_prior and len(theta)):
            return
        if names := screening.unlike_prior(theta, self.prior):
            warn(
                f"These values of {listed(names)} plainly did not come from the prior, so the "
                "posterior will be wrong. Say what they were drawn from with proposal=."
            )
            self._said.add("unlike prior")

    def _report_dropped(self, finite_theta: Tensor, usable_x: Tensor) -> Tensor:
        """Warn of the rows that training cannot use, and return the mask of the others."""
        usable = finite_theta & usable_x
        if dropped := int((~usable).sum()):
            broken = int((~finite_theta).sum())
            warn(
                f"Dropped {dropped} of {len(usable)} rows, because they hold NaN or inf "
                + (f"({broken} of them in theta)." if broken else "in x: failed simulations.")
            )
        if (finite_theta & ~usable_x).any():
            self._said.add("dropped rows")
        return usable


def _rows(tensor: Tensor, mask: Tensor) -> Tensor:
    return tensor if mask.all() else tensor[mask.to(tensor.device)]


def _table_names(value: Any) -> list[str] | None:
    """A DataFrame's columns. The index of a Series labels its rows here, and is no name."""
    return column_names(value) if getattr(value, "ndim", 0) == 2 else None
