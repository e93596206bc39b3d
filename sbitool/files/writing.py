"""Draws as CSV that a spreadsheet opens safely."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .cells import is_number

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def csv_line(cells: Iterable[str]) -> str:
    """One line of text cells. Any that a spreadsheet would run or convert gets a leading ``'``."""
    line = io.StringIO()
    csv.writer(line).writerow(
        f"'{cell}" if _FORMULA.match(cell) or is_number(cell) else cell for cell in cells
    )
    return line.getvalue().removesuffix("\r\n") + "\n"


def draws_as_csv(
    names: Sequence[str], draws: Iterable[np.ndarray], numbered: bool
) -> Iterator[str]:
    """The header, then a block of lines for each observation's ``(n, d)`` draws.

    With ``numbered``, a first column counts the observations from 0.
    """
    counter = "observation"
    while counter in names:
        counter += "_"
    yield csv_line([counter, *names] if numbered else names)
    for number, block in enumerate(draws):
        # Enough digits to give back the very same float.
        cell = "%.17g" if block.dtype == np.float64 else "%.9g"
        line = (f"{number}," if numbered else "") + ",".join([cell] * len(names)) + "\n"
        yield (line * len(block)) % tuple(block.ravel().tolist())
