"""A relative pose with its covariance."""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np


class PoseKind(IntEnum):
    """The observable part of a pose. The values are those of the `LoopClosure` message."""

    ROTATION_ONLY = 1
    UP_TO_SCALE = 2
    METRIC = 3


@dataclass(frozen=True, eq=False)
class Pose:
    """The transform p_match = rotation @ p_query + translation, with None for no translation.

    `covariance` (6, 6) is in ROS order: x, y, z, then rotation about the match frame's x, y, z.
    """

    kind: PoseKind
    rotation: np.ndarray
    translation: np.ndarray | None
    covariance: np.ndarray = field(repr=False)
