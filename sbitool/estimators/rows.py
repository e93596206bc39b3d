"""Simulations as one tensor. Sequences of unequal length are padded at the end with NaN."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._messages import listed
from .._tensors import as_tensor, has_float64
from .spec import EstimatorSpec


def read_rows(x: Any, spec: EstimatorSpec, names: list[str] | None = None) -> Tensor:
    """Simulations as ``(n, *event)``, in their own dtype and on their own device."""
    rows = read_sequences(x, spec, "x") if is_ragged(x) else as_tensor(x, "x", names).detach()
    if rows.ndim == 0 or 0 in rows.shape[1:]:
        raise ValueError(
            f"x has shape {tuple(rows.shape)}, so its rows are empty; expected (n, *event), "
            "with entries."
        )
    return rows[:, None] if rows.ndim == 1 else rows


def is_ragged(x: Any) -> bool:
    """Whether ``x`` is a list, or an array of objects, whose rows differ in length."""
    if not isinstance(x, list | tuple) and (getattr(x, "dtype", None) != np.dtype(object)):
        return False
    if getattr(x, "ndim", 1) != 1:
        return False
    sized = (isinstance(row, list | tuple) or getattr(row, "ndim", 0) > 0 for row in x)
    # NumPy cannot stack an array of arrays, even if they are of one length.
    return all(sized) and len({len(row) for row in x}) > isinstance(x, list | tuple)


def read_sequences(x: Any, spec: EstimatorSpec, what: str) -> Tensor:
    """The rows of a ragged ``x``, padded."""
    lengths = [len(row) for row in x]
    if not spec.free_length and min(lengths) < max(lengths):
        raise ValueError(
            f"{what} has rows of unequal length, from {min(lengths)} to {max(lengths)}; expected "
            "one shape for all. For those, train with posterior_nn(embedding_net=...) set to "
            "'sequence', 'symbols' or 'set'."
        )
    if 0 in lengths:
        raise ValueError(
            f"Row {lengths.index(0)} of {what} is an empty sequence; expected at least one step. "
            "If that is a possible outcome, give it a step that stands for 'nothing'."
        )
    rows = [as_tensor(row, what).detach()[None] for row in x]
    if len(steps := {tuple(row.shape[2:]) for row in rows}) > 1:
        raise ValueError(
            f"The rows of {what} have steps of the shapes {listed(sorted(steps))}; expected rows "
            "that differ only in their first axis, the length."
        )
    return join_rows(rows)


def check_like(x: Tensor, shape: tuple[int, ...], spec: EstimatorSpec) -> None:
    """Refuse rows that cannot join earlier ones of this ``shape``."""
    if not fits(x, shape, spec):
        expected = event_text(shape, spec)
        raise ValueError(f"x has shape {tuple(x.shape)}; expected (n, {expected}), as before.")


def fits(x: Tensor, shape: tuple[int, ...], spec: EstimatorSpec) -> bool:
    fixed = int(spec.free_length)
    return x.ndim == 1 + len(shape) and x.shape[1 + fixed :] == shape[fixed:]


def event_text(shape: tuple[int, ...], spec: EstimatorSpec) -> str:
    return listed(["length", *shape[1:]] if spec.free_length else shape)


def join_rows(parts: list[Tensor]) -> Tensor:
    """Rows that were appended apart, as one tensor that holds every value exactly."""
    if len({part.device for part in parts}) > 1:
        parts = [part.cpu() for part in parts]
    if len({(part.shape[1:], part.dtype) for part in parts}) == 1:
        return torch.cat(parts)
    device, dtype = parts[0].device, torch.float32
    if not all(map(_fits_float32, parts)):
        device, dtype = device if has_float64(device) else torch.device("cpu"), torch.float64
    shape = sum(map(len, parts)), max(part.shape[1] for part in parts), *parts[0].shape[2:]
    joined = torch.full(shape, math.nan, dtype=dtype, device=device)
    for place, part in zip(joined.split([len(part) for part in parts]), parts, strict=True):
        place[:, : part.shape[1]] = part.to(device)
    return joined


def _fits_float32(x: Tensor) -> bool:
    if x.dtype in (torch.int32, torch.int64):
        return bool(x.abs().max() <= 2**24)
    return x.dtype != torch.float64


def usable_rows(x: Tensor, spec: EstimatorSpec) -> Tensor:
    """Which rows are no failed simulation, as a mask on the host."""
    if not x.is_floating_point():
        return torch.ones(len(x), dtype=torch.bool)
    blocks = x.split(max(1, 2**22 // math.prod(x.shape[1:])))
    return torch.cat([_usable(block, spec) for block in blocks]).cpu()


def _usable(x: Tensor, spec: EstimatorSpec) -> Tensor:
    finite = x.isfinite()
    if spec.allow_missing:
        return finite.flatten(1).any(1) & ~x.isinf().flatten(1).any(1)
    if not spec.free_length:
        return finite.flatten(1).all(1)
    steps = (len(x), x.shape[1], math.prod(x.shape[2:]))
    whole, padding = finite.reshape(steps).all(2), x.isnan().reshape(steps).all(2)
    return whole[:, 0] & torch.where(padding.cumsum(1) > 0, padding, whole).all(1)
