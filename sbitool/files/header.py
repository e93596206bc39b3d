"""Which of the lines above a text table's numbers names its columns."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .._messages import listed
from .cells import UNIT, Row, is_number
from .table import INDEX_NAME, fold


def find_header(
    rows: list[Row], start: int, columns: list[int], wanted: Sequence[str], size: int | None
) -> tuple[list[str] | None, int]:
    """The column names, and the position of the first row of numbers.

    ``rows[start]`` is the first row that looks like numbers, and ``columns`` are those with any.
    """
    first, below = rows[start].cells, rows[start + 1 :]
    order = [fold(name) for name in wanted]
    candidates = []
    for position, row in enumerate(rows[:start]):
        if (names := _as_header(row, rows[start:], columns)) is not None:
            known = len({fold(name) for name in names} & set(order))
            distinct = len(set(names)) == len(names)  # unlike most rows of units
            candidates.append((known, not row.comment, distinct, position, names))
    known, plain, _, position, header = max(candidates, default=(0, False, False, -1, None))
    if not plain and below and _heads_an_index(first, below):
        return first, start + 1
    if not known:
        _refuse_misfit_header(rows[:start], len(first), order)
    one_observation = len(first) == 1 and size == len(below) + 1
    if header is None and below and not one_observation and _numbers_its_columns(first, below):
        return first, start + 1
    # Below the header, a row with numbers is a faulty row and no title; a lone label is a
    # failed simulation.
    for i, row in enumerate(rows[position + 1 : start], position + 1):
        numbers, whole = sum(map(is_number, row.cells)), len(row.cells) == len(first)
        failed = plain and whole and not any(row.cells[j] for j in columns)
        faulty = numbers and (plain or numbers == len(row.cells))
        if not row.comment and (failed or faulty or whole and any(map(_is_fraction, row.cells))):
            return header, i
    return header, start


def _is_fraction(cell: str) -> bool:
    return is_number(cell) and not cell.isdigit()


def _as_header(row: Row, body: list[Row], columns: list[int]) -> list[str] | None:
    cells, width = row.cells, len(body[0].cells)
    if len(cells) == 1 and row.comment:  # savetxt's header need not use the separator
        cells = re.split(r"[\s,;]+", cells[0])
    if row.comment:
        cells = [cell.rstrip(",") for cell in cells]
        cells = cells[1:] if len(cells) == width + 1 and cells[0].endswith(":") else cells
    while len(cells) > width and not cells[-1]:
        cells = cells[:-1]
    if len(cells) == width - 1 and columns and columns[-1] < width - 1:
        cells = [*cells, ""]  # the rows end in a separator
    elif len(cells) == width - 1 > 0:
        counts = [line.cells[0] for line in body] == [str(i + 1) for i in range(len(body))]
        if 0 not in columns or (row.indented or counts and len(body) > 1) and _has_index(body):
            cells = ["", *cells]  # R, and pandas with spaces, leave out the index's name
    if len(cells) != width or all(UNIT.fullmatch(cell) for cell in cells):
        return None
    named = [cells[j] for j in columns if cells[j]]
    if len(named) < max(1, len(columns) - 1) or any(map(_is_fraction, named)):
        return None
    return cells if not all(map(is_number, named)) else None


def _has_index(rows: list[Row]) -> bool:
    labels = [row.cells[0] for row in rows if not row.comment]
    return all(label.isdigit() for label in labels) and len(set(labels)) == len(labels)


def _heads_an_index(cells: list[str], below: list[Row]) -> bool:
    """Whether ``cells`` names its columns by numbers, such as wavelengths, after an index."""
    labelled = _has_index(below) or not any(is_number(row.cells[0]) for row in below)
    heading = INDEX_NAME.fullmatch(cells[0]) or cells[0].lower() == "name"
    return bool(heading and labelled and any(row.cells[0] for row in below))


def _numbers_its_columns(cells: list[str], below: list[Row]) -> bool:
    """Whether ``cells`` is the ``0,1,2`` with which pandas heads unnamed columns."""
    # Among a few counts it could be a row like any other.
    return cells == [str(j) for j in range(len(cells))] and (
        len(cells) > 4 or not any(cell.isdigit() for row in below for cell in row.cells)
    )


def _refuse_misfit_header(above: list[Row], width: int, order: list[str]) -> None:
    """A line that has the wanted names must not be passed over as a title, if that could harm."""
    for row in above:
        words = [fold(word) for word in re.split(r"[\s,;]+", " ".join(row.cells))]
        found = [word for word in dict.fromkeys(words) if word in order]
        if len(found) > 1 and (found != order or width != len(order)):
            raise ValueError(
                f"line {row.line} names {listed(found)}, but it is no header: it has "
                f"{len(row.cells)} names, but the rows have {width} values. Name each column "
                "once, and quote cells that hold the separator."
            )
