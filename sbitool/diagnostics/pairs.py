"""Pairs and observations, made ready for any posterior that has ``sample_batched``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._messages import warn
from .._random import draw_seed
from .._tensors import as_floats, as_tensor, as_theta, column_names, to_device
from ..estimators.encoder import Encoder
from ..estimators.rows import is_ragged
from ..priors import as_prior

# One tensor, or a list of tensors where the rows differ in length.
Data = Tensor | list[Tensor]


@dataclass
class Pairs:
    """Parameters with the data simulated from them, and the proposal that they came from."""

    theta: Tensor
    x: Data
    names: list[str]
    x_names: list[str] | None = None
    proposal: Any = None
    prior: Any = None  # needed, and set, only beside a proposal
    seen_in_training: int = 0
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.theta)

    def take(self, rows: Tensor | slice) -> Pairs:
        return replace(self, theta=self.theta[rows], x=take(self.x, rows))


def take(x: Data, rows: Tensor | slice) -> Data:
    """Some rows of ``x``, by a slice or by indices on the host."""
    if isinstance(x, list) and isinstance(rows, Tensor):
        return [x[row] for row in rows.tolist()]
    return x[rows]


def prepare_pairs(posterior: Any, theta: Any, x: Any, proposal: Any = None) -> Pairs:
    """Validate the pairs (by default the posterior's validation pairs) and drop failed rows."""
    if not callable(getattr(posterior, "sample_batched", None)):
        raise TypeError(
            f"The posterior is a {type(posterior).__name__}; expected an object with "
            "sample_batched(sample_shape, x), such as what build_posterior() returns."
        )
    if (theta is None) != (x is None):
        raise ValueError(
            "Only one of theta and x was given; expected both, or neither to use the validation "
            "pairs. An observation is passed as observed=."
        )
    notes, stored = [], theta is None
    if stored:
        if getattr(posterior, "held_out", None) is None:
            raise ValueError(
                "This posterior keeps no validation pairs (a saved file never does). "
                "Pass theta and x: pairs that training never saw."
            )
        theta, x = posterior.held_out
        proposal = getattr(posterior, "held_out_proposal", None) if proposal is None else proposal
        notes.append(
            "These are the validation pairs, which early stopping saw, so the verdict may be "
            "slightly kind. Pass fresh pairs for a stricter one."
        )
    names = getattr(posterior, "names", getattr(getattr(posterior, "prior", None), "names", None))
    names = column_names(theta) if names is None else list(names)
    x_names = getattr(posterior, "x_names", None) or column_names(x)
    pairs = _as_pairs(posterior, theta, x, names, x_names)
    usable = _usable_rows(posterior, pairs.x) & pairs.theta.isfinite().all(1).cpu()
    if not usable.any():
        raise ValueError(f"None of the {len(pairs)} pairs is finite; expected usable simulations.")
    if not usable.all():
        notes.append(f"Dropped {int((~usable).sum())} of {len(pairs)} pairs: NaN or infinite.")
        warn(notes[-1])
        pairs = pairs.take(usable.nonzero()[:, 0])
    seen = 0 if stored else _count_training_rows(posterior, pairs.theta)
    if seen:
        notes.append(
            f"{seen} of these {len(pairs)} pairs trained the posterior, which flatters it. "
            "Check on pairs that training never saw."
        )
        warn(notes[-1])
    prior = None if proposal is None else _prior_of(posterior)
    proposal = proposal if stored or proposal is None else _as_density(proposal)
    return replace(pairs, proposal=proposal, prior=prior, seen_in_training=seen, notes=notes)


def _as_pairs(
    posterior: Any, theta: Any, x: Any, names: list[str] | None, x_names: list[str] | None
) -> Pairs:
    named = names and names != _default_names(len(names))
    theta = as_theta(theta, len(names) if names else None, names if named else None).detach()
    x = _as_data(posterior, x, "x", x_names)
    if isinstance(x, Tensor) and x.ndim < 2:
        x = x.reshape(-1, 1)
    if len(x) != len(theta) or not len(theta):
        raise ValueError(
            f"theta has {len(theta)} rows and x has {len(x)}; expected one x for each theta, "
            "and at least one pair."
        )
    return Pairs(theta, x, names or _default_names(theta.shape[1]), x_names)


def _default_names(dim: int) -> list[str]:
    return [f"theta_{index}" for index in range(dim)]


def _as_data(posterior: Any, value: Any, what: str, names: list[str] | None) -> Data:
    if is_ragged(value):
        return [as_tensor(row, what).detach() for row in value]
    x = as_tensor(value, what, names).detach()
    if _encoder_of(posterior):
        return x
    # Other toolkits convert nothing: they want float32, on their own device.
    if x.dtype == torch.float64 and not isinstance(value, Tensor):
        rows = torch.atleast_1d(x)
        rounding = (rows.float() - rows).nan_to_num().abs().sum()
        spread = (rows - rows[:1]).nan_to_num().abs().sum()
        x = x if 0 < 1e-4 * spread < rounding else x.float()
    device = getattr(posterior, "device", None)
    return x if device is None else to_device(x, torch.device(device))


def prepare_observed(posterior: Any, observed: Any, pairs: Pairs) -> Data:
    """One observation or many, as rows like those of ``pairs.x``."""
    if encoder := _encoder_of(posterior):
        return encoder.observations(observed)
    rows = _as_data(posterior, observed, "observed", pairs.x_names)
    event = tuple(pairs.x[0].shape)
    if isinstance(rows, Tensor):
        given = tuple(rows.shape)
        one_number = event == (1,) and isinstance(pairs.x, Tensor)
        if one_number and rows.ndim < 2:
            rows = rows.reshape(-1, *event)
        elif rows.ndim == len(event):
            rows = rows[None]
        fixed = 1 if has_free_length(posterior, pairs.x) else 0
        if rows.ndim != len(event) + 1 or rows.shape[1 + fixed :] != event[fixed:] or not len(rows):
            raise ValueError(
                f"observed has shape {given}; expected {event}, as each simulation has, "
                "or several such rows."
            )
        if isinstance(pairs.x, Tensor):
            rows = rows.to(pairs.x.dtype) if pairs.x.is_floating_point() else rows
    unusable = (~_usable_rows(posterior, rows)).nonzero()
    if len(unusable):
        raise ValueError(
            f"Row {int(unusable[0])} of observed has NaN or infinite entries; expected finite "
            "numbers, as this posterior takes no missing entries."
        )
    return rows


def has_free_length(posterior: Any, x: Data) -> bool:
    """Whether rows may differ in length, as sets and sequences do."""
    encoder = _encoder_of(posterior)
    return encoder.spec.free_length if encoder else isinstance(x, list)


def _encoder_of(posterior: Any) -> Encoder | None:
    """What reads x for one of this package's posteriors."""
    encoder = getattr(getattr(posterior, "estimator", None), "encoder", None)
    return encoder if isinstance(encoder, Encoder) else None


def _usable_rows(posterior: Any, x: Data) -> Tensor:
    """A mask on the host. Rows with some NaN count only if the posterior takes those."""
    blocks = [row[None] for row in x] if isinstance(x, list) else x.split(256)
    flat = (block.reshape(len(block), -1) for block in blocks)
    flags = [[f.isfinite().all(1), f.isfinite().any(1) & ~f.isinf().any(1)] for f in flat]
    whole, partial = torch.cat([torch.stack(pair) for pair in flags], dim=1).cpu()
    with_gaps = (partial & ~whole).nonzero()[:1, 0]
    if not len(with_gaps):
        return whole
    try:
        takes_gaps = draw(posterior, take(x, with_gaps), 2).isfinite().all()
    except (ValueError, AssertionError, RuntimeError):
        return whole
    return partial if takes_gaps else whole


def _count_training_rows(posterior: Any, theta: Tensor) -> int:
    # Where parameters repeat, as discrete ones do, a match says nothing about the pair.
    if not hasattr(posterior, "trained_on") or len(theta.cpu().unique(dim=0)) < 0.95 * len(theta):
        return 0
    return int(posterior.trained_on(theta).sum())


def _prior_of(posterior: Any) -> Any:
    prior = getattr(posterior, "prior", None)
    prior = None if prior is None else _as_density(prior)
    if prior is None or not prior.has_density:
        raise ValueError(
            "Pairs from a proposal are weighted by proposal over prior, but this posterior has no "
            "prior density. Give it a prior, or check on pairs from the prior."
        )
    return prior


def _as_density(value: Any) -> Any:
    is_proposal = getattr(value, "is_proposal", False) or hasattr(value, "sample_batched")
    return value if is_proposal else as_prior(value)


def samples_slowly(posterior: Any) -> bool:
    """Whether each draw costs many passes of a network or of a likelihood."""
    made = posterior.describe() if hasattr(posterior, "describe") else {}
    words = f"{type(posterior).__name__} {getattr(posterior, 'sample_with', '')}".lower()
    target = getattr(posterior, "target", None)
    return (
        made.get("sampler", "direct") != "direct"
        or any(getattr(target, part, None) is not None for part in ("log_likelihood", "blend"))
        or made.get("method") == "fmpe"
        or any(word in words for word in ("mcmc", "importance", "rejection", "vectorfield"))
    )


def call_with(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call ``method`` with those of ``options`` that it names."""
    known = inspect.signature(method).parameters
    return method(*arguments, **{key: value for key, value in options.items() if key in known})


def draw(posterior: Any, x: Data, count: int) -> Tensor:
    """``count`` draws for each row of ``x``, as floats of shape ``(count, m, d)``."""
    # A posterior with a generator of its own follows our seed only if it is handed one.
    options = {"seed": draw_seed() % 2**31, "show_progress_bars": False}
    draws = call_with(posterior.sample_batched, torch.Size([count]), x, **options)
    draws = as_floats(as_tensor(draws, "The result of sample_batched").detach())
    if draws.ndim not in (2, 3) or draws.shape[:2] != (count, len(x)):
        raise ValueError(
            f"sample_batched(({count},), x) returned shape {tuple(draws.shape)} for {len(x)} "
            f"observations; expected ({count}, {len(x)}, d)."
        )
    return draws.reshape(count, len(x), -1)
