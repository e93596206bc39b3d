"""The arguments of one ``train``: checked without any data, and described for a checkpoint."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import nn

from .._messages import check_count
from ..estimators import Estimator, EstimatorSpec
from ..priors import BasePrior
from ..training import FitSettings
from ..training.fit import Callback
from ..training.settings import Plan, check_positive

_DECISIVE = (
    "training_batch_size",
    "learning_rate",
    "validation_fraction",
    "stop_after_epochs",
    "clip_max_norm",
    "num_atoms",
    "force_first_round_loss",
    "discard_prior_samples",
    "retrain_from_scratch",
)


@dataclass
class Arguments:
    """See ``Trainer.train``."""

    training_batch_size: int | None
    learning_rate: float | None
    validation_fraction: float | None
    stop_after_epochs: int | None
    max_num_epochs: int | None
    clip_max_norm: float | None
    num_atoms: int
    show_train_summary: bool
    resume_training: bool
    force_first_round_loss: bool
    discard_prior_samples: bool
    retrain_from_scratch: bool
    seed: int | None
    checkpoint: str | os.PathLike[str] | None
    callbacks: Sequence[Callback]
    show_progress_bars: bool | None

    def __post_init__(self) -> None:
        self.max_num_epochs = self._given().max_num_epochs
        self.num_atoms = check_count("num_atoms", self.num_atoms, least=2)
        if self.seed is not None:
            self.seed = check_count("seed", self.seed, least=0)
        if (fraction := self.validation_fraction) is not None:
            check_positive("validation_fraction", fraction)
            if fraction >= 1:
                raise ValueError(f"validation_fraction is {fraction}; expected less than 1.")
        for field in fields(self):
            value = getattr(self, field.name)
            if str(field.type).startswith("bool") and value not in (True, False, None):
                raise TypeError(f"{field.name} is {value!r}; expected True or False.")
        if self.resume_training and self.retrain_from_scratch:
            raise ValueError("resume_training and retrain_from_scratch contradict: pass only one.")
        if not isinstance(self.checkpoint, str | os.PathLike | None) or self.checkpoint == "":
            raise TypeError(f"checkpoint is {self.checkpoint!r}; expected the path of a file.")
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise TypeError("callbacks must be a list of functions of (epoch, summary).")

    @property
    def atoms(self) -> int | None:
        """The number of atoms, or ``None`` for the plain loss."""
        return None if self.force_first_round_loss else self.num_atoms

    def _given(self) -> FitSettings:
        names = (field.name for field in fields(FitSettings))
        return FitSettings(**{name: getattr(self, name) for name in names if hasattr(self, name)})

    def fit_settings(self, defaults: Mapping[str, Any], rows: int, done: int) -> FitSettings:
        """The settings for ``rows`` training rows, of which ``done`` epochs are behind."""
        given = self._given()
        unset = {name: value for name, value in defaults.items() if getattr(given, name) is None}
        settings = replace(given, **unset)
        limit = Plan(settings, rows).max_epochs
        if self.max_num_epochs is None and done >= limit:
            # A resume is never stopped by a limit that the user did not set.
            return replace(settings, max_num_epochs=limit * (done // limit + 1))
        return settings

    def describe(self) -> dict[str, Any]:
        """Whatever decides the result, besides the seed and the epoch limit, as JSON."""
        values = {name: getattr(self, name) for name in _DECISIVE}
        return {
            name: value if isinstance(value, int | None) else float(value)
            for name, value in values.items()
        }


def describe_model(
    estimator: type[Estimator], spec: EstimatorSpec, prior: BasePrior | None, start: str | None
) -> dict[str, Any]:
    """What a trainer was made with, as JSON. ``start`` stands for a given estimator's weights."""
    described = {"method": estimator.kind, **spec.describe(), "the given estimator": start}
    if isinstance(spec.embedding_net, nn.Module):
        layers = [type(layer).__name__ for layer in spec.embedding_net.modules()]
        shapes = [list(weight.shape) for weight in spec.embedding_net.parameters()]
        described["embedding_net"] = f"a module ({_digest([layers, shapes])})"
    return described | {"the prior": prior and _digest(prior.describe())}


def _digest(value: Any) -> str:
    # A prior's tables may round differently on the machine that resumes, so their hash is left out.
    kept = json.loads(json.dumps(value), object_hook=lambda entry: entry | {"sha256": None})
    return hashlib.sha256(json.dumps(kept).encode()).hexdigest()[:12]
