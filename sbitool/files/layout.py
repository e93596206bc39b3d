"""How a text table is laid out: its separator, decimal mark and header, from its first lines."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from .._messages import warn
from .cells import UNIT, Row, decimal_mark, is_missing, is_number, looks_numeric
from .header import find_header

SEPARATORS = ("\t", ";", "|", ",", " ")  # " " is any run of white space
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 200, 100_000
_COMMENT = re.compile(r'\s*"?(#(?!N/A|DIV/0|VALUE!|NUM!|REF!|NAME\?)|%|!|//)')
_SPACED_CELL = re.compile(r'"[^"]*"|[^ \t]+')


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
        yield Row(line, [cell.strip() for cell in cells], bool(comment), text.startswith(" "))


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
    regular = [row for row in body if len(row.cells) == width]
    columns = [j for j in range(width) if _is_numeric([row.cells[j] for row in regular])]

    def is_data(row: Row) -> bool:
        cells = [row.cells[j] for j in columns if j < len(row.cells)]
        filled = [cell for cell in cells if not UNIT.fullmatch(cell)]
        numbers = sum(is_number(cell) or is_missing(cell) for cell in filled)
        return not row.comment and len(row.cells) == width and 2 * numbers > len(filled)

    start = next((i for i, row in enumerate(rows) if is_data(row)), rows.index(regular[0]))
    header, start = find_header(rows, start, columns, wanted or (), size)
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
    mostly_plain = 2 * sum(map(is_number, filled)) >= len(filled) > 0
    return mostly_plain or 2 * sum(map(looks_numeric, filled)) >= len(column)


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
