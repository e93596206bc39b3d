"""From observations as users give them to the features that a network reads."""

from __future__ import annotations

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from .._messages import listed, warn
from .._tensors import as_tensor, column_names
from ..nets.scaling import Scaler
from .spec import EstimatorSpec


def read_rows(x: Any, spec: EstimatorSpec, names: list[str] | None = None) -> Tensor:
    """Simulations as ``(n, *event)``, in their own dtype and on their own device."""
    rows = as_tensor(x, "x", names).detach()
    if rows.ndim == 0 or 0 in rows.shape[1:]:
        raise ValueError(f"x has shape {tuple(rows.shape)}; expected (n, *event), with entries.")
    return rows[:, None] if rows.ndim == 1 else rows


def check_like(x: Tensor, shape: tuple[int, ...], spec: EstimatorSpec) -> None:
    """Refuse rows that cannot join earlier ones of this ``shape``."""
    if x.shape[1:] != shape:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (n, {listed(shape)}), as before.")


def join_rows(parts: list[Tensor]) -> Tensor:
    """Rows that were appended apart, as one tensor."""
    devices = {part.device for part in parts}
    return torch.cat(parts if len(devices) == 1 else [part.cpu() for part in parts])


def usable_rows(x: Tensor, spec: EstimatorSpec) -> Tensor:
    """Which rows are no failed simulation, as a mask on the host."""
    if not x.is_floating_point():
        return torch.ones(len(x), dtype=torch.bool)
    blocks = x.flatten(1).split(max(1, 2**22 // math.prod(x.shape[1:])))
    return torch.cat([block.isfinite().all(1) for block in blocks]).cpu()


class Encoder(nn.Module):
    """``prepare`` scales rows and learns nothing; calling the module then embeds them."""

    def __init__(self, spec: EstimatorSpec, shape: tuple[int, ...], names: list[str] | None):
        super().__init__()
        self.shape, self.names = tuple(shape), names
        self.embedding = copy.deepcopy(spec.embedding_net)
        mode = spec.z_score_x
        if mode == "auto":
            mode = "structured" if self.embedding and len(shape) > 1 else "independent"
        self.scaler = Scaler(self.shape if mode == "independent" else ())
        self.scaled = mode != "none"
        self.size = math.prod(shape) if self.embedding is None else self._embedded_size()

    def _embedded_size(self) -> int:
        assert self.embedding is not None
        self.embedding.cpu().float().eval()
        try:
            with torch.no_grad():
                out = self.embedding(torch.zeros(2, *self.shape))
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"embedding_net failed on a batch of shape {(2, *self.shape)}: {error}"
            ) from error
        if not isinstance(out, Tensor) or out.shape[:1] != (2,):
            given = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise ValueError(f"embedding_net returned {given} for 2 rows; expected (2, features).")
        return out[0].numel()

    @property
    def is_plain(self) -> bool:
        """Whether the prepared rows are the features themselves."""
        return self.embedding is None

    def fit(self, x: Tensor) -> None:
        """Set the scaling from training rows on the host."""
        constant = self.scaler.fit(x, logs=bool(self.scaler.shape)) if self.scaled else []
        if constant:
            labels = [self.names[i] if self.names else i for i in constant]
            which = f"column {listed(labels)}" if self.scaler.shape else "every column"
            warn(
                f"x is constant in {which}. Such a column is only centred, and says nothing "
                "about the parameters."
            )

    def prepare(self, x: Tensor) -> Tensor:
        rows = self.scaler(x) if self.scaled else x.float().to(self.scaler.low.device)
        return rows.flatten(1) if self.is_plain else rows

    def forward(self, prepared: Tensor) -> Tensor:
        if self.embedding is None:
            return prepared
        return self.embedding(prepared).reshape(len(prepared), -1)

    def observations(self, x: Any, single: bool = False) -> Tensor:
        """The user's observations, checked, as ``(m, *event)`` on their own device."""
        labels = column_names(x)
        known = self.names is not None and labels is not None
        rows = as_tensor(x, "The observation x", self.names if known else None).detach()
        given = tuple(rows.shape)
        if given == self.shape or (self.shape == (1,) and rows.ndim < 2):
            rows = rows.reshape(-1, *self.shape)
        if rows.shape[1:] != self.shape or len(rows) == 0:
            raise ValueError(
                f"The observation x has shape {given}; expected {self.shape}, as in training, "
                f"or (m, {listed(self.shape)}) for m observations."
            )
        if single and len(rows) > 1:
            raise ValueError(
                f"x has shape {given}, which is {len(rows)} observations of shape {self.shape}; "
                "expected one. For several, use sample_batched, log_prob_batched or map_batched."
            )
        broken = ~rows.flatten(1).isfinite().all(1).cpu()
        if broken.any():
            raise ValueError(
                f"The observation x is not finite: it has NaN or inf in row {_rows(broken)}. "
                "Correct those entries."
            )
        return rows

    def warn_if_far(self, x: Tensor) -> None:
        far = self.scaler.far(x).flatten(1).cpu()
        if far.any():
            entries = far.any(0).nonzero()[:, 0].tolist()
            columns = listed(self.names[i] if self.names else i for i in entries)
            warn(
                f"The observation is far outside the simulations in row {_rows(far.any(1))} "
                f"(column {columns}), so its posterior is a guess. Check its units, the prior "
                "and the simulator."
            )


def _rows(mask: Tensor) -> str:
    return listed(mask.nonzero()[:, 0].tolist())
