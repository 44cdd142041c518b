"""Helpers that run `siamese-ros` and read its output files."""

import csv
import subprocess
import sys
from contextlib import redirect_stdout
from io import StringIO

from siamese_ros.cli.main import COMMANDS, build_app

app = build_app(COMMANDS)


def run_subprocess(*arguments):
    command = [sys.executable, "-c", "from siamese_ros.cli.main import main; main()"]
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, timeout=120
    )


def run_in_process(*arguments):
    """Run a command without the import cost of a subprocess. Invalid input raises its exception."""
    with redirect_stdout(StringIO()) as stdout:
        app(list(map(str, arguments)), standalone_mode=False)
    return stdout.getvalue()


def run_expecting_success(*arguments):
    process = run_subprocess(*arguments)
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_expecting_error(*arguments):
    process = run_subprocess(*arguments)
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    return process.stderr.splitlines()[-1]


def read_frame_rows(output_directory):
    with (output_directory / "frames.csv").open() as file:
        return list(csv.DictReader(file))


def read_accepted_matches(output_directory):
    rows = read_frame_rows(output_directory)
    return {int(row["frame"]): int(row["match"]) for row in rows if row["accepted"] == "1"}
