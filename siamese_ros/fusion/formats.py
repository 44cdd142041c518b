"""Validates images, and converts them to a common dtype and the shape (H, W, C)."""

import numpy as np

from siamese_ros.arrays import check_image, convert_to_grey
from siamese_ros.errors import InputError

_MAX_SIDE_PX = 32_000  # the limit of OpenCV's warp functions


def validate_image(image: np.ndarray) -> np.ndarray:
    """Return `image` as (H, W, C). Reject all but grey or BGR uint8, uint16 or finite float32."""
    check_image(image, allow_float=True)
    if (side_px := max(image.shape)) > _MAX_SIDE_PX:
        raise InputError(f"the image has a side of {side_px} px; expected at most {_MAX_SIDE_PX}")
    if image.dtype == np.float32 and not np.isfinite(image).all():
        raise InputError("the image contains NaN or infinity; expected finite values")
    return np.ascontiguousarray(np.atleast_3d(image))


def estimate_white_level(*images: np.ndarray) -> float:
    """Return the top of the value range: uint16 often holds 10 or 12 bits, and float any range."""
    if images[0].dtype == np.uint8:
        return 255
    if images[0].dtype == np.uint16:
        return 2 ** int(max(255, *(image.max() for image in images))).bit_length() - 1
    # A percentile, because a light source in the image would determine the maximum.
    return 1.1 * max(float(np.percentile(image[::4, ::4], 99)) for image in images) or 1.0


def convert_format(image: np.ndarray, max_channels: int, dtype: np.dtype) -> np.ndarray:
    """Return `image` as `dtype`, and as grey if `max_channels` is 1."""
    image = np.atleast_3d(convert_to_grey(image)) if max_channels == 1 else image
    if image.dtype == dtype:
        return image
    white_level = max(estimate_white_level(image), 1)
    if dtype == np.float32:
        return image / np.float32(white_level)
    max_value = np.iinfo(dtype).max
    return np.clip(image * np.float32(max_value / white_level) + 0.5, 0, max_value).astype(dtype)
