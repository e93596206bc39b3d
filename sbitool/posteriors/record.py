"""What a posterior remembers of the pairs behind it. None of this goes into its file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

MOST_HELD_OUT = 2000


def row_hashes(theta: Tensor) -> np.ndarray:
    """A 64-bit hash of each row, the same for float32 and float64 that hold the same values."""
    bits = np.ascontiguousarray(theta.detach().cpu().double().numpy()).view(np.uint64)
    hashes = np.zeros(len(bits), np.uint64)
    for column in bits.T:
        hashes = (hashes ^ column) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(29)
    return hashes


@dataclass
class Record:
    """Raw rows, kept on the host at their own precision."""

    held_out: tuple[Tensor, Tensor] | None = None
    held_out_proposal: Any = None
    training_hashes: np.ndarray | None = None
    simulations: tuple[Tensor, Tensor] | None = None
