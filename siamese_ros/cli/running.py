"""Logging, progress bars and one-line error messages on standard error, for all commands."""

import logging
import sys
from collections.abc import Iterable
from typing import TypeVar

import typer
from rich.console import Console
from rich.progress import track

from siamese_ros.errors import SiameseRosError
from siamese_ros.logs import set_log_handler

T = TypeVar("T")


def track_progress(frames: Iterable[T], total: int) -> Iterable[T]:
    """Yield `frames`, and display a progress bar if standard error is a terminal."""
    console = Console(stderr=True)
    return track(
        frames, "Frames", total, console=console, transient=True, disable=not console.is_terminal
    )


def run_app(app: typer.Typer) -> None:
    """Run `app`. On a `SiameseRosError` or `OSError`, print its message and exit with status 1."""
    set_log_handler(logging.StreamHandler())
    app.pretty_exceptions_enable = False
    try:
        app()
    except (SiameseRosError, OSError) as error:
        sys.exit(f"error: {error}")
