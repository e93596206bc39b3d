"""The description of an estimator, as the user gives it."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from torch import nn

from .._messages import check_choice, check_count, listed

if TYPE_CHECKING:
    from .base import Estimator

MODELS = ("nsf", "maf", "mdn")
Z_SCORES = ("auto", "independent", "structured", "none")
EMBEDDINGS = ("mlp", "cnn", "sequence", "symbols", "set", "none")
OWN_MODULE = "own module"


@dataclass(frozen=True)
class EstimatorSpec:
    """What ``posterior_nn`` returns. Sizes that are ``None`` are chosen from the data."""

    model: str = "nsf"
    hidden_features: int | None = None
    num_transforms: int | None = None
    num_bins: int | None = None
    z_score_theta: str = "auto"
    z_score_x: str = "auto"
    embedding_net: nn.Module | str | None = None
    ensemble: int = 1
    allow_missing: bool = False

    @property
    def free_length(self) -> bool:
        """Whether rows may differ in the length of their first axis."""
        return self.embedding_net in ("sequence", "symbols", "set")

    def __call__(self, theta: Any, x: Any, prior: Any = None) -> Estimator:
        """An untrained estimator on the CPU, scaled to ``theta (n, d)`` and ``x (n, *event)``."""
        from .npe import PosteriorEstimator

        return PosteriorEstimator.from_pairs(self, theta, x, prior)

    def describe(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        own = isinstance(self.embedding_net, nn.Module)
        return {**values, "embedding_net": OWN_MODULE} if own else values


def posterior_nn(
    model: str = "nsf",
    *,
    hidden_features: int | None = None,
    num_transforms: int | None = None,
    num_bins: int | None = None,
    z_score_theta: str | bool | None = "auto",
    z_score_x: str | bool | None = "auto",
    embedding_net: nn.Module | str | None = None,
    ensemble: int = 1,
    allow_missing: bool = False,
) -> EstimatorSpec:
    """Describe a network for ``SNPE(density_estimator=...)`` or ``infer(estimator=...)``.

    Args:
        model: ``"nsf"`` (a neural spline flow), ``"maf"`` (a masked autoregressive flow) or
            ``"mdn"`` (a mixture of Gaussians).
        hidden_features: The width of the hidden layers.
        num_transforms: The number of layers of a flow.
        num_bins: The number of bins of each spline.
        z_score_theta: How theta is scaled once it is unbounded. See ``z_score_x``.
        z_score_x: ``"independent"`` scales each entry by itself, ``"structured"`` all entries
            alike, and ``"none"`` not at all.
        embedding_net: What turns x into features: ``"mlp"``, ``"cnn"``, ``"sequence"``,
            ``"symbols"`` (labels), ``"set"`` or ``"none"``; or a module from scaled
            ``(n, *event)`` to ``(n, features)``, of which a copy is trained. By default, images
            and long traces get ``"cnn"``. Sequences, symbols and sets may differ in length.
        ensemble: The number of networks, which are trained together and then mixed.
        allow_missing: Read NaN in x as "not observed". Training then hides entries by itself,
            so that an observation may have any pattern of gaps.
    """
    if isinstance(embedding_net, str):
        check_choice("embedding_net", embedding_net, EMBEDDINGS)
    elif embedding_net is not None and not isinstance(embedding_net, nn.Module):
        raise TypeError(
            f"embedding_net is {embedding_net!r}; expected a torch.nn.Module, or a name: "
            f"{listed(map(repr, EMBEDDINGS))}."
        )
    if allow_missing not in (True, False):
        raise TypeError(f"allow_missing is {allow_missing!r}; expected True or False.")
    if num_bins is not None and check_count("num_bins", num_bins, least=2) > 256:
        raise ValueError(f"num_bins is {num_bins}; expected at most 256.")
    return EstimatorSpec(
        check_choice("model", model, MODELS),
        _size("hidden_features", hidden_features),
        _size("num_transforms", num_transforms),
        _size("num_bins", num_bins),
        _z_score("z_score_theta", z_score_theta),
        _z_score("z_score_x", z_score_x),
        embedding_net,
        check_count("ensemble", ensemble),
        bool(allow_missing),
    )


def _size(name: str, value: int | None) -> int | None:
    return None if value is None else check_count(name, value)


def _z_score(name: str, value: str | bool | None) -> str:
    if value is None or isinstance(value, bool):
        return "independent" if value else "none"
    return check_choice(name, value, Z_SCORES)
