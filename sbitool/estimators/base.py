"""What every method's estimator has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from .._tensors import as_theta, column_names
from ..priors import Bijection, EmpiricalPrior, as_prior, build_bijection
from ..training.rows import Batch
from .densities import with_sizes
from .encoder import Encoder
from .rows import read_rows, usable_rows
from .spec import OWN_MODULE, EstimatorSpec

_KINDS: dict[str, type[Estimator]] = {}
_EXAMPLES = 512


def scaling_rows(x: Tensor) -> int:
    """How many rows like ``x`` are enough to fit the scaling."""
    return min(20_000, max(50, 2**23 // x[0].numel()))


class Estimator(nn.Module):
    """A network with its scaling, self-contained: its ``state_dict`` carries both.

    Parameters reach the network as unbounded ``u``, through ``bijection``. A subclass builds its
    layers in ``__init__``, and says whether ``log_density`` is a posterior or a likelihood.
    """

    kind: ClassVar[str]
    gives_posterior: ClassVar[bool]
    examples: Tensor

    def __init_subclass__(cls) -> None:
        _KINDS[cls.kind] = cls

    def __init__(
        self,
        spec: EstimatorSpec,
        bijection: Bijection,
        x_shape: tuple[int, ...],
        names: list[str] | None,
        x_names: list[str] | None,
    ) -> None:
        super().__init__()
        self.dim, self.names, self.bijection = bijection.dim, names, bijection
        # A density of x models the entries themselves, however many there are.
        self.encoder = Encoder(spec, x_shape, x_names, automatic=self.kind != "nle")
        self.spec = with_sizes(self.encoder.spec, self.dim)
        self.register_buffer("examples", torch.zeros(_EXAMPLES, self.dim))

    @classmethod
    def from_pairs(
        cls,
        spec: EstimatorSpec,
        theta: Any,
        x: Any,
        prior: Any = None,
        x_names: list[str] | None = None,
    ) -> Self:
        """An untrained estimator on the CPU, with its scaling fitted to these pairs."""
        prior = as_prior(EmpiricalPrior(theta) if prior is None else prior, "cpu")
        names = prior.names if prior.named else None
        theta, rows = as_theta(theta, prior.dim, names).detach().cpu(), read_rows(x, spec)
        if len(theta) != len(rows):
            raise ValueError(f"theta has {len(theta)} rows and x has {len(rows)}; expected pairs.")
        chosen = usable_rows(rows, spec).nonzero()[: scaling_rows(rows), 0]
        theta, rows = theta[chosen], rows[chosen].cpu()
        estimator = cls(spec, prior.bijection(), rows.shape[1:], names, x_names or column_names(x))
        with torch.no_grad():
            u = estimator.unbounded(theta)[0]
            estimator.examples = u[torch.arange(_EXAMPLES) % len(u)]
            estimator.encoder.fit(rows)
            estimator.fit_start(u, rows)
        return estimator.eval()

    @property
    def device(self) -> torch.device:
        return self.examples.device

    def unbounded(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Training parameters as ``u`` and ``log|du/dtheta|``; discrete ones are dequantised."""
        discrete = any(self.bijection.discrete)
        jitter = torch.rand(theta.shape, device=self.device) if discrete else None
        return self.bijection.unconstrain(theta, jitter)

    def fit_start(self, u: Tensor, x: Tensor) -> None:
        """Fit whatever has a closed form, from training rows on the host."""

    def prepare(self, theta: Tensor, x: Tensor) -> Batch:
        """Raw rows, on any device, as the arguments of ``batch_loss``. Nothing here is learned."""
        raise NotImplementedError

    def batch_loss(self, *batch: Tensor) -> Tensor:
        """The training loss, ``(members, n)``."""
        raise NotImplementedError

    def encode(self, x: Tensor) -> Tensor:
        """Checked observations ``(m, *event)`` as the context of ``log_density`` and ``draw``."""
        return self.encoder(self.encoder.prepare(x))

    def log_density(self, u: Tensor, context: Tensor) -> Tensor:
        """``(m, r)`` for ``u (m, r, d)``: the density of ``u``, or else the likelihood at it."""
        raise NotImplementedError

    def draw(self, count: int, context: Tensor) -> Tensor:
        """``(m, count, d)`` draws of ``u``, where the estimator gives a posterior."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "spec": self.spec.describe(),
            "bijection": self.bijection.describe(),
            "x_shape": list(self.encoder.shape),
            "names": self.names,
            "x_names": self.encoder.names,
        }


def build_estimator(description: dict[str, Any], own: nn.Module | None = None) -> Estimator:
    """The estimator that ``describe`` described, ready for ``load_state_dict``."""
    spec = EstimatorSpec(**description["spec"])
    if spec.embedding_net == OWN_MODULE:
        if not isinstance(own, nn.Module):
            raise ValueError(
                "This posterior was trained with your own embedding module, and a file holds only "
                "its weights. Hand a new one back: load(path, embedding_net=YourModule(...))."
            )
        spec = replace(spec, embedding_net=own)
    return _KINDS[description["kind"]](
        spec,
        build_bijection(description["bijection"]),
        tuple(description["x_shape"]),
        description["names"],
        description["x_names"],
    )
