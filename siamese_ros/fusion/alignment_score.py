"""Measures how well a warp field aligns the thumbnails of a pair."""

from dataclasses import dataclass

import numpy as np

from siamese_ros.arrays import convert_to_grey
from siamese_ros.fusion.comparison import classify_windows
from siamese_ros.fusion.image_pair import ImagePair

_MIN_INLIER_RATIO = 0.25
_MIN_INLIER_AREA = 0.04  # as a fraction of all windows


@dataclass(frozen=True, eq=False)
class AlignmentScore:
    """Both thumbnails in the near frame, far's valid pixels, and the `classify_windows` masks."""

    warp_field: np.ndarray
    near: np.ndarray
    far: np.ndarray
    valid_mask: np.ndarray
    texture_mask: np.ndarray
    inlier_mask: np.ndarray

    @classmethod
    def from_warp(cls, pair: ImagePair, warp_field: np.ndarray) -> "AlignmentScore":
        """Warp the far thumbnail of `pair` by `warp_field`, and compare it with the near one."""
        near, far, valid_mask = pair.thumbnails.apply_warp(warp_field)
        texture_mask, inlier_mask = classify_windows(
            convert_to_grey(near), convert_to_grey(far), valid_mask
        )
        return cls(warp_field, near, far, valid_mask, texture_mask, inlier_mask)

    @property
    def inlier_ratio(self) -> float:
        """The fraction of textured windows that match, or 0 up to `_MIN_INLIER_AREA`."""
        inlier_count = np.count_nonzero(self.inlier_mask)
        if inlier_count <= _MIN_INLIER_AREA * self.inlier_mask.size:
            return 0
        return inlier_count / np.count_nonzero(self.texture_mask)

    @property
    def is_aligned(self) -> bool:
        """Whether `inlier_ratio` exceeds that of unrelated images."""
        return self.inlier_ratio >= _MIN_INLIER_RATIO
