"""Maps the far image to the near camera's frame and photometry, for when that camera times out."""

from dataclasses import dataclass

import numpy as np

from siamese_ros.fusion.formats import convert_format
from siamese_ros.fusion.image_pair import ImagePair, compute_margin_px, get_size
from siamese_ros.fusion.layout import Layout
from siamese_ros.fusion.registered import limit_resolution
from siamese_ros.inference.resampling import PhotometricModel, resample_far


@dataclass(frozen=True, eq=False)
class SingleCameraFallback:
    """The formats and photometric model of the last registered pair, without its images."""

    layout: Layout
    photometry: PhotometricModel
    far_size: tuple[int, int]
    dtype: np.dtype
    white_level: float

    @classmethod
    def from_pair(cls, pair: ImagePair, photometry: PhotometricModel) -> "SingleCameraFallback":
        """Create the fallback for the cameras of `pair`."""
        return cls(pair.layout, photometry, get_size(pair.far), pair.near.dtype, pair.white_level)

    def warp_image(self, far: np.ndarray, warp_field: np.ndarray) -> np.ndarray:
        """Return `far` in the near frame (H, W, C), with 0 outside its field of view."""
        layout, (far_channels, near_channels) = self.layout, self.photometry.spectrum.shape
        far = convert_format(far, far_channels, self.dtype)
        far, warp_field = limit_resolution(far, warp_field, layout)
        near = np.zeros((layout.height, layout.width, near_channels), self.dtype)
        image = resample_far(
            near, far, warp_field, self.photometry, layout.cell_px, self.white_level
        )
        far_pixels = layout.upsample_field(warp_field, 1, layout.size)
        valid_mask = compute_margin_px(far_pixels, get_size(far)) > -0.5
        return image * valid_mask[..., None]
