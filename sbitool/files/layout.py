"""How a text table is laid out: its separator, decimal mark and header, from its first lines."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from .._messages import warn
from .cells import decimal_mark, is_missing, is_number, looks_numeric
from .table import fold

SEPARATORS = ("\t", ";", "|", ",", " ")  # " " is any run of white space
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 200, 100_000
_COMMENT = re.compile(r'\s*"?(#(?!N/A|DIV/0|VALUE!|NUM!|REF!|NAME\?)|%|!|//)')
_SPACED_CELL = re.compile(r'"[^"]*"|[^ \t]+')
_UNIT = re.compile(r"[\[(].*[\])]|[-=]*")


@dataclass
class Row:
    line: int  # counted from 1
    cells: list[str]
    comment: bool = False


@dataclass
class Layout:
    separator: str
    decimal: str
    first_line: int  # of the numbers
    header: list[str] | None
    numeric: list[bool]  # by column, as far as the first lines tell


def split_rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """The rows that are not blank lines. A quoted cell may span lines."""
    numbered = enumerate(lines, 1)
    for line, text in numbered:
        if not text.strip(" \n\x1a\x0c"):
            continue
        if comment := _COMMENT.match(text):
            text = text.replace(comment[1], "", 1).lstrip("# ")
        elif '"' not in text:
            text = re.split(r"(?<=[\d.])\s+#\s", text, maxsplit=1)[0]
        if separator == " ":
            cells = [cell.strip('"') for cell in _SPACED_CELL.findall(text.strip())]
        elif '"' not in text or comment:
            cells = [cell.strip().strip('"') for cell in text.split(separator)]
        else:
            more = (following for _, following in numbered)
            source = (part for parts in ([text], more) for part in parts)
            cells = next(csv.reader(source, delimiter=separator, skipinitialspace=True))
            if any(cell.count("\n") > 20 or cell.endswith("\n") for cell in cells):
                raise ValueError(f"line {line} opens a quotation mark that is not closed.")
        yield Row(line, [cell.strip() for cell in cells], bool(comment))


def find_layout(lines: Iterable[str], wanted: Sequence[str] | None, size: int | None) -> Layout:
    """``wanted`` are the expected column names and ``size`` their number, where known."""
    sample = _first_lines(lines)
    separator = max(SEPARATORS, key=lambda candidate: _score(sample, candidate))
    if separator == "," and _is_one_column_of_decimal_commas(sample, size):
        separator = ";"
    rows = [row for row in split_rows(sample, separator) if any(row.cells)]
    body = _with_numbers(rows)
    if not body:
        raise ValueError("it holds no rows of numbers.")
    width = Counter(len(row.cells) for row in reversed(body)).most_common(1)[0][0]
    regular = [row.cells for row in body if len(row.cells) == width]
    columns = [j for j, column in enumerate(zip(*regular, strict=True)) if _is_numeric(column)]

    def is_data(row: Row) -> bool:
        cells = [row.cells[j] for j in columns if j < len(row.cells)]
        filled = [cell for cell in cells if not _UNIT.fullmatch(cell)]
        numbers = sum(looks_numeric(cell) or is_missing(cell) for cell in filled)
        return not row.comment and len(row.cells) == width and 2 * numbers > len(filled)

    start = next((i for i, row in enumerate(rows) if is_data(row)), rows.index(body[0]))
    header, start = _find_header(rows, start, width, columns, wanted or ())
    if start == len(rows):
        raise ValueError("it holds a header, and no rows of numbers.")
    cells = (row.cells[j] for row in rows[start:] if is_data(row) for j in columns)
    numeric = [False] * width
    for j in columns:
        numeric[j] = True
    first_line = rows[start].line
    while first_line > 1 and re.fullmatch(r'[\t;|,"]+\n', sample[first_line - 2]):
        first_line -= 1
    return Layout(separator, decimal_mark(cells, separator), first_line, header, numeric)


def _first_lines(lines: Iterable[str]) -> list[str]:
    """Enough lines to get past any preamble, and no more."""
    sample, rows, characters = [], 0, 0
    for line in islice(lines, 100_000):
        sample.append(line)
        if not _COMMENT.match(line) and re.search(r"\d", line):
            rows, characters = rows + 1, characters + len(line)
        enough = rows > _SAMPLE_ROWS or (rows > 5 and characters > _SAMPLE_CHARACTERS)
        if enough and (line.count('"') % 2 == 0 and "".join(sample).count('"') % 2 == 0):
            break
        if rows > 2 * _SAMPLE_ROWS:
            break
    return sample


def _with_numbers(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if not row.comment and any(map(looks_numeric, row.cells))]


def _is_numeric(column: Sequence[str]) -> bool:
    filled = [cell for cell in column if not is_missing(cell)]
    return 2 * sum(map(looks_numeric, filled)) >= len(filled) > 0


def _score(sample: list[str], separator: str) -> tuple[float, int]:
    """How many numbers ``separator`` yields, less the broken ones, in rows of one width."""
    if separator not in "".join(sample) and separator != " ":
        return float("-inf"), 0
    # Line by line, so that a stray quotation mark cannot decide the separator.
    lines = [line for line in sample if re.search(r"\d", line) and not _COMMENT.match(line)]
    rows = [row.cells for line in lines[-30:] for row in split_rows([line.rstrip("\n")], separator)]
    if not rows:
        return 0.0, 0
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    total = 0.0
    for cells in rows:
        whole = sum(map(is_number, cells))
        # A digit with another separator beside it: this one cut through the numbers.
        broken = sum(
            not is_number(cell)
            and bool(re.search(r"\d[;\t|,]|[;\t|,]-?\d|^[-\d.]+ +[-\d.]+$", cell))
            for cell in cells
        )
        if whole:
            total += whole / (whole + 3 * broken) * (1.0 if len(cells) == width else 0.9)
    # Ties go to the first of SEPARATORS that splits at all.
    return round(total, 6), width > 1


def _is_one_column_of_decimal_commas(sample: list[str], size: int | None) -> bool:
    """``3,14`` on every line may be one number or two."""
    rows = [row for row in split_rows(sample, ",") if any(row.cells)]
    body = _with_numbers(rows)
    texts = [sample[row.line - 1].strip() for row in body]
    if not body or not all(re.fullmatch(r"[+-]?\d+(,\d+)?([eEdD][+-]?\d+)?", t) for t in texts):
        return False
    if above := [row for row in rows if row.line < body[0].line]:
        if len(above[-1].cells) == 2:
            return False
        if len(above[-1].cells[0].split()) == 1:
            return True
    if any(re.search(r",0\d|^-0,", text) for text in texts):
        return True
    if size == 1 or (size == len(body) != 2):
        return True
    doubt = (
        f"{texts[0]!r} on line {body[0].line} may be two whole numbers, or one with a decimal comma"
    )
    if size == len(body):
        raise ValueError(f"{doubt}. Add a header line that names the columns.")
    if size is None:
        warn(f"{doubt}; it is read as two. A header line that names the columns settles it.")
    return False


def _find_header(
    rows: list[Row], start: int, width: int, columns: list[int], wanted: Sequence[str]
) -> tuple[list[str] | None, int]:
    """The column names, and the position of the first row of numbers."""
    if _numbers_its_columns(rows[start].cells, rows[start + 1 :]):
        return rows[start].cells, start + 1
    folded = {fold(name) for name in wanted}
    candidates = []
    for position, row in enumerate(rows[:start]):
        known = sum(fold(word) in folded for word in row.cells)
        names = _as_header(row, width, columns)
        if names is not None:
            known = sum(fold(name) in folded for name in names)
            distinct = len(set(names)) == len(names)  # unlike most rows of units
            candidates.append((known, not row.comment, distinct, position, names))
        elif known > 1 and not row.comment:
            raise ValueError(
                f"the header on line {row.line} has {len(row.cells)} names, but the rows have "
                f"{width} values. Name each column once, and quote cells that hold the separator."
            )
    _, plain, _, position, header = max(candidates, default=(0, False, False, -1, None))
    # Below the header, a row with numbers is a faulty row and no title; a lone label is a
    # failed simulation.
    for i in range(position + 1, start):
        row = rows[i]
        numbers = sum(map(is_number, row.cells))
        whole = len(row.cells) == width
        failed = plain and whole and width > len(columns) and not any(row.cells[j] for j in columns)
        faulty = numbers and (plain or numbers == len(row.cells))
        if not row.comment and (failed or faulty or whole and any(map(_is_fraction, row.cells))):
            return header, i
    return header, start


def _is_fraction(cell: str) -> bool:
    return is_number(cell) and not cell.isdigit()


def _as_header(row: Row, width: int, columns: list[int]) -> list[str] | None:
    cells = row.cells
    if len(cells) == 1 and row.comment:  # savetxt's header need not use the separator
        cells = re.split(r"[\s,;]+", cells[0])
    if row.comment:
        cells = [cell.rstrip(",") for cell in cells]
        cells = cells[1:] if len(cells) == width + 1 and cells[0].endswith(":") else cells
    while len(cells) > width and not cells[-1]:
        cells = cells[:-1]
    if len(cells) == width - 1 and columns and columns[-1] < width - 1:
        cells = [*cells, ""]  # the rows end in a separator
    elif len(cells) == width - 1 > 0 and 0 not in columns:
        cells = ["", *cells]  # R leaves out the name of its row names
    if len(cells) != width or all(_UNIT.fullmatch(cell) for cell in cells):
        return None
    named = [cells[j] for j in columns if cells[j]]
    if len(named) < max(1, len(columns) - 1) or any(map(_is_fraction, named)):
        return None
    return cells if not all(map(is_number, named)) else None


def _numbers_its_columns(cells: list[str], below: list[Row]) -> bool:
    """Whether ``cells`` is the ``0,1,2`` with which pandas heads unnamed columns."""
    numbers = cells[1:] if cells[0] == "" else cells
    if not below or not numbers or numbers != [str(j) for j in range(len(numbers))]:
        return False
    if cells[0] == "" or len(numbers) > 4:
        return True
    # Among counts it could be a row like any other; among fractions it is a header.
    return not any(cell.isdigit() for row in below for cell in row.cells)
