"""What every reader returns, and how columns are found by name."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

import numpy as np

from .._messages import listed

# How pandas, R and spreadsheets head a column of row numbers.
INDEX_NAME = re.compile(r"|unnamed: ?\d+|level_\d+|index|idx|id|row|#", re.IGNORECASE)


@dataclass
class Table:
    """Numbers from a file, with what the file says about them."""

    values: np.ndarray  # (rows, *event)
    names: list[str] | None = None  # one per column
    labels: np.ndarray | None = None  # one per row: an index, or the first text column
    skipped: list[str] = field(default_factory=list)  # columns that hold no numbers
    gaps: list[int] = field(default_factory=list)  # rows before which only separators stood


def fold(name: str) -> str:
    """``name`` without the differences that people do not see as such."""
    plain = unicodedata.normalize("NFKC", name).strip().lstrip("'").casefold()
    return re.sub(r"[\s_-]+", "_", plain)


def find_columns(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """The position of each wanted name. An exact match wins over one in another letter case."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    claimed = set(wanted)
    for position, name in enumerate(names):
        exact.setdefault(name, []).append(position)
        if name not in claimed:
            loose.setdefault(fold(name), []).append(position)
    positions = []
    for name in wanted:
        found = exact.get(name) or loose.pop(fold(name), [])
        if not found:
            nearest = get_close_matches(name, [n for n in names if n not in claimed], n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(f"there is no column {name!r}; the columns are {listed(names)}.{hint}")
        if len(found) > 1:
            raise ValueError(
                f"the columns {listed(i + 1 for i in found)} are all named {name!r}. "
                "Give them different names."
            )
        positions.append(found[0])
    return positions
