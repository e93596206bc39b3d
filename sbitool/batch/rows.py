"""Simulations and observations as a run holds them, before any network reads them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from .._parts import as_given

Parts = dict[str, Any]  # each an array (n, *event), or a DataFrame if its columns have names


class Form(NamedTuple):
    """One part's shape without the rows, and its columns if it is a table."""

    shape: tuple[int, ...]
    names: Sequence[str] = ()


class Forms(NamedTuple):
    x: Mapping[str, Form]
    context: Mapping[str, Form]


@dataclass
class Rows:
    """Observations, or with ``theta`` simulations. Of a large ``store``, only the checks' rows."""

    x: Parts
    context: Parts = field(default_factory=dict)
    theta: Any = None
    prior: Any = None
    store: Any = None

    def __len__(self) -> int:
        return len(next(iter(self.x.values())))

    def __getitem__(self, rows: slice | np.ndarray) -> Rows:
        def take(part: Any) -> Any:
            return None if part is None else getattr(part, "iloc", part)[rows]

        x, context = ({k: take(v) for k, v in parts.items()} for parts in (self.x, self.context))
        return replace(self, x=x, context=context, theta=take(self.theta))

    def forms(self) -> Forms:
        def of(parts: Parts) -> dict[str, Form]:
            return {k: Form(v.shape[1:], [*getattr(v, "columns", ())]) for k, v in parts.items()}

        return Forms(of(self.x), of(self.context))

    def given(self) -> dict[str, Any]:
        """As the keyword arguments of the Python calls."""
        theta = {} if self.theta is None else {"theta": self.theta}
        return theta | {"x": as_given(self.x), "context": as_given(self.context)}
