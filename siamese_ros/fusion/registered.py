"""The far image, with the warp field and photometric model that map it to the near image."""

from dataclasses import dataclass

import cv2
import numpy as np

from siamese_ros.arrays import convert_to_grey, has_same_aspect_ratio, resize_image
from siamese_ros.errors import InputError
from siamese_ros.fusion.alignment_score import AlignmentScore
from siamese_ros.fusion.image_pair import ImagePair, compute_margin_px, get_size
from siamese_ros.fusion.layout import Layout
from siamese_ros.fusion.photometry import is_monochrome
from siamese_ros.inference.resampling import PhotometricModel, resample_far

_MIN_DISCONTINUITY_CELLS = 0.5
_MAX_DENSITY_RATIO = 1.3  # of cells per far pixel, relative to the median


@dataclass(frozen=True, eq=False)
class Registration:
    """The mapping of `far` (H, W, C) to the near image. A monochrome `far` has one channel.

    `thumbnails` (2, H, W) holds near and far, grey and aligned.
    """

    far: np.ndarray
    warp_field: np.ndarray
    photometry: PhotometricModel
    thumbnails: np.ndarray
    layout: Layout
    white_level: float

    @classmethod
    def from_aligned_pair(cls, pair: ImagePair) -> "Registration":
        """Return the identity registration of `pair`, whose images may differ in resolution."""
        sizes = get_size(pair.near), get_size(pair.far)
        if not has_same_aspect_ratio(*sizes):
            size_text = " and ".join(f"{width}x{height}" for width, height in sizes)
            raise InputError(
                f"images of {size_text} differ in aspect ratio, so they cannot be registered "
                "already; enable alignment with `align`"
            )
        near_thumbnail = pair.thumbnails.near.image
        far_thumbnail = resize_image(pair.thumbnails.far.image, get_size(near_thumbnail))
        far = (
            convert_to_grey(pair.far) if is_monochrome(far_thumbnail, near_thumbnail) else pair.far
        )
        far = np.atleast_3d(resize_image(far, sizes[0]))
        thumbnails = np.array([convert_to_grey(near_thumbnail), convert_to_grey(far_thumbnail)])
        photometry = PhotometricModel.make_identity(pair.near.shape[2], far.shape[2])
        return cls(far, pair.layout.centres, photometry, thumbnails, pair.layout, pair.white_level)

    @classmethod
    def from_estimates(
        cls, pair: ImagePair, score: AlignmentScore, photometry: PhotometricModel
    ) -> "Registration":
        """Return the registration of `pair` by `score.warp_field` and `photometry`."""
        far = np.atleast_3d(convert_to_grey(pair.far)) if len(photometry.mix) == 1 else pair.far
        far, warp_field = limit_resolution(far, score.warp_field, pair.layout)
        thumbnails = np.array([convert_to_grey(score.near), convert_to_grey(score.far)])
        return cls(far, warp_field, photometry, thumbnails, pair.layout, pair.white_level)

    def compute_margin_px(self) -> np.ndarray:
        """Return per cell the distance to the region not covered by far, or 0 at an occlusion."""
        layout, cell_px = self.layout, self.layout.cell_px
        if self.warp_field is layout.centres:
            return np.full(layout.cell_counts[::-1], np.inf, np.float32)
        columns, rows = (-(-side // cell_px) for side in layout.size)
        far_pixels, far_size = self.warp_field[1:-1, 1:-1], get_size(self.far)
        margin = compute_margin_px(far_pixels, far_size)
        valid_mask = margin > -cell_px / 2
        valid_mask[rows:] = valid_mask[:, columns:] = True  # padding cells
        distance_cells = cv2.distanceTransform(
            valid_mask.view("u1"), cv2.DIST_L1, 3, dstType=cv2.CV_8U
        )
        margin = np.maximum(margin, (distance_cells.astype(np.float32) - 2) * cell_px)
        # At a depth discontinuity, the warp compresses the skipped pixels into a sharp artefact.
        curvature = cv2.transform(abs(cv2.Laplacian(self.warp_field, -1)), np.ones((1, 2)))
        occlusion_mask = curvature[1:-1, 1:-1] > _MIN_DISCONTINUITY_CELLS * cell_px
        if occlusion_mask.any():
            occlusion_mask |= _find_overlapping_cells(far_pixels, far_size, cell_px)
        return np.minimum(margin, 0, out=margin, where=occlusion_mask)

    def resample_far(self, near: np.ndarray) -> np.ndarray:
        """Return `far` in the frame, photometry and format of `near`."""
        cell_px = self.layout.cell_px
        return resample_far(
            near, self.far, self.warp_field, self.photometry, cell_px, self.white_level
        )


def _find_overlapping_cells(
    far_pixels: np.ndarray, far_size: tuple[int, int], cell_px: int
) -> np.ndarray:
    """Return the mask of cells whose `far_pixels` (H, W, 2) coincide, which causes ghosting."""
    width, height = (2 * side // cell_px + 1 for side in far_size)  # half-cell bins avoid moiré
    x, y = (
        (2 * coordinates / cell_px).clip(0, bin_count - 1).astype(np.intp)
        for coordinates, bin_count in zip(cv2.split(far_pixels), (width, height), strict=True)
    )
    counts = np.bincount((y * width + x).ravel(), minlength=width * height).astype(np.float32)
    density = cv2.GaussianBlur(counts.reshape(height, width), (9, 9), 2)[y, x]
    return density > _MAX_DENSITY_RATIO * np.median(density[::4, ::4])


def limit_resolution(
    far: np.ndarray, warp_field: np.ndarray, layout: Layout
) -> tuple[np.ndarray, np.ndarray]:
    """Downscale `far` to about near's resolution to avoid aliasing, and rescale `warp_field`."""
    row_steps = (warp_field[-1] - warp_field[0]) / (len(warp_field) - 1)
    column_steps = (warp_field[:, -1] - warp_field[:, 0]) / (warp_field.shape[1] - 1)
    ratios = (np.linalg.norm(x.mean(axis=0)) / layout.cell_px for x in (row_steps, column_steps))
    factor = np.floor(2 * min(ratios) + 0.25) / 2  # quantised, because an engine is built per size
    if factor <= 1:
        return far, warp_field
    width, height = (max(round(side / factor), 1) for side in get_size(far))
    scale = np.divide((width, height), get_size(far)).astype(np.float32)
    downscaled = cv2.resize(far, (width, height), interpolation=cv2.INTER_AREA)
    return np.atleast_3d(downscaled), (warp_field + 0.5) * scale - 0.5
