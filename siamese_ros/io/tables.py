"""Parsers of numeric text tables, including manually edited files and spreadsheet exports."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML, YAMLError

from siamese_ros.errors import InputError

_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A).*")  # excludes spreadsheet errors such as #REF!
_NUMERIC_PREFIX = re.compile(r"[-+.]*\d|(?i:nan|inf)$")
_SEPARATORS = str.maketrans(",;\"'", "    ")
_MAX_LINES = 10_000_000
_MAX_LINE_LENGTH = 100_000
_MAX_MAGNITUDE = 1e30
_MAX_SECONDS = 2**32  # keeps any timestamp difference in nanoseconds within int64
_TIME_NAME = re.compile(r"time|stamp|^ts?(_|$)|(^|_)sec(ond)?s?$")
_NS_PER_UNIT = {"ns|nsec|nanosec": 1, "us|µs|μs|usec|microsec": 10**3, "ms|msec|millisec": 10**6}


@dataclass(frozen=True)
class Table:
    """Text rows with equal column counts. `preamble` holds the lines before the first row."""

    path: Path
    preamble: list[str]
    rows: list[str]
    line_numbers: list[int]

    @property
    def column_count(self) -> int:
        """The number of columns."""
        return len(self.rows[0].split())

    @property
    def header(self) -> list[str]:
        """The column names in snake case, unit last. Empty if no preamble line names them all."""
        candidates = (_parse_column_names(line) for line in reversed(self.preamble))
        return next((names for names in candidates if len(names) == self.column_count), [])

    def make_error(self, row_index: int, message: str) -> InputError:
        """Return an error that prefixes `message` with the path and line of `row_index`."""
        return InputError(f"{self.path}, line {self.line_numbers[row_index]}: {message}")

    def check_column_count(self, *allowed_counts: int) -> None:
        """Raise `InputError` unless the column count is in `allowed_counts`."""
        if self.column_count not in allowed_counts:
            expected = " or ".join(map(str, allowed_counts))
            raise self.make_error(0, _format_column_count_error(self.column_count, expected))

    def parse_floats(self, columns: Sequence[int] = (), allow_nan_rows: bool = False) -> np.ndarray:
        """Parse `columns` (default: all) as (rows, columns). `allow_nan_rows` permits all-NaN."""
        columns = columns or range(self.column_count)
        if (values := _try_parse_rows(self.rows, columns, allow_nan_rows)) is not None:
            return values
        # Bisect for the first invalid row: NumPy's error format differs between versions.
        indices = range(len(self.rows))
        while len(indices) > 1:
            middle = len(indices) // 2
            first_half = self.rows[indices[0] : indices[middle]]
            is_valid = _try_parse_rows(first_half, columns, allow_nan_rows) is not None
            indices = indices[middle:] if is_valid else indices[:middle]
        cells = self.rows[indices[0]].split()
        invalid_cell = next(
            cells[column] for column in columns if _try_parse_rows([cells[column]], [0]) is None
        )
        raise self.make_error(indices[0], f"{invalid_cell[:40]!r} is not a valid number")

    def get_cells(self, column: int) -> Iterator[str]:
        """Yield the cells of `column` as strings."""
        return (row.split()[column] for row in self.rows)

    def parse_decimals(self, column: int) -> Iterator[Decimal]:
        """Validate `column` and parse it exactly. A float lacks the precision of a timestamp."""
        self.parse_floats([column])
        return map(Decimal, self.get_cells(column))

    def find_time_column(self) -> int | None:
        """Return the header's time column. A "stamp" takes precedence over a receive time."""
        names = [name for name in self.header if _TIME_NAME.search(name)]
        names = [
            name for name in names if "expos" not in name and not _is_nanosec_field(name, names)
        ]
        names = [name for name in names if "stamp" in name] or names
        if len(names) > 1:
            raise InputError(f"{self.path}: ambiguous time columns {', '.join(names)}; keep one")
        return self.header.index(names[0]) if names else None

    def parse_stamps_ns(self, column: int) -> list[int]:
        """Convert `column` to nanoseconds from the unit in its name (default: seconds).

        Values of 18 or 19 digits are always interpreted as nanoseconds.
        """
        header = self.header or [""] * self.column_count
        time_name = header[column]
        unit_ns = _parse_time_unit_ns(time_name)
        nanosec_columns = [
            index for index, name in enumerate(header) if _is_nanosec_field(name, [time_name])
        ]
        offsets_ns: Iterator[Decimal] = itertools.repeat(Decimal())
        if nanosec_columns:
            offsets_ns = self.parse_decimals(nanosec_columns[0])
        times = self.parse_decimals(column)
        stamps_ns = []
        for row_index, (time, offset_ns) in enumerate(zip(times, offsets_ns, strict=False)):
            stamps_ns.append(round(time if time >= 10**17 else time * unit_ns + offset_ns))
            if abs(stamps_ns[-1]) >= _MAX_SECONDS * 10**9:
                raise self.make_error(
                    row_index,
                    f"timestamp {time:.20g} exceeds {_MAX_SECONDS} s; "
                    "specify its unit in a header, e.g. `time [ms]`",
                )
        return stamps_ns


def _parse_time_unit_ns(column_name: str) -> int:
    for pattern, unit_ns in _NS_PER_UNIT.items():
        if re.search(f"(^|_)({pattern})(s|onds)?$", column_name):
            return unit_ns
    return 10**9


def _is_nanosec_field(name: str, column_names: list[str]) -> bool:
    """Return whether `name` is the `nanosec` counterpart of a `sec` field in `column_names`."""
    seconds_name = re.sub("n(?:ano)?(secs?)$", r"\1", name)
    return seconds_name != name and seconds_name in column_names


def _try_parse_rows(
    rows: list[str], columns: Sequence[int], allow_nan_rows: bool = False
) -> np.ndarray | None:
    with suppress(ValueError):
        values = np.loadtxt(rows, usecols=columns, comments=None, ndmin=2)
        is_in_range = (abs(values) <= _MAX_MAGNITUDE).all(axis=1)
        if (is_in_range | (allow_nan_rows & np.isnan(values).all(axis=1))).all():
            return values
    return None


def _parse_column_names(line: str) -> list[str]:
    line = re.sub(r"^[^:,;]*:\s", "", line.lower().lstrip("#% "))  # strips e.g. "Format: "
    line = re.sub(r"\s*[\[(]([^\[\]()]*)[\])]", lambda unit: "_" + "".join(unit[1].split()), line)
    cells = re.split("[,;\t]", line) if re.search(r"[,;\t]\s*\S", line) else line.split()
    names = ["_".join(re.findall(r"[^\W_]+", cell)) for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _format_column_count_error(actual: int, expected: str) -> str:
    return (
        f"found {actual} columns; expected {expected}, "
        "with a point as the decimal separator and no thousands separator"
    )


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield (1-based line number, line) lazily, since `path` may be a large recording in error."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = iter(lambda: file.readline(_MAX_LINE_LENGTH), "")
            for line_number, line in enumerate(lines, 1):
                if len(line) == _MAX_LINE_LENGTH:
                    raise InputError(
                        f"{path}, line {line_number} is too long: "
                        f"expected under {_MAX_LINE_LENGTH:,} characters"
                    )
                if line_number > _MAX_LINES:
                    raise InputError(f"{path} has over {_MAX_LINES:,} lines; subsample it")
                yield line_number, line
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; convert it to UTF-8") from error


def split_cells(line: str) -> list[str]:
    """Split `line` without its comment. With semicolon delimiters, commas are decimal points."""
    line = _COMMENT.sub("", line) if "#" in line else line
    return (line.replace(",", ".") if ";" in line else line).translate(_SEPARATORS).split()


def _is_data_row(cells: list[str]) -> bool:
    """Return whether `cells` are data, not a title or header. A row may start with a label."""
    is_numeric = [bool(_NUMERIC_PREFIX.match(cell)) for cell in cells]
    return any(is_numeric[:1]) or sum(is_numeric) >= len(cells) - 1 > 1


def read_table(path: Path) -> Table:
    """Read the data rows of `path`, skipping comments, empty lines and the preamble."""
    table, column_count = Table(path, preamble=[], rows=[], line_numbers=[]), 0
    for line_number, line in read_lines(path):
        cells = split_cells(line)
        if not column_count and not _is_data_row(cells):
            table.preamble.append(line)
        elif cells:
            table.rows.append(" ".join(cells))
            table.line_numbers.append(line_number)
            column_count = column_count or len(cells)
            if len(cells) != column_count:
                expected = f"{column_count} as on line {table.line_numbers[0]}"
                raise table.make_error(-1, _format_column_count_error(len(cells), expected))
    if not column_count:
        raise InputError(f"{path} has no numeric rows")
    # A first row whose first cell is invalid would otherwise be skipped as a header.
    cells = split_cells(table.preamble[-1]) if table.preamble else []
    if len(cells) == column_count > 1 and all(map(_NUMERIC_PREFIX.match, cells[1:])):
        line_number = table.line_numbers[0] - 1
        raise InputError(f"{path}, line {line_number}: {cells[0][:40]!r} is not a valid number")
    return table


def read_labelled_row(path: Path, label: str, value_count: int) -> np.ndarray:
    """Return the first row that consists of `label` and `value_count` values, without `label`."""
    for line_number, line in read_lines(path):
        cells = split_cells(line.replace(":", " "))
        if cells and cells[0].lower() == label.lower() and len(cells) == value_count + 1:
            table = Table(path, preamble=[], rows=[" ".join(cells[1:])], line_numbers=[line_number])
            return table.parse_floats()[0]
    raise InputError(f"{path} has no line with '{label}:' and {value_count} values")


def read_yaml(path: Path, format_name: str = "YAML") -> Any:
    """Parse a YAML file, skipping OpenCV's malformed directive. Errors quote `format_name`."""
    text = "".join(line for _, line in read_lines(path) if not line.startswith("%YAML"))
    try:
        return YAML(typ="safe").load(text)
    except (YAMLError, ValueError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is not {format_name}: {reason}") from error
