"""Paths of the public data sets, for training and the benchmarks."""

import os
from pathlib import Path

from siamese_ros.errors import InputError


def get_data_path(*parts: str) -> Path:
    """Return the path `parts` under the directory `$SIAMESE_ROS_DATA`."""
    if "SIAMESE_ROS_DATA" not in os.environ:
        raise InputError("set SIAMESE_ROS_DATA to the data directory that docs/data.md describes")
    return Path(os.environ["SIAMESE_ROS_DATA"], *parts)
