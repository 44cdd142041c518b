"""Point correspondences between two images."""

from dataclasses import dataclass

import numpy as np

_NO_POINTS = np.empty((0, 2), np.float32)


@dataclass(frozen=True, eq=False)
class Correspondences:
    """Pixels (N, 2) of image 0 and their matches in image 1, consistent with a single motion."""

    points0: np.ndarray
    points1: np.ndarray

    def __len__(self) -> int:
        return len(self.points0)

    def __getitem__(self, selection: np.ndarray | slice) -> "Correspondences":
        return Correspondences(self.points0[selection], self.points1[selection])

    @property
    def roll_deg(self) -> float:
        """The least-squares in-plane rotation from `points0` to `points1`."""
        centred0, centred1 = (
            (points - points.mean(axis=0)) @ (1, 1j) for points in (self.points0, self.points1)
        )
        return float(np.angle(np.vdot(centred0, centred1), deg=True))


NO_CORRESPONDENCES = Correspondences(_NO_POINTS, _NO_POINTS)
