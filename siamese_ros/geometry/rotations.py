"""Quaternions in ROS order (x, y, z, w). Importing SciPy would add 0.3 s to a node's start-up."""

import cv2
import numpy as np

# A camera at the body origin that faces along x. The columns are its right, down and forward axes.
BODY_FROM_OPTICAL = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
BODY_FROM_OPTICAL.flags.writeable = False


def quaternion_from_matrix(rotation: np.ndarray) -> np.ndarray:
    """Return the unit quaternion (4,) of `rotation` (3, 3)."""
    vector = cv2.Rodrigues(rotation)[0].ravel()
    angle = np.linalg.norm(vector)
    return np.append(vector / 2 * np.sinc(angle / (2 * np.pi)), np.cos(angle / 2))
