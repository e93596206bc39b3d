"""Draws as CSV that a spreadsheet opens safely."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .cells import is_number

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def draws_as_csv(
    names: Sequence[str], draws: Iterable[np.ndarray], numbered: bool
) -> Iterator[str]:
    """The header, then lines for each observation's ``(n, d)`` draws, ``numbered`` from 0."""
    counter, header = "observation", io.StringIO()
    while counter in names:
        counter += "_"
    # A name that a spreadsheet would run or convert gets a leading apostrophe.
    safe = [f"'{name}" if _FORMULA.match(name) or is_number(name) else name for name in names]
    csv.writer(header).writerow([counter, *safe] if numbered else safe)
    yield header.getvalue().removesuffix("\r\n") + "\n"
    for number, block in enumerate(draws):
        cell = "%.17g" if block.dtype == np.float64 else "%.9g"  # gives back the very same float
        line = (f"{number}," if numbered else "") + ",".join([cell] * len(names)) + "\n"
        yield (line * len(block)) % tuple(block.ravel().tolist())
