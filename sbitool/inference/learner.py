"""The half of a trainer that turns its pairs into an estimator."""

from __future__ import annotations

import copy
import hashlib
import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._messages import TrainingWarning, say, warn
from .._options import Json, TrainOptions
from .._random import Stream, draw_seed, seeded
from .._tensors import Device
from .._threads import one_thread
from .._torch_settings import own_settings
from ..data import LEAST_ROWS, Dataset, Layout, Origin, row_hashes
from ..data.training_set import Split
from ..estimators import Estimator, EstimatorSpec, method_named, posterior_nn
from ..estimators.base import scaling_rows
from ..files.tensor_file import checksum
from ..nets.symbols import MOST_LABELS
from ..noise.fresh import rows_for_fit
from ..posteriors.failures import failures_for
from ..posteriors.record import MOST_HELD_OUT, Record
from ..priors import as_prior
from ..summaries import Focus
from ..training import FitSettings, FitState, fit
from ..training.checkpoint import Checkpoint
from ..training.placement import Placement
from ..training.settings import Plan
from . import screening
from .forecasting import fit_forecast
from .intake import Intake

_MOST_REMEMBERED_ENTRIES = 2**25
# With more pairs than this, those that are held out are enough for a check.
_MOST_REMEMBERED_PAIRS = 5000


@own_settings
class Learner(Intake):
    """Trains the registered ``method``'s estimator.

    Attributes:
        history: The losses of each call of ``train``.
        record: What the last one leaves for its posterior.
    """

    def __init__(
        self,
        prior: object = None,
        estimator: EstimatorSpec | Estimator | str = "nsf",
        device: Device | Placement = "cpu",
        show_progress_bars: bool = True,
        *,
        method: str,
    ) -> None:
        self._placement = device if isinstance(device, Placement) else Placement(device)
        self.device, self._method = self._placement.home, method_named(method)
        given = self._adopt(estimator) if isinstance(estimator, Estimator) else None
        spec = posterior_nn(estimator) if isinstance(estimator, str) else estimator
        spec = spec if given is None else given.recipe
        if not isinstance(spec, EstimatorSpec):
            raise TypeError(
                f"The estimator is a {type(estimator).__name__}; expected a model's name, what "
                "sbitool.posterior_nn returns, or an estimator that train returned."
            )
        super().__init__(self._method, prior, spec, given, self._placement, show_progress_bars)
        if not self._method.prior_power and self._density is None:
            raise ValueError(
                f"{method.upper()} needs a prior with a density, and got none. Pass it, as in "
                f"{method.upper()}(prior), or use SNPE, which can do without."
            )
        self._method.check(spec)
        self.summary: Json = {}
        self.focus: Focus | None = None
        self._state, self._split, self.record = FitState(seed=0), Split(), Record()
        self.history: list[Json] = []
        self._call = TrainOptions()
        self._given_weights = None if given is None else checksum(given.state_dict())[:16]
        self._checkpointed: list[Json] = []  # the data of each call with a checkpoint

    def _adopt(self, estimator: object) -> Estimator:
        if not isinstance(estimator, self._method):
            raise TypeError(
                f"The estimator is a {type(estimator).__name__}; expected one that "
                f"{type(self).__name__}.train returned."
            )
        return copy.deepcopy(estimator).to(self.device)

    def train(self, **options: Any) -> Estimator:
        """Train on the pairs so far, from the weights so far, and return a copy of the estimator.

        Settings left as ``None`` are chosen from the data.

        Keyword Args:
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
        inspect.signature(self.train).bind(**options)
        call = TrainOptions(**options)
        wanted = self._wanted_rows(call.discard_prior_samples)
        if not call.force_first_round_loss:
            self._check_drawn_from(self._density)
        # Drawn even if a checkpoint has one, so that whatever follows draws as it would have.
        seed = draw_seed() if call.seed is None else call.seed
        file = None
        if call.checkpoint is not None:
            settings = self._describe() | call.describe()
            file = Checkpoint(call.checkpoint, self._pairs.describe(), settings)
            file.find(call.seed, call.max_num_epochs, self._checkpointed)
        if (file and file.found) or not self._is_at_limit(call):
            self._train(call, wanted, file.found.seed if file and file.found else seed, file)
        if call.show_train_summary:
            state = self._state
            print(f"Epochs trained: {state.epoch}")
            print(f"Best validation loss: {state.best_loss:.4f} (epoch {state.best_epoch})")
        return self._adopt(self._estimator)

    train.__signature__ = inspect.signature(TrainOptions.__init__).replace(  # type: ignore[attr-defined]
        return_annotation=Estimator
    )

    def _describe(self) -> Json:
        """What the trainer was made with, as JSON for a checkpoint."""

        def module(net: nn.Module) -> str:
            layers = [type(layer).__name__ for layer in net.modules()]
            return f"a module ({_digest([layers, [list(w.shape) for w in net.parameters()]])})"

        return {
            "method": self._method.kind,
            **self.spec.describe(module),
            "the given estimator": self._given_weights,
            "the prior": self.prior and _digest(self.prior.describe()),
        }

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

    def _is_at_limit(self, call: TrainOptions) -> bool:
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

    @one_thread()
    def _train(
        self, call: TrainOptions, wanted: Tensor, seed: int, file: Checkpoint | None
    ) -> None:
        # Each step has its own seed, so that it repeats whichever others a resume leaves out.
        stream = Stream(seed)
        seeds = [stream.seed() for _ in range(6)]
        saved, afresh = file and file.found, self._estimator is None or call.retrain_from_scratch
        with seeded(seeds[0]):
            earlier = Split() if afresh else self._split
            split = self._pairs.split(earlier, call.validation_fraction, wanted)
        with seeded(seeds[1]):
            split = replace(split, held=saved.held) if saved else split
            indices = split.indices(wanted)
        with seeded(seeds[2], self.device):
            # A checkpoint whose network read the entries themselves goes on that way.
            compress = not saved or any("compression." in name for name in saved.state.best)
            estimator = self._starting_point(indices[0], afresh, compress)
            self._place(estimator, call, indices[0])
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
        if saved or not afresh:
            estimator.fit_reach(self._examples(indices[0]))

        with seeded(seeds[5]):
            atomic = call.atoms is not None and bool((self._pairs.origins == Origin.PROPOSAL).any())
            estimator.failures = failures_for(estimator, self.attempts, atomic)
        with seeded(seeds[4], self.device), ExitStack() as stack:
            prior = self._density and as_prior(self._density, estimator.device)
            objective = estimator.objective(self._pairs.origins, prior, call.atoms)
            noise = self._noise(None, estimator.dim)
            training, validation = rows_for_fit(self._pairs, indices, objective.prepare, noise)
            callbacks = list(call.callbacks)
            if file:
                saving = file.saving(estimator, state, seed, call.max_num_epochs, split.held)
                callbacks[:0] = stack.enter_context(saving)
            show = call.show_progress_bars
            remember = partial(self._remember, *indices, call, goes_on, file)
            settings = _fit_settings(call, self._method, len(training), state.epoch)
            with self._taking_over(estimator, state, split, remember):
                fit(
                    estimator,
                    objective.loss,
                    training,
                    validation,
                    replace(settings, local=self.focus is not None),
                    state=state,
                    callbacks=callbacks,
                    show_progress=self.show_progress_bars if show is None else show,
                )
            doubts = {"training": screening.doubt_of_outcome(state)}
            from_prior = (self._pairs.origins[wanted] == Origin.PRIOR).all()
            if self.record.held_out is not None and from_prior:
                doubts["information"] = screening.doubt_of_gain(estimator, self.record.held_out)
        self._forecast(estimator, indices, call, stream.seed())
        self.record.doubts = {about: doubt for about, doubt in doubts.items() if doubt}
        for doubt in self.record.doubts.values():
            warn(doubt, TrainingWarning)

    def refit(self, call: TrainOptions, epochs: int, compressed: set[str]) -> Estimator | None:
        """Train on every row, for the ``epochs`` that held-out pairs chose before.

        They say nothing of a network that has other parts ``compressed``, so that gives ``None``.
        """
        rows = torch.arange(len(self._pairs))
        with seeded(call.seed, self.device):
            estimator = self._starting_point(rows, self._estimator is None)
            if compressed_parts(estimator) != compressed:
                return None
            if self._estimator is not None:
                estimator.fit_reach(self._examples(rows))
            self._place(estimator, call, rows)
            estimator.failures = failures_for(estimator, self.attempts, atomic=False)
            if epochs:
                settings = _fit_settings(call, self._method, len(rows), 0).cut_to(epochs, len(rows))
                noise = self._noise(None, estimator.dim)
                both = rows_for_fit(self._pairs, (rows, rows), estimator.prepare, noise)
                fit(estimator, self._method.batch_loss, *both, settings)
            self._forecast(estimator, (rows, None), call, draw_seed())
        self.record = Record(training_hashes=row_hashes(self._pairs.theta))
        return estimator.to(self.device)

    def _forecast(
        self,
        estimator: Estimator,
        split: tuple[Tensor, Tensor | None],
        call: TrainOptions,
        seed: int,
    ) -> None:
        if self.spec.predict and not (self.focus and self.focus.steering):
            show = self.show_progress_bars and call.show_progress_bars is not False
            how = call, self._placement, seed, show
            estimator.forecasts = (fit_forecast(estimator, self._pairs, split, *how),)

    def _starting_point(self, training: Tensor, afresh: bool, compress: bool = True) -> Estimator:
        if afresh:
            return self._new_estimator(training, compress)
        estimator = self._adopt(self._estimator)
        estimator.reader.admit_lengths(self._examples(training))
        if not any(weight.requires_grad for weight in estimator.parameters()):
            estimator.requires_grad_()  # a posterior's own is frozen
        return estimator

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
            if estimator.device != self.device:
                estimator.to(self.device)
            if self._state is state:
                remember()

    def _examples(self, training: Tensor, more: int = 1) -> Dataset:
        """Enough of these rows to fit a scaling, or ``more`` times as many."""
        entries = self._pairs.take(training[:1]).entries
        return self._pairs.take(training[: scaling_rows(-(-entries // more))])

    def _new_estimator(self, training: Tensor, compress: bool) -> Estimator:
        """Scaled to training rows, so that validation stays a fair test."""
        # Summary statistics are chosen on more rows than the scaling needs.
        more = 4 if self._method.compresses and self.spec.embedding_net is None else 1
        data, layout = self._examples(training, more), Layout({}, {})
        for role, name, field in data.layout.parts():
            # A rare symbol belongs to the alphabet, whichever row has it.
            if self.spec.embedding(role, name) == "symbols":
                field = replace(field, alphabet=self._pairs.alphabet(role, name, MOST_LABELS))
            getattr(layout, role)[name] = field
        data = replace(data, layout=layout)
        estimator = self._method.from_data(
            self.spec, data, self.prior, self._names, self.focus, compress
        )
        steering = self.focus and self.focus.steering
        if (reading := estimator.reader.in_words()) and self.show_progress_bars and not steering:
            say(f"By the choice of held-out pairs, {reading}.")
        return estimator

    def _place(self, estimator: Estimator, call: TrainOptions, training: Tensor) -> None:
        def losses() -> Tensor:
            return estimator.batch_loss(*estimator.prepare(self._pairs.take(training[:16])))

        plan = Plan(_fit_settings(call, self._method, len(training), 0), len(training))
        estimator.to(self._placement.choose(estimator, losses, plan.batch_size))

    def _remember(
        self,
        training: Tensor,
        validation: Tensor,
        call: TrainOptions,
        goes_on: bool,
        file: Checkpoint | None,
    ) -> None:
        self.summary = self._state.summary
        entry = {**self.summary, "num_simulations": len(training) + len(validation)}
        earlier = self.history[:-1] if goes_on else self.history
        self.history = [*(one for one in earlier if one["epochs_trained"]), entry]
        self._checkpointed += [file.data] if file else []
        # Only pairs from the prior can check a posterior that is told nothing about them.
        room = max(200, self._pairs.rows_within(_MOST_REMEMBERED_ENTRIES))
        fair = validation[self._pairs.origins[validation] == Origin.PRIOR]
        used = torch.cat([training, validation]).sort().values
        few = len(used) <= min(room, _MOST_REMEMBERED_PAIRS)
        self._call = call
        self.record = Record(
            held_out=self._pairs.take(fair[: min(MOST_HELD_OUT, room)]) if len(fair) > 1 else None,
            pairs=self._pairs.take(used) if few else None,
            training_hashes=row_hashes(self._pairs.theta[training]),
        )


def compressed_parts(estimator: Estimator) -> set[str]:
    return set(estimator.compression.parts if estimator.compression else ())


def _fit_settings(call: TrainOptions, method: type[Estimator], rows: int, done: int) -> FitSettings:
    """The settings for ``rows`` training rows, of which ``done`` epochs are behind."""
    settings = FitSettings.of(vars(call), method.training_defaults)
    limit = Plan(settings, rows).max_epochs
    if call.max_num_epochs is None and done >= limit:
        # A resume is never stopped by a limit that the user did not set.
        return replace(settings, max_num_epochs=limit * (done // limit + 1))
    return settings


def _digest(value: object) -> str:
    # A prior's tables may round differently on the machine that resumes, so their hash is left out.
    kept = json.loads(json.dumps(value), object_hook=lambda entry: entry | {"sha256": None})
    return hashlib.sha256(json.dumps(kept).encode()).hexdigest()[:12]
