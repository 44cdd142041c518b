"""Tells our earlier results, which a run may replace, from a user's own files."""

import re
from collections.abc import Iterable
from pathlib import Path

from siamese_ros.errors import InputError

MARK = "# siamese_ros:"

_START_BYTES = 1000
_STARTS = {
    "summary.json": rb'\{\s*"run": \d+,\s*"backend": "[^"]*",\s*"model": ',
    "frames.csv": rb"frame,stamp_ns,similarity,[a-z_,]*,(latency_ms|pose_kind)\r?\n",
    "report.html": rb"(?s)<!doctype html>.*<title>Loop closure report</title>",
    "loops.g2o": rb"EDGE_SE3:QUAT |$",
}
_OF_ODOMETRY = dict.fromkeys(("trajectory.tum", "graph.g2o"), MARK.encode())
_GRAPH = "loops.g2o"


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if not re.match((_STARTS | _OF_ODOMETRY)[path.name], file.read(_START_BYTES)):
            return False
        if path.name != _GRAPH:
            return True
        file.seek(0)  # bare edges could be anyone's, so they count only beside another result
        others = (path.with_name(name) for name in _STARTS if name != _GRAPH)
        return all(line.startswith(b"EDGE_SE3:QUAT ") for line in file) and any(
            map(_is_ours, others)
        )


def check_replaceable(folder: Path, inputs: Iterable[Path], with_odometry: bool = False) -> None:
    """Refuse a folder in which a result would take the place of an input or of a user's file."""
    given = {path.expanduser().resolve() for path in inputs}
    for path in (folder / name for name in (*_STARTS, *(_OF_ODOMETRY if with_odometry else ()))):
        if path.resolve() in given:
            raise InputError(f"{path} is an input, which the results would replace; change --out")
        if path.exists() and not _is_ours(path):
            raise InputError(f"{path} is not an earlier result of ours; move it, or change --out")
