"""What all trainers share: one ``train``, and building the posterior."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._messages import check_choice, say, warn
from .._random import draw_seed, seeded
from .._tensors import Device, resolve_device
from ..estimators import Estimator, EstimatorSpec, posterior_nn
from ..estimators.base import scaling_rows
from ..files.tensor_file import checksum
from ..posteriors import Posterior, build_posterior
from ..posteriors.record import MOST_HELD_OUT, Record, row_hashes
from ..posteriors.target import LogLikelihood, same_state
from ..priors import EmpiricalPrior, as_prior
from ..training import FitState, Rows, fit
from ..training.checkpoint import Checkpoint
from ..training.fit import Callback, Loss
from . import screening
from .arguments import Arguments, describe_model
from .collector import Collector
from .pairs import LEAST_ROWS, Origin, Split

_MOST_HELD_OUT_ENTRIES = 2**25


def check_training_arguments(arguments: Mapping[str, Any]) -> None:
    """Raise what ``train(**arguments)`` would raise for the arguments themselves."""
    if not isinstance(arguments, Mapping):
        raise TypeError(f"training is {arguments!r}; expected a dict of train's arguments.")
    defaults = Trainer.train.__kwdefaults__ or {}
    for name in arguments:
        check_choice("An argument of train", name, defaults)
    Arguments(**{**defaults, **arguments})


class Trainer(Collector):
    """A method is a subclass that names its estimator, and may choose another loss.

    Attributes:
        defaults: The method's own ``FitSettings`` fields, for what the user leaves as ``None``.
        summary: The loss curves of the last ``train``, its best loss and its number of epochs.
    """

    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(
        self, prior: Any, estimator: Any, device: Device, show_progress_bars: bool
    ) -> None:
        self.device = resolve_device(device)
        given = self._adopt(estimator) if isinstance(estimator, Estimator) else None
        spec = posterior_nn(estimator) if isinstance(estimator, str) else estimator
        spec = spec if given is None else given.spec
        if not isinstance(spec, EstimatorSpec):
            raise TypeError(
                f"The estimator is a {type(estimator).__name__}; expected a model's name, what "
                "sbitool.posterior_nn returns, or an estimator that train returned."
            )
        super().__init__(prior, spec, given, self.device, show_progress_bars)
        self.summary: dict[str, Any] = {}
        self._state, self._split, self._record = FitState(seed=0), Split(), Record()
        self._history: list[dict[str, Any]] = []
        self._given_weights = None if given is None else checksum(given.state_dict())[:16]
        self._checkpointed: list[dict[str, Any]] = []  # the data of each call with a checkpoint

    def _adopt(self, estimator: Any) -> Estimator:
        if not isinstance(estimator, self.estimator_type):
            raise TypeError(
                f"The estimator is a {type(estimator).__name__}; expected one that "
                f"{type(self).__name__}.train returned."
            )
        return copy.deepcopy(estimator).to(self.device)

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
        checkpoint: str | os.PathLike[str] | None = None,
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
            checkpoint: A file that keeps the progress. After a kill, the same call goes on from
                it to the same result; once finished, it trains nothing.
            callbacks: Each is called as ``callback(epoch, summary)`` after every epoch.
            show_progress_bars: Overrides the trainer's setting.
        """
        call = Arguments(**{name: value for name, value in locals().items() if name != "self"})
        wanted = self._wanted_rows(discard_prior_samples)
        # Drawn even if a checkpoint has one, so that whatever follows draws as it would have.
        seed = draw_seed() if call.seed is None else call.seed
        file = None
        if checkpoint is not None:
            model = describe_model(self.estimator_type, self._spec, self.prior, self._given_weights)
            file = Checkpoint(checkpoint, self._pairs.describe(), model | call.describe())
            file.find(call.seed, call.max_num_epochs, self._checkpointed)
        if (file and file.found) or not self._is_at_limit(call):
            self._train(call, wanted, file.found.seed if file and file.found else seed, file)
        if show_train_summary:
            state = self._state
            print(f"Epochs trained: {state.epoch}")
            print(f"Best validation loss: {state.best_loss:.4f} (epoch {state.best_epoch})")
        return self._adopt(self._estimator)

    def _wanted_rows(self, discard_prior_samples: bool) -> Tensor:
        wanted = torch.arange(len(self._pairs))
        if discard_prior_samples and len(wanted):
            later = self._pairs.origins != Origin.PRIOR
            wanted = wanted[later] if later.any() else wanted
        if len(wanted) < LEAST_ROWS:
            raise ValueError(
                f"There are {len(wanted)} usable rows; training needs at least {LEAST_ROWS}. "
                "Add more with append_simulations."
            )
        return wanted

    def _is_at_limit(self, call: Arguments) -> bool:
        """Whether a resume has no epoch left. That is an error if it leaves pairs unused."""
        limit, done = call.max_num_epochs, self._state.epoch
        if not call.resume_training or limit is None or limit > done:
            return False
        message = (
            f"max_num_epochs is {limit}, and on a resume the {done} earlier epochs count too, so "
            "nothing was trained. Raise the limit"
        )
        if len(self._pairs) > len(self._split.held):
            raise ValueError(f"{message}, or the new pairs stay unused.")
        warn(f"{message} to go on.")
        return True

    def _train(self, call: Arguments, wanted: Tensor, seed: int, file: Checkpoint | None) -> None:
        # Each step has its own seed, so that it repeats whichever others a resume leaves out.
        with seeded(seed):
            seeds = [draw_seed() for _ in range(5)]
        saved, afresh = file and file.found, self._estimator is None or call.retrain_from_scratch
        with seeded(seeds[0]):
            earlier = Split() if afresh else self._split
            split = self._pairs.split(earlier, call.validation_fraction, wanted)
        with seeded(seeds[1]):
            split = replace(split, held=saved.held) if saved else split
            indices = split.indices(wanted)
        with seeded(seeds[2], self.device):
            estimator = self._new_estimator(*indices) if afresh else self._adopt(self._estimator)
        # A call that goes on with the last one takes its place in the history.
        goes_on = call.resume_training and self._state.epoch > 0
        if file and saved:
            state = file.restore(estimator)
            goes_on = goes_on or [file.data] == self._checkpointed[-1:]
        elif goes_on:
            state = copy.deepcopy(self._state)
            state.reopen()
        else:
            state = FitState(seed=seeds[3])

        with seeded(seeds[4], self.device), ExitStack() as stack:
            objective = self._objective(estimator, indices, call.atoms)
            callbacks = list(call.callbacks)
            if file:
                saving = file.saving(estimator, state, seed, call.max_num_epochs, split.held)
                callbacks[:0] = stack.enter_context(saving)
            show = call.show_progress_bars
            remember = partial(self._remember, *indices, goes_on, file)
            with self._taking_over(estimator, state, split, remember):
                fit(
                    estimator,
                    *objective,
                    call.fit_settings(self.defaults, len(indices[0]), state.epoch),
                    state=state,
                    callbacks=callbacks,
                    show_progress=self.show_progress_bars if show is None else show,
                )
            screening.warn_of_outcome(state)
            from_prior = (self._pairs.origins[wanted] == Origin.PRIOR).all()
            if self._record.held_out is not None and from_prior:
                screening.warn_if_uninformed(estimator, *self._record.held_out)

    @contextmanager
    def _taking_over(
        self, estimator: Estimator, state: FitState, split: Split, remember: Callable[[], None]
    ) -> Iterator[None]:
        """Keep what the block trains, unless it fails before its first epoch ends."""
        before, began = (self._estimator, self._state, self._split), state.epoch
        self._estimator, self._state, self._split = estimator, state, split
        try:
            yield
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("The best weights so far are kept: call build_posterior().")
            raise
        except Exception:
            if state.epoch == began:
                self._estimator, self._state, self._split = before
            raise
        finally:
            if self._state is state:
                remember()

    def _new_estimator(self, training: Tensor, validation: Tensor) -> Estimator:
        """Scaled to training rows, so that validation stays a fair test."""
        count = scaling_rows(self._pairs.take(training[:1])[1])
        chosen = training[:count]
        if self._spec.embedding_net == "symbols":
            # A rare symbol belongs to the alphabet, whichever row has it.
            needed = self._pairs.covering_the_alphabet(torch.cat([training, validation]))
            if not torch.isin(needed, chosen).all():
                chosen = torch.cat([needed, chosen[~torch.isin(chosen, needed)]])[:count]
        theta, x = self._pairs.take(chosen)
        estimator = self.estimator_type.from_pairs(self._spec, theta, x, self.prior, self._x_names)
        estimator.names = self._names
        return estimator.to(self.device)

    def _objective(
        self, estimator: Estimator, split: tuple[Tensor, Tensor], atoms: int | None
    ) -> tuple[Loss, Rows, Rows]:
        """The loss, and the training and validation rows in the form that it takes."""
        training, validation = (self._pairs.rows(index, estimator.prepare) for index in split)
        return type(estimator).batch_loss, training, validation

    def _remember(
        self, training: Tensor, validation: Tensor, goes_on: bool, file: Checkpoint | None
    ) -> None:
        self.summary = self._state.summary
        entry = {**self.summary, "num_simulations": len(training) + len(validation)}
        earlier = self._history[:-1] if goes_on else self._history
        self._history = [*(one for one in earlier if one["epochs_trained"]), entry]
        self._checkpointed += [file.data] if file else []
        # Only pairs from the prior can check a posterior that is told nothing about them.
        most = min(MOST_HELD_OUT, max(200, self._pairs.rows_within(_MOST_HELD_OUT_ENTRIES)))
        fair = validation[self._pairs.origins[validation] == Origin.PRIOR][:most]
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
            if "no prior" not in self._said:
                self._said.add("no prior")
                say(
                    "No prior was given, so the posterior holds an EmpiricalPrior made from the "
                    "training parameters, and its draws have no bounds."
                )
        elif theta is not None:
            screening.check_inside(theta, posterior.prior)
        if own:
            posterior.history = copy.deepcopy(self._history)
            posterior.record = copy.copy(self._record)
            if new is not None and first is not None and not same_state(new, first):
                posterior.record.held_out_proposal = first
        return posterior
