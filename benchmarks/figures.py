"""Formatting of the benchmarks' result tables."""

from rich.console import Console
from rich.table import Table

Row = list[str]


def print_table(title: str, header: list[str], rows: list[Row]) -> None:
    """Print `rows` as a table with the column names `header`."""
    table = Table(*header, title=title, title_justify="left")
    for row in rows:
        table.add_row(*row)
    Console(width=150).print(table)


def format_status(meets_target: bool) -> str:
    """Return the text of a status cell."""
    return "met" if meets_target else "MISSED"


def make_ratio_row(
    name: str, time_ms: float, baseline_name: str, baseline_ms: float, max_ratio: float
) -> Row:
    """Return a row that compares `time_ms / baseline_ms` with `max_ratio`."""
    ratio = time_ms / baseline_ms
    cells = f"{time_ms:.2f}", baseline_name, f"{baseline_ms:.2f}", f"{ratio:.3f}", str(max_ratio)
    return [name, *cells, format_status(ratio <= max_ratio)]
