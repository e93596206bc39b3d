"""What all trainers share: taking pairs, one ``train``, and building the posterior."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from .._messages import check_count, listed, say, warn
from .._random import seeded
from .._tensors import Device, as_theta, column_names, resolve_device
from ..estimators import Estimator, EstimatorSpec, posterior_nn
from ..estimators.base import scaling_rows
from ..estimators.encoder import check_like, read_rows, usable_rows
from ..posteriors import Posterior, build_posterior
from ..posteriors.record import MOST_HELD_OUT, Record, row_hashes
from ..posteriors.target import LogLikelihood, same_state
from ..posteriors.truncated import TruncatedPrior
from ..priors import BasePrior, EmpiricalPrior, as_prior
from ..training import FitSettings, FitState, Rows, fit
from ..training.fit import Callback, Loss
from ..training.settings import check_positive
from . import screening
from .pairs import LEAST_ROWS, Origin, Pairs


class Trainer:
    """A method is a subclass that names its estimator, and may choose another loss.

    Attributes:
        defaults: The method's own ``FitSettings`` fields, for what the user leaves as ``None``.
        summary: The loss curves of the last ``train``, its best loss and its number of epochs.
    """

    estimator_type: ClassVar[type[Estimator]]
    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, prior: Any, estimator: Any, device: Device, show_progress_bars: bool):
        self.device, self.show_progress_bars = resolve_device(device), show_progress_bars
        self.prior = None if prior is None else as_prior(prior, self.device)
        self.summary: dict[str, Any] = {}
        self._estimator: Estimator | None = None
        if isinstance(estimator, Estimator):
            self._estimator = self._adopt(estimator)
            estimator = self._estimator.spec
        self._spec = posterior_nn(estimator) if isinstance(estimator, str) else estimator
        if not isinstance(self._spec, EstimatorSpec):
            raise TypeError(
                f"The estimator is a {type(estimator).__name__}; expected a model's name, what "
                "sbitool.posterior_nn returns, or an estimator that train returned."
            )
        self._pairs, self._state = Pairs(self.device), FitState(seed=0)
        self._names = self.prior.names if self.prior and self.prior.named else None
        self._x_names: list[str] | None = None
        if self._estimator is not None:
            self._names = self._names or self._estimator.names
            self._x_names = self._estimator.encoder.names
        self._history: list[dict[str, Any]] = []
        self._record = Record()
        self._said: set[str] = set()

    def _adopt(self, estimator: Any) -> Estimator:
        if not isinstance(estimator, self.estimator_type):
            raise TypeError(
                f"The estimator is a {type(estimator).__name__}; expected one that "
                f"{type(self).__name__}.train returned."
            )
        return copy.deepcopy(estimator).to(self.device)

    @property
    def _has_prior(self) -> bool:
        return self.prior is not None and self.prior.has_density

    def _first_time(self, topic: str) -> bool:
        new = topic not in self._said
        self._said.add(topic)
        return new

    def append_simulations(
        self,
        theta: Any,
        x: Any,
        proposal: Any = None,
        exclude_invalid_x: bool = True,
        data_device: Device | None = None,
    ) -> Self:
        """Add pairs, and return the trainer.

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
        names = self._names or column_names(theta), self._x_names or column_names(x)
        theta, x = self._read(theta, x)
        usable = usable_rows(x, self._spec) & theta.isfinite().all(1).cpu()
        dropped, total = int((~usable).sum()), len(usable)
        if dropped and not exclude_invalid_x:
            raise ValueError(
                f"{dropped} of {total} rows hold NaN or inf, which training cannot use. Pass "
                "exclude_invalid_x=True to drop them."
            )
        origin = self._origin(proposal)
        finite = theta[theta.isfinite().all(1)]
        if self.prior is not None and self._has_prior and len(finite):
            screening.check_inside(finite, self.prior)
            if proposal is None:
                self._warn_if_unlike_prior(finite, self.prior)
        if dropped:
            warn(f"Dropped {dropped} of {total} rows, because they hold NaN or inf.")
            theta, x = theta[usable.to(theta.device)], x[usable.to(x.device)]
            self._said.add("dropped rows")
        if len(theta):
            self._pairs.add(theta, x, origin, home)
            self._names, self._x_names = names
        return self

    def _read(self, theta: Any, x: Any) -> tuple[Tensor, Tensor]:
        dim, x_shape = self._pairs.shapes or (self.prior and self.prior.dim, None)
        if self._estimator is not None:
            dim, x_shape = self._estimator.dim, self._estimator.encoder.shape
        theta = as_theta(theta, dim, self._names).detach()
        x = read_rows(x, self._spec, self._x_names)
        if len(theta) != len(x):
            raise ValueError(
                f"theta has {len(theta)} rows and x has {len(x)} rows; expected one x for each "
                f"theta (their shapes are {tuple(theta.shape)} and {tuple(x.shape)})."
            )
        if x_shape is not None:
            check_like(x, x_shape, self._spec)
        return theta, x

    def _origin(self, proposal: Any) -> Origin:
        if proposal is None:
            return Origin.PRIOR
        if isinstance(proposal, TruncatedPrior):
            return Origin.TRUNCATED_PRIOR
        if getattr(proposal, "is_proposal", False):
            return Origin.PROPOSAL
        is_prior = self.prior is not None and same_state(as_prior(proposal), self.prior)
        return Origin.PRIOR if is_prior else Origin.PROPOSAL

    def _warn_if_unlike_prior(self, theta: Tensor, prior: BasePrior) -> None:
        if not self.estimator_type.gives_posterior or "unlike prior" in self._said:
            return
        if names := screening.unlike_prior(theta, prior):
            self._said.add("unlike prior")
            warn(
                f"These values of {listed(names)} plainly did not come from the prior, so the "
                "posterior will be wrong. Say what they were drawn from with proposal=."
            )

    def train(
        self,
        *,
        training_batch_size: int | None = None,
        learning_rate: float | None = None,
        validation_fraction: float | None = None,
        stop_after_epochs: int | None = None,
        max_num_epochs: int | None = None,
        clip_max_norm: float | None = 2.0,
        num_atoms: int = 10,
        show_train_summary: bool = False,
        resume_training: bool = False,
        force_first_round_loss: bool = False,
        discard_prior_samples: bool = False,
        retrain_from_scratch: bool = False,
        seed: int | None = None,
        callbacks: Sequence[Callback] = (),
        show_progress_bars: bool | None = None,
    ) -> Estimator:
        """Train on the pairs so far, from the weights so far, and return a copy of the estimator.

        Settings left as ``None`` are chosen from the data.

        Args:
            training_batch_size: Rows per step.
            learning_rate: The peak of the schedule.
            validation_fraction: The share of rows that is held out for early stopping.
            stop_after_epochs: Stop once this many epochs have passed without a new best.
            max_num_epochs: The most epochs; on a resume the earlier ones count too.
            clip_max_norm: The longest gradient, or ``None`` for no clipping.
            num_atoms: The parameters that each x is contrasted with, in the atomic loss.
            show_train_summary: Print the epochs and the best loss at the end.
            resume_training: Also keep the optimiser's state and the count of epochs.
            force_first_round_loss: Use the plain loss even on pairs from a proposal.
            discard_prior_samples: Leave out the prior's pairs, once there are later ones.
            retrain_from_scratch: Start from a new network, with the scaling fitted again.
            seed: Decides the split, the first weights and the batches.
            callbacks: Each is called as ``callback(epoch, summary)`` after every epoch.
            show_progress_bars: Overrides the trainer's setting.
        """
        settings = FitSettings(
            training_batch_size, learning_rate, max_num_epochs, stop_after_epochs, clip_max_norm
        )
        unset = [name for name in self.defaults if getattr(settings, name) is None]
        settings = replace(settings, **{name: self.defaults[name] for name in unset})
        atoms = None if force_first_round_loss else check_count("num_atoms", num_atoms, least=2)
        self._check_training(validation_fraction, resume_training, retrain_from_scratch, callbacks)
        wanted = self._wanted_rows(discard_prior_samples)
        with seeded(seed, self.device):
            afresh = self._estimator is None or retrain_from_scratch
            split = self._pairs.split(validation_fraction, wanted, afresh)
            estimator = self._new_estimator(split[0]) if afresh else self._estimator
            assert estimator is not None
            loss, training, validation = self._objective(estimator, split, atoms)
            if resume_training and self._state.epoch:
                self._state.reopen()
                self._history.pop()
            else:
                self._state = FitState()
            self._estimator = estimator
            show = self.show_progress_bars if show_progress_bars is None else show_progress_bars
            try:
                fit(
                    estimator,
                    loss,
                    training,
                    validation,
                    settings,
                    state=self._state,
                    callbacks=callbacks,
                    show_progress=show,
                )
            except KeyboardInterrupt as interrupt:
                interrupt.add_note("The best weights so far are kept: call build_posterior().")
                raise
            finally:
                self._remember(*split)
            screening.warn_of_outcome(self._state)
            if self._record.held_out is not None and len(wanted) == len(self._from_prior()):
                screening.warn_if_uninformed(estimator, *self._record.held_out)
        if show_train_summary:
            print(
                f"Epochs trained: {self._state.epoch}\n"
                f"Best validation loss: {self._state.best_loss:.4f} (epoch {self._state.best_epoch})"
            )
        return copy.deepcopy(estimator)

    def _check_training(
        self, fraction: float | None, resume: bool, retrain: bool, callbacks: Sequence[Callback]
    ) -> None:
        if fraction is not None:
            check_positive("validation_fraction", fraction)
            if fraction >= 1:
                raise ValueError(f"validation_fraction is {fraction}; expected less than 1.")
        if resume and retrain:
            raise ValueError("resume_training and retrain_from_scratch contradict: pass only one.")
        if callable(callbacks) or not all(map(callable, callbacks)):
            raise TypeError("callbacks must be a list of functions of (epoch, summary).")

    def _from_prior(self) -> Tensor:
        return (self._pairs.origins == Origin.PRIOR).nonzero()[:, 0]

    def _wanted_rows(self, discard_prior_samples: bool) -> Tensor:
        wanted = torch.ones(len(self._pairs), dtype=torch.bool)
        if discard_prior_samples and len(wanted) and len(self._from_prior()) < len(wanted):
            wanted[self._from_prior()] = False
        if wanted.sum() < LEAST_ROWS:
            raise ValueError(
                f"There are {int(wanted.sum())} usable rows; training needs at least {LEAST_ROWS}. "
                "Add more with append_simulations."
            )
        return wanted

    def _new_estimator(self, training: Tensor) -> Estimator:
        """Scaled to training rows alone, so that validation stays a fair test."""
        count = scaling_rows(self._pairs.take(training[:1])[1])
        theta, x = self._pairs.take(training[:count])
        estimator = self.estimator_type.from_pairs(self._spec, theta, x, self.prior, self._x_names)
        estimator.names = self._names
        return estimator.to(self.device)

    def _objective(
        self, estimator: Estimator, split: tuple[Tensor, Tensor], atoms: int | None
    ) -> tuple[Loss, Rows, Rows]:
        """The loss, and the training and validation rows in the form that it takes."""
        training, validation = (self._pairs.rows(index, estimator.prepare) for index in split)
        return type(estimator).batch_loss, training, validation

    def _remember(self, training: Tensor, validation: Tensor) -> None:
        self.summary = self._state.summary
        self._history.append({**self.summary, "num_simulations": len(training) + len(validation)})
        # Only pairs from the prior can check a posterior that is told nothing about them.
        fair = validation[self._pairs.origins[validation] == Origin.PRIOR][:MOST_HELD_OUT]
        self._record = Record(
            held_out=self._pairs.take(fair) if len(fair) > 1 else None,
            training_hashes=row_hashes(self._pairs.theta(training)),
        )

    def build_posterior(
        self,
        estimator: Estimator | None = None,
        prior: Any = None,
        sample_with: str | None = None,
        mcmc_method: str = "slice",
        mcmc_parameters: dict[str, Any] | None = None,
        log_likelihood: LogLikelihood | None = None,
    ) -> Posterior:
        """A posterior on the trainer's device, which later training never changes.

        Args:
            estimator: What ``train`` returned; by default the latest.
            prior: The prior that the pairs came from, if the trainer has none. Otherwise a new
                prior within the old one, to which the posterior is reweighted.
            sample_with: ``"direct"``, ``"mcmc"`` or ``"importance"``.
            mcmc_method: ``"slice"``, ``"nuts"`` or ``"hmc"``.
            mcmc_parameters: Any of ``num_chains``, ``warmup_steps`` and ``thin``.
            log_likelihood: For importance sampling: from ``theta (n, d)`` and one observation
                ``(1, *event)`` to ``(n,)``.
        """
        chosen = self._estimator if estimator is None else self._adopt(estimator)
        if chosen is None:
            raise ValueError("Nothing is trained yet. Call train first, or pass an estimator.")
        own = self._estimator is not None and (
            estimator is None or same_state(chosen, self._estimator)
        )
        given = None if prior is None else as_prior(prior, self.device)
        first, new = (self.prior, given) if self._has_prior else (given or self.prior, None)
        theta = None
        if len(self._pairs) and not self._has_prior:
            theta = self._pairs.theta(
                torch.arange(0, len(self._pairs), len(self._pairs) // 10**5 + 1)
            )
        if first is None and theta is not None:
            first = EmpiricalPrior(theta)
        posterior = build_posterior(
            chosen,
            self.device,
            first,
            new,
            sample_with,
            mcmc_method,
            mcmc_parameters,
            log_likelihood,
        )
        if not posterior.prior.has_density:
            posterior.prior.names = posterior.names
            if self._first_time("no prior"):
                say(
                    "No prior was given, so the posterior holds an EmpiricalPrior made from the "
                    "training parameters, and its draws have no bounds."
                )
        elif theta is not None:
            screening.check_inside(theta, posterior.prior)
        if own:
            posterior.history = copy.deepcopy(self._history)
            posterior.record = copy.copy(self._record)
            posterior.record.held_out_proposal = new and first
        return posterior
