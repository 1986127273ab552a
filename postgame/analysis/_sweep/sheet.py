"""Cells of a CSV or Parquet file, with the line that each came from."""

from __future__ import annotations

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl

from postgame.analysis._sweep.labels import label_of
from postgame.errors import InputError
from postgame.store.spaces import Array

MAX_ROWS = 50_000_000
MAX_PREAMBLE = 100
"""The header has to be among this many first lines."""

_SEPARATORS = ",;\t|"
_BATCH = 20_000
_EMPTY = ("", "-", "--", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none")
_POINT = r"^[+-]?(\d+\.?\d*|\.\d+|[1-9]\d{0,2}(,\d{3})+(\.\d*)?)(e[+-]?\d+)?$"
_COMMA = r"^[+-]?(\d+,?\d*|,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d*)?)(e[+-]?\d+)?$"


@dataclass(frozen=True, eq=False)
class Sheet:
    """The columns of a table that are needed, by name.

    ``lines`` numbers the rows as an editor would, and ``separator`` is None unless it was text.
    """

    name: str
    cells: pl.DataFrame
    lines: Array
    separator: str | None = None
    decimal: str | None = None
    _labels: dict[str, pl.Series] = field(default_factory=dict)

    def at(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"{self.name}, {'line' if self.separator else 'row'} {self.lines[row]}"

    def keep(self, rows: Array) -> Sheet:
        """The rows where a mask is true."""
        cells = self.cells.filter(pl.Series(rows))
        return Sheet(self.name, cells, self.lines[rows], self.separator, self.decimal)

    @property
    def usual_mark(self) -> str:
        """The decimal mark to expect: spreadsheets turn to semicolons when it is a comma."""
        return self.decimal or ("," if self.separator == ";" else ".")

    def labels(self, column: str) -> pl.Series:
        """A column as trimmed text, with "" for an empty cell."""
        if column not in self._labels:
            self._labels[column] = self._text(column)
        return self._labels[column]

    def _text(self, column: str) -> pl.Series:
        cells = self.cells[column]
        if cells.dtype.is_float():
            values = cells.drop_nans().drop_nulls().unique()
            names = [label_of(float(text)) for text in values.cast(pl.String)]
            return cells.replace_strict(values, names, default="", return_dtype=pl.String)
        if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
            raise InputError(f"{self.name}: {column!r} holds {cells.dtype}, not names or numbers.")
        return cells.cast(pl.String).fill_null("").str.strip_chars()

    def numbers(self, column: str) -> Array:
        """A column as float64, with NaN for an empty cell. Anything else is an error."""
        cells = self.cells[column]
        numeric = cells.dtype.is_numeric() or cells.dtype == pl.Boolean
        values = (cells.cast(pl.Float64) if numeric else self._parse(column)).to_numpy()
        self.refuse(np.abs(values) > 1e100, column, "is too large to be a measurement")
        return values

    def refuse(self, rows: Array, column: str, problem: str) -> None:
        """Stop at the first row where a mask is true."""
        if rows.any():
            row = int(rows.argmax())
            raise InputError(
                f"{self.at(row)}: {str(self.cells[column][row])[:60]!r} in the column {column!r} "
                f"{problem}. Correct the cell or remove the row."
            )

    def _parse(self, column: str) -> pl.Series:
        if self.usual_mark == "." and self.cells[column].dtype == pl.String:
            plain = self.cells[column].cast(pl.Float64, strict=False)
            if not plain.has_nulls():
                return plain
        text = self._text(column).str.normalize("NFKC").str.to_lowercase().str.replace_all("−", "-")
        text = text.set(text.is_in(_EMPTY), None)
        text = text.str.replace_all(r"[ '\u2019](\d{3})\b", "$1")
        misfits = {
            mark: (~text.str.contains(pattern)).fill_null(False).to_numpy()
            for mark, pattern in ((".", _POINT), (",", _COMMA))
        }
        self.refuse(misfits["."] & misfits[","], column, "is not a number")
        mark = self.decimal or self._infer_mark(column, text, misfits)
        self.refuse(misfits[mark], column, f"does not have {mark!r} as its decimal mark")
        text = text.str.replace_all("," if mark == "." else ".", "", literal=True)
        numbers = text.str.replace(",", ".").cast(pl.Float64, strict=False)
        self.refuse((numbers.is_null() & text.is_not_null()).to_numpy(), column, "is not a number")
        return numbers

    def _infer_mark(self, column: str, text: pl.Series, misfits: dict[str, Array]) -> str:
        """The mark that fits more cells. ``1,234`` fits both, so that others have to settle it."""
        if misfits["."].any() or misfits[","].any():
            return min(misfits, key=lambda mark: misfits[mark].sum())
        other = "," if self.usual_mark == "." else "."
        doubtful = text.str.contains(other, literal=True).fill_null(False).to_numpy()
        if doubtful.any():
            row = int(doubtful.argmax())
            raise InputError(
                f"{self.at(row)}: in {text[row]!r}, {other!r} could mark decimals or thousands, "
                f"and no other cell of {column!r} settles it. Pass --decimal . or --decimal ,"
            )
        return self.usual_mark


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Explain a failure to read a file that was opened as UTF-8."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error


@dataclass(frozen=True)
class Header:
    """A line that may name a table's columns. Lines count from 1."""

    line: int
    separator: str
    names: list[str]


def find_header(lines: Sequence[str], is_header: Callable[[list[str]], bool]) -> Header | None:
    """The header among a file's first lines, whatever titles are above it.

    Of the lines that ``is_header`` accepts, it is the first of those with the most names, since a
    title or a note may mention a column too. If it accepts none, that is taken from all lines, so
    that a message can list what there is.
    """
    candidates = [
        Header(number, separator, [name.strip() for name in _split(line, separator)])
        for number, line in enumerate(lines, 1)
        for separator in _SEPARATORS
    ]
    accepted = [header for header in candidates if is_header(header.names)]
    return max(accepted or candidates, key=lambda h: sum(map(bool, h.names)), default=None)


def _split(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def read_rows(
    lines: Iterator[str], name: str, header: Header, columns: Sequence[str], decimal: str | None
) -> Sheet:
    """Read ``columns`` from the lines below ``header``. Only blank rows are passed over."""
    places = [header.names.index(column) for column in dict.fromkeys(columns)]
    # One flat list of cells keeps no row alive, which spares the garbage collector.
    cells = chain.from_iterable(map(itemgetter(*places, -1), _rows(lines, name, header)))
    width = len(places) + 1
    schema = dict.fromkeys(columns, pl.String)
    frames, numbers = [pl.DataFrame(schema=schema)], [np.empty(0, int)]
    while batch := list(islice(cells, _BATCH * width)):
        if len(frames) * _BATCH > MAX_ROWS:
            raise InputError(f"{name} has more than {MAX_ROWS:,} rows. Split it into files.")
        frames.append(pl.DataFrame({k: batch[i::width] for i, k in enumerate(schema)}, schema))
        numbers.append(np.array(batch[width - 1 :: width]) + header.line)
    return Sheet(name, pl.concat(frames), np.concatenate(numbers), header.separator, decimal)


def _rows(lines: Iterator[str], name: str, header: Header) -> Iterator[list[Any]]:
    """Each row's cells, then its line counted from the header."""
    reader: Any = csv.reader(lines, delimiter=header.separator, skipinitialspace=True)
    width = max(i for i, column in enumerate(header.names, 1) if column)
    try:
        for row in reader:
            if len(row) != width or not row[0].strip():
                if not "".join(row).strip():
                    continue
                if len(row) < width or "".join(row[len(header.names) :]).strip():
                    raise _ragged(f"{name}, line {header.line + reader.line_num}", row, header)
            row.append(reader.line_num)
            yield row
    except csv.Error as error:
        raise InputError(
            f"{name}, line {header.line + reader.line_num}: {error}. Check its quotation marks."
        ) from error


def _ragged(where: str, row: list[str], header: Header) -> InputError:
    cause = (
        "The row was cut short, or is a note"
        if len(row) < len(header.names)
        else "Two rows ran together, or a cell holds the separator without quotation marks"
    )
    return InputError(
        f"{where}: {header.separator.join(row)[:80]!r} has {len(row)} cells, but the header has "
        f"{len(header.names)}. {cause}. Correct or remove it."
    )
