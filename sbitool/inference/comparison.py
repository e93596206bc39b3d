"""Model choice: the posterior probability of each model, from a classifier."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from .._messages import check_count, listed, warn
from .._random import draw_seed, seeded
from .._tensors import Device, resolve_device
from ..estimators import EstimatorSpec, posterior_nn
from ..estimators.base import scaling_rows
from ..estimators.classifier import ModelClassifier, Moments
from ..estimators.encoder import Encoder
from ..estimators.rows import fits, join_rows, read_rows, usable_rows
from ..priors import as_prior
from ..training import TensorRows, fit

if TYPE_CHECKING:
    import pandas

_LEAST_ROWS = 20
_BINS = 10


class Comparison(nn.Module):
    """What ``compare_models`` returns. Print it to see how it did on held-out simulations.

    Attributes:
        names: The models, in the order of the columns of ``probabilities``.
        confusion_matrix: Counts of held-out simulations, by true model and most probable model.
        calibration: For bins of the stated probability: its mean, how often the model was the
            true one, and the count. The first two agree where the probabilities are right.
    """

    def __init__(
        self,
        names: list[str],
        encoder: Encoder,
        classifier: ModelClassifier,
        one_hot: Tensor,
        x: Tensor,
    ) -> None:
        import pandas

        super().__init__()
        self.names, self.encoder, self.classifier = names, encoder, classifier
        stated = classifier.probabilities(x).cpu()
        chosen = nn.functional.one_hot(stated.argmax(1), len(names))
        self.confusion_matrix = pandas.DataFrame(
            (one_hot.long().T @ chosen).numpy(),
            pandas.Index(names, name="true"),
            pandas.Index(names, name="chosen"),
        )
        self.calibration = _calibration(stated.flatten(), one_hot.flatten())
        self.requires_grad_(False).eval()

    def __repr__(self) -> str:
        counts = self.confusion_matrix.to_numpy()
        return (
            f"The most probable model was the true one for {counts.trace() / counts.sum():.1%} of "
            f"{counts.sum()} held-out simulations.\n\n{self.confusion_matrix}\n\n"
            f"{self.calibration.round(3).to_string(index=False)}"
        )

    @property
    def device(self) -> torch.device:
        """Where the classifier computes, and where its results are."""
        return self.classifier.net.weights.device

    def to(self, device: Device) -> Self:  # type: ignore[override]
        """Move the comparison, and return it."""
        return super().to(resolve_device(device))

    def probabilities(self, x: Any) -> Tensor:
        """``(m, models)`` for one observation or ``m``, with equal prior odds."""
        rows = self.encoder.observations(x)
        self.encoder.warn_if_far(rows)
        return self.classifier.probabilities(rows)


def _calibration(stated: Tensor, true: Tensor) -> pandas.DataFrame:
    import pandas

    table = pandas.DataFrame({"stated": stated.numpy(), "observed": true.numpy()})
    bins = table.groupby((stated * _BINS).long().clamp(max=_BINS - 1).numpy())
    return bins.mean().assign(count=bins.size()).reset_index(drop=True)


def compare_models(
    models: Mapping[str, tuple[Any, Any]],
    *,
    budget: int = 10_000,
    embedding_net: nn.Module | str | None = None,
    seed: int | None = None,
    device: Device = "auto",
    show_progress_bars: bool = True,
) -> Comparison:
    """Train a classifier, by cross-entropy, to give each model's posterior probability.

    Args:
        models: ``{name: (simulator, prior)}``. Their outputs must have one shape.
        budget: The simulations in all, shared equally. A tenth is held out for the report.
        embedding_net: As for ``posterior_nn``.
        seed: Decides the result, and leaves the global generators as they were.
        device: Where the classifier trains and lives.
        show_progress_bars: Whether long work reports its progress on standard error.
    """
    _check_models(models)
    share = check_count("budget", budget, least=_LEAST_ROWS * len(models)) // len(models)
    spec, device = posterior_nn(embedding_net=embedding_net), resolve_device(device)
    with seeded(seed, device):
        one_hot, x = _simulate(models, share, spec, show_progress_bars)
        tenth = len(x) // 10
        held_out, *split = torch.randperm(len(x)).split([tenth, tenth, len(x) - 2 * tenth])
        examples = x[split[1][: scaling_rows(x)]]
        encoder = Encoder(spec, x.shape[1:], None)
        encoder.fit(examples)
        readers: list[tuple[Encoder | None, Moments | None]] = [(encoder, None)]
        if embedding_net is None and x.shape[1] > 2 and x.ndim < 4:
            orderless, ordered = Moments(examples, (0,)), Moments(examples, (0, 1))
            readers = [(None, orderless), (None, ordered), (encoder, ordered)]
        candidates = [ModelClassifier(len(models), *pair).to(device) for pair in readers]
        losses = torch.stack([_train(c, one_hot, x, split, show_progress_bars) for c in candidates])
    # The simplest that is within a standard error of the best.
    excess = losses - losses[losses.mean(1).argmin()]
    best = candidates[int((excess.mean(1) <= excess.std(1) / tenth**0.5).int().argmax())]
    return Comparison(list(models), encoder, best, one_hot[held_out], x[held_out])


def _check_models(models: Any) -> None:
    example = "{'a': (simulator, prior), 'b': (simulator, prior)}"
    if not isinstance(models, Mapping):
        raise TypeError(f"models is a {type(models).__name__}; expected a dict such as {example}.")
    if len(models) < 2:
        raise ValueError(f"models has {len(models)} entries; expected at least 2, as in {example}.")
    for name, model in models.items():
        if not (isinstance(model, tuple | list) and len(model) == 2):
            raise TypeError(f"The model {name!r} is {model!r}; expected (simulator, prior).")


def _simulate(
    models: Mapping[str, tuple[Any, Any]], share: int, spec: EstimatorSpec, show: bool
) -> tuple[Tensor, Tensor]:
    """One-hot labels and usable rows, on the host. A few rows of each model are checked first."""
    from ..simulation import simulate
    from ..simulation.simulator import as_simulator

    sources = [(as_simulator(simulator), as_prior(prior)) for simulator, prior in models.values()]
    pilot, parts = min(share, max(32, share // 50)), []
    for count in filter(None, (pilot, share - pilot)):
        for source in sources:
            rows = simulate(*source, count, seed=draw_seed(), show_progress_bars=show)[1]
            parts.append(read_rows(rows, spec).cpu())
        if not all(fits(part, parts[0].shape[1:], spec) for part in parts):
            pairs = zip(models, parts, strict=False)
            shapes = listed(f"{name!r} gives {tuple(part.shape[1:])}" for name, part in pairs)
            raise ValueError(
                f"The models' outputs differ in shape: {shapes}; expected one shape, because each "
                "model must be able to make the same observation."
            )
    labels = torch.cat([torch.full((len(p),), i % len(models)) for i, p in enumerate(parts)])
    x = join_rows(parts)
    usable = usable_rows(x, spec)
    one_hot = nn.functional.one_hot(labels[usable], len(models)).float()
    kept = dict(zip(models, one_hot.sum(0).long().tolist(), strict=True))
    report = listed(f"{count} of {share} for {name!r}" for name, count in kept.items())
    if min(kept.values()) < _LEAST_ROWS:
        raise ValueError(
            f"Too few simulations are finite ({report}); expected at least {_LEAST_ROWS} for each "
            "model. Mend the simulator, or raise the budget."
        )
    if not usable.all():
        warn(
            f"Some simulations hold NaN or inf, which leaves {report}. A model's failures count "
            "against it, because they cannot have made the observation."
        )
    return one_hot, x[usable]


def _train(
    classifier: ModelClassifier, one_hot: Tensor, x: Tensor, split: list[Tensor], show: bool
) -> Tensor:
    """Fit, and return the ensemble's cross-entropy on each validation row."""

    def rows(index: Tensor) -> TensorRows:
        prepared = classifier.prepare(x[index])
        return TensorRows(one_hot[index].to(prepared[0].device), *prepared)

    validation, training = split
    loss = ModelClassifier.cross_entropy
    fit(classifier, loss, rows(training), rows(validation), show_progress=show)
    stated = classifier.probabilities(x[validation]).cpu()
    return -(stated * one_hot[validation]).sum(1).clamp(min=1e-12).log()
