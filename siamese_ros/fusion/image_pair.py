"""An image pair, its downscaled copies, and the warping of far into the near frame.

A warp field has the shape of `Layout.centres`, and holds the far pixel of every near cell.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from siamese_ros.arrays import convert_to_grey, resize_image
from siamese_ros.fusion.formats import convert_format, estimate_white_level, validate_image
from siamese_ros.fusion.layout import Layout

THUMBNAIL_PIXELS = 5000

_MAX_AVERAGED_PX = 8  # per side of a stride. Averaging more pixels costs time and adds no accuracy


def get_size(image: np.ndarray) -> tuple[int, int]:
    """Return the (width, height) of `image`."""
    return image.shape[1], image.shape[0]


def compute_margin_px(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the distance of `pixels` (..., 2) to the border of an image of `size`, < 0 outside."""
    x, y = pixels[..., 0], pixels[..., 1]
    return x.clip(max=size[0] - 1 - x).clip(max=y).clip(max=size[1] - 1 - y)


@dataclass(frozen=True, eq=False)
class ScaledImage:
    """A float32 image with values from 0 to 255, downscaled by the factor `stride_px`."""

    image: np.ndarray
    stride_px: int

    @classmethod
    def from_image(cls, image: np.ndarray, max_pixels: int, white_level: float) -> "ScaledImage":
        """Downscale `image` by the smallest stride that leaves at most `max_pixels`."""
        size = get_size(image)
        stride = min(math.ceil((math.prod(size) / max_pixels) ** 0.5), *size)
        width, height = (side // stride for side in size)
        scaled = image[: height * stride, : width * stride]
        if stride > _MAX_AVERAGED_PX:
            sampled_size = width * _MAX_AVERAGED_PX // 2, height * _MAX_AVERAGED_PX // 2
            scaled = cv2.resize(scaled, sampled_size)
        scaled = resize_image(scaled, (width, height))
        scaled = scaled[..., 0] if scaled.shape[2:] == (1,) else scaled
        return cls(scaled * np.float32(255 / white_level), stride)

    def sample_pixels(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the values at full-resolution `pixels` (H, W, 2), and the mask of those inside."""
        xy = cv2.addWeighted(pixels, 1 / self.stride_px, pixels, 0, 0.5 / self.stride_px - 0.5)
        values = cv2.remap(self.image, xy, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        height, width = self.image.shape[:2]
        return values, cv2.inRange(xy, (-0.5, -0.5), (width - 0.5, height - 0.5)) > 0


@dataclass(frozen=True, eq=False)
class ScaledPair:
    """Both images of a pair, downscaled to approximately the same pixel count."""

    near: ScaledImage
    far: ScaledImage
    layout: Layout

    def upsample_field(self, field: np.ndarray) -> np.ndarray:
        """Interpolate the per-cell `field` at every pixel of `near`."""
        return self.layout.upsample_field(field, self.near.stride_px, get_size(self.near.image))

    def apply_warp(self, warp_field: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return near, far warped into the near frame, and the mask of valid far pixels."""
        return self.near.image, *self.far.sample_pixels(self.upsample_field(warp_field))


class ImagePair:
    """Two images (H, W, C) of one dtype, with values up to `white_level`."""

    def __init__(
        self, near: np.ndarray, far: np.ndarray, layout: Layout, white_level: float
    ) -> None:
        self.near, self.far, self.layout, self.white_level = near, far, layout, white_level
        self._pyramid: dict[int, ScaledPair] = {}

    @classmethod
    def from_images(cls, near: np.ndarray, far: np.ndarray, max_network_pixels: int) -> "ImagePair":
        """Validate both images, and convert `far` to the format of `near`."""
        near = validate_image(near)
        far = convert_format(validate_image(far), near.shape[2], near.dtype)
        layout = Layout.from_size(*get_size(near), max_network_pixels)
        return cls(near, far, layout, estimate_white_level(near, far))

    @cached_property
    def thumbnails(self) -> ScaledPair:
        """Both images with all channels, at a resolution at which defocus is negligible."""
        return self._downscale_images((self.near, self.far), THUMBNAIL_PIXELS)

    def get_pyramid_level(self, max_pixels: int) -> ScaledPair:
        """Return the cached pyramid level of the grey images that has at most `max_pixels`."""
        if max_pixels not in self._pyramid:
            self._pyramid[max_pixels] = self._downscale_images(self._grey_images, max_pixels)
        return self._pyramid[max_pixels]

    @cached_property
    def _grey_images(self) -> tuple[np.ndarray, np.ndarray]:
        return convert_to_grey(self.near), convert_to_grey(self.far)

    def _downscale_images(self, images: tuple[np.ndarray, ...], max_pixels: int) -> ScaledPair:
        near, far = (ScaledImage.from_image(x, max_pixels, self.white_level) for x in images)
        return ScaledPair(near, far, self.layout)
