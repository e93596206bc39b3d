"""Fixed maps that bring data to unit scale, whatever its units, skew or outliers."""

from __future__ import annotations

import math
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from .._tensors import Constant, has_float64

_LINEAR_RANGE = 3.0
_WIDEST = 20.0  # times the middle fifth's range; a normal's sd is 2, and a Cauchy's scale 6
_BLOCK = 2**18
_MOST_SHARED = 2**21


class Scaler(nn.Module):
    """Takes logs of skewed positive entries, centres, scales, and squashes the tails.

    The constants have shape ``shape``, and broadcast against a row: ``()`` shares one set
    between all entries. Shared constants are a mean and an sd, and only outliers are squashed,
    so a trace keeps its form. NaN stays NaN. A new scaler is the identity.
    """

    low: Tensor
    high: Tensor
    reach: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.knee = Constant(torch.zeros(shape))
        self.centre = Constant(torch.zeros(shape))
        self.scale = Constant(torch.ones(shape))
        self.register_buffer("low", torch.full(shape, -math.inf))
        self.register_buffer("high", torch.full(shape, math.inf))
        self.register_buffer("reach", torch.tensor(_LINEAR_RANGE))
        self._logs: bool | None = None

    def fit(self, x: Tensor, logs: bool = True) -> list[int]:
        """Set the constants from rows on the host, and return the entries that are constant."""
        varying = [axis - len(self.shape) for axis, side in enumerate(self.shape) if side > 1]
        shared = math.prod(self.shape) < math.prod(x.shape[1:])
        x = x[: max(50, _MOST_SHARED // x[0].numel())] if shared else x
        x = x.movedim(varying, list(range(-len(varying), 0)))
        rows = x.double().numpy().reshape(-1, math.prod(self.shape))
        rows = np.where(np.isfinite(rows), rows, np.nan)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore", RuntimeWarning)  # entries that were never observed
            knee = _knees(rows) if logs else np.zeros(rows.shape[1])
            if shared and knee.any():
                # A logarithm bends a trace's form, which only decades of range are worth.
                knee = np.where(_quantiles(rows, [0.99])[0] > 300 * knee, knee, 0.0)
            if knee.any():
                rows = np.where(knee > 0, np.arcsinh(rows / np.where(knee > 0, knee, 1)), rows)
            levels = [0, 0.05, 0.4, 0.5, 0.6, 0.95, 1]
            least, low, below, centre, above, high, most = _quantiles(rows, levels)
            # Sparse entries have no quantile range.
            scale = np.where(high > low, (high - low) / 3.29, (most - least) / 2)
            # Where many rows explode, the others would be scaled to nothing.
            scale = np.where(above > below, np.minimum(scale, _WIDEST * (above - below)), scale)
            if shared:
                centre, scale, reach = _shared_moments(rows)
                self.reach = torch.tensor(reach, dtype=torch.float32)
        constant = ~(scale > 0)
        centre, scale = np.nan_to_num(centre), np.where(constant, 1.0, scale)
        self.knee, self.centre, self.scale = (
            Constant(values.reshape(self.shape)) for values in (knee, centre, scale)
        )
        self.low, self.high = (
            torch.from_numpy((edge - centre) / scale).float().reshape(self.shape)
            for edge in (least, most)
        )
        self._logs = None
        return np.flatnonzero(constant).tolist()

    def forward(self, x: Tensor) -> Tensor:
        """Scaled float32 rows on this module's device, from rows of any dtype and device."""
        scaled = self.standardised(x).clamp_(-1e4, 1e4)
        inner = scaled.clamp(-self.reach, self.reach)
        excess = scaled - inner
        return torch.addcmul(inner, excess.abs().log1p_(), excess.sign())

    def inverse(self, scaled: Tensor, within: Tensor | None = None) -> Tensor:
        """Raw rows in float64 on the host. The entries ``within`` keep to the fitted range."""
        plain = unsquashed(scaled.cpu().double(), float(self.reach))
        if within is not None:
            plain = torch.where(within, plain.clamp(self.low.cpu(), self.high.cpu()), plain)
        rows, knee = plain * self.scale.exact() + self.centre.exact(), self.knee.exact()
        return torch.where(knee > 0, knee * rows.sinh(), rows)

    def standardised(self, x: Tensor) -> Tensor:
        """As ``forward``, but with the tails as they are."""
        # Centring in float64 keeps a Julian date's spread, and makes every dtype agree.
        dtype = torch.float64 if has_float64(x.device) else torch.float32
        if self._logs is None:
            self._logs = bool(self.knee.exact().any())
        like = x.new_empty(0, dtype=dtype)
        knee, centre, scale = (c.like(like) for c in (self.knee, self.centre, self.scale))
        parts = []
        for block in x.split(max(1, _BLOCK // math.prod(x.shape[1:])) if x.is_cpu else len(x) + 1):
            block = block.to(dtype)
            if self._logs:
                block = torch.where(knee > 0, (block / knee.where(knee > 0, 1.0)).asinh(), block)
            parts.append((block - centre).div_(scale).float())
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(self.low.device)

    def _load_from_state_dict(self, *args: object) -> None:  # type: ignore[override]
        self._logs = None
        super()._load_from_state_dict(*args)


def unsquashed(scaled: Tensor, reach: float = _LINEAR_RANGE) -> Tensor:
    excess = scaled - scaled.clamp(-reach, reach)
    return scaled - excess + excess.abs().expm1() * excess.sign()


def _quantiles(rows: np.ndarray, levels: list[float]) -> np.ndarray:
    """Column quantiles that skip NaN; ``np.nanquantile`` loops over the columns in Python."""
    last = np.maximum(np.isfinite(rows).sum(0) - 1, 0)
    index = np.rint(np.multiply.outer(levels, last)).astype(int)
    columns = torch.from_numpy(rows).T.clone(memory_format=torch.contiguous_format).numpy()
    columns.sort()
    return np.take_along_axis(columns.T, index, 0)


def _shared_moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Each column's mean and sd without its gross outliers, and how many sds the rest reach."""
    low, high = _quantiles(rows, [0.001, 0.999])
    span = np.where(high > low, 2 * (high - low), np.inf)
    rows = np.where((rows >= low - span) & (rows <= high + span), rows, np.nan)
    # Taken from one of the values, a constant column has an sd of exactly 0.
    mean, sd = low + np.nanmean(rows - low, 0), np.nanstd(rows - low, 0)
    reach = np.nan_to_num(np.nanmax(abs(rows - mean), 0) / sd, posinf=0).max()
    return mean, sd, max(_LINEAR_RANGE, 1.5 * float(reach))


def _knees(rows: np.ndarray) -> np.ndarray:
    """For each column, the size above which it is read on a log scale, or 0 for never.

    ``asinh(x / knee)`` is that logarithm, and still takes a zero or a stray negative value.
    """
    bottom, low, middle, high = _quantiles(rows, [0.02, 0.05, 0.5, 0.95])
    knee = _quantiles(np.where(rows > 0, rows, np.nan), [0.02])[0]

    def skew(low: np.ndarray, middle: np.ndarray, high: np.ndarray) -> np.ndarray:
        return (high + low - 2 * middle) / (high - low)

    plain = skew(low, middle, high)
    logged = skew(*(np.arcsinh(value / knee) for value in (low, middle, high)))
    return np.where((bottom >= 0) & (plain > 0.2) & (abs(logged) < plain - 0.1), knee, 0.0)
