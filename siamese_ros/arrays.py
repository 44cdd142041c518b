"""Validation, resizing and grey conversion of image and depth arrays."""

import cv2
import numpy as np

from siamese_ros.errors import InputError

MAX_PIXELS = 64_000_000


def check_size(width: int, height: int) -> None:
    """Raise `InputError` if `width` x `height` is empty or exceeds `MAX_PIXELS`."""
    if not (width > 0 and height > 0 and width * height <= MAX_PIXELS):
        raise InputError(f"the image is {width}x{height}; expected 1 to {MAX_PIXELS:,} pixels")


def check_image(image: np.ndarray, allow_float: bool = False) -> None:
    """Raise `InputError` unless `image` is grey (H, W) or BGR (H, W, 3), of a supported dtype."""
    if not isinstance(image, np.ndarray):
        raise InputError(f"the image is a {type(image).__name__}; expected a NumPy array")
    has_valid_shape = image.ndim >= 2 and image.shape[2:] in ((), (1,), (3,))
    dtypes = ("uint8", "uint16", "float32") if allow_float else ("uint8", "uint16")
    if not has_valid_shape or image.dtype not in dtypes:
        raise InputError(
            f"the image is {image.dtype} of shape {image.shape}; expected {' or '.join(dtypes)}, "
            "grey (H, W) or BGR (H, W, 3)"
        )
    check_size(image.shape[1], image.shape[0])


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize `image` to `size` (width, height) by repeated bilinear halving.

    This suppresses aliasing like `INTER_AREA`, and is several times faster.
    """
    while (current_size := image.shape[1::-1]) != size:
        next_size = [
            current // 2 if current > 2 * target else target
            for current, target in zip(current_size, size, strict=True)
        ]
        image = cv2.resize(image, next_size, interpolation=cv2.INTER_LINEAR)
    return image


def convert_to_grey(image: np.ndarray) -> np.ndarray:
    """Convert a BGR `image` to grey. A grey image is returned unchanged."""
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.shape[2:] == (3,) else image


def downscale_to_grey(image: np.ndarray, max_side_px: int) -> np.ndarray:
    """Return a uint8 grey copy of `image`, with its aspect ratio and sides up to `max_side_px`."""
    grey = convert_to_grey(image)
    height, width = grey.shape[:2]
    scale = min(max_side_px / max(width, height), 1)
    if 0.5 < scale < 0.55:  # A scale of exactly 0.5 is both sharper and faster.
        scale = 0.5
    size = (max(int(width * scale + 0.01), 1), max(int(height * scale + 0.01), 1))
    grey = resize_image(grey.reshape(height, width), size)
    if grey.dtype == np.uint8:  # Camera drivers reuse their buffers, so never alias `image`.
        return grey.copy() if np.may_share_memory(grey, image) else grey
    # Sensors use 10, 12 or 14 of the 16 bits, and thermal sensors only a narrow value range.
    black_level, white_level = np.percentile(grey[::4, ::4], (0.2, 99.8))
    gain = 255 / max(white_level - black_level, 255)
    return cv2.addWeighted(grey, gain, grey, 0, -black_level * gain, dtype=cv2.CV_8U)


def has_same_aspect_ratio(size_a: tuple[int, ...], size_b: tuple[int, ...]) -> bool:
    """Return True if the aspect ratios of two (width, height) sizes differ by at most 1%."""
    return abs(size_a[0] * size_b[1] / (size_a[1] * size_b[0]) - 1) <= 0.01


def check_depth(depth: np.ndarray, image_size: tuple[int, ...]) -> None:
    """Raise `InputError` unless `depth` is a valid depth map for `image_size` (width, height)."""
    if not isinstance(depth, np.ndarray) or depth.dtype not in (np.uint16, np.float32, np.float64):
        actual_type = getattr(depth, "dtype", type(depth).__name__)
        raise InputError(f"the depth is {actual_type}; expected uint16 millimetres or float metres")
    has_valid_shape = depth.ndim >= 2 and depth.shape[2:] in ((), (1,)) and depth.size > 0
    if not has_valid_shape or not has_same_aspect_ratio(depth.shape[1::-1], image_size):
        raise InputError(
            f"depth of shape {depth.shape} cannot be aligned with the image; expected one channel "
            f"and the aspect ratio of {image_size[0]}x{image_size[1]}"
        )


def resize_depth_to_mm(
    depth: np.ndarray, size: tuple[int, int], unit_m: float = 0.001
) -> np.ndarray:
    """Resize `depth` to `size` (width, height), as uint16 millimetres with 0 for invalid pixels.

    `depth` holds either uint16 multiples of `unit_m` or float metres.
    """
    resized = cv2.resize(depth, size, interpolation=cv2.INTER_NEAREST_EXACT)
    if resized.dtype == np.uint16:  # The value 65535 means out of range.
        resized = np.where(resized < 65535, resized * np.float32(unit_m), 0)
    depth_mm = resized.clip(0, 100) * 1000 + 0.5
    return np.where(depth_mm < 65535, depth_mm, 0).astype(np.uint16)
