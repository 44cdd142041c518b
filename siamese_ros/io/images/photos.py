"""Reading of photos with their alpha channel, ICC profile and EXIF metadata."""

import io
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image

from siamese_ros.arrays import check_size
from siamese_ros.errors import InputError
from siamese_ros.io.images.decoding import decode_file

ICC_TAG, SOFTWARE_TAG = 34675, 305

_TIFF_MAGICS = (b"II*\0", b"MM\0*")
_WIDTH_TAG, _HEIGHT_TAG, _ORIENTATION_TAG, _INTEROPERABILITY_TAG = 256, 257, 274, 40965
_IFD_POINTER_TAGS = (34665, 34853)  # Exif IFD and GPS IFD
# Tags that describe the photo, as opposed to the storage layout of one file.
_DESCRIPTIVE_TAGS = (
    *(269, 270, 271, 272),  # DocumentName, ImageDescription, Make, Model
    *(282, 283, 296),  # XResolution, YResolution, ResolutionUnit
    *(305, 306, 315, 316),  # Software, DateTime, Artist, HostComputer
    *(18246, 33432),  # Rating, Copyright
    *range(40091, 40096),  # XPTitle to XPSubject
)


@dataclass(frozen=True, eq=False)
class Photo:
    """An upright greyscale or BGR image, with alpha (H, W), ICC profile and EXIF tags by ID."""

    image: np.ndarray
    alpha: np.ndarray | None = None
    profile: bytes = b""
    exif: dict[int, Any] = field(default_factory=dict)


def read_photo(path: Path) -> Photo:
    """Read the photo at `path` as uint8 or uint16, or as float32 from a floating-point TIFF."""
    try:
        return _decode_photo(path.read_bytes())
    except (OSError, InputError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _decode_photo(payload: bytes) -> Photo:
    tags, is_tiff, pixels = PIL.Image.Exif(), payload.startswith(_TIFF_MAGICS), None
    if is_tiff:  # Pillow parses the tags of many TIFF variants that it cannot open
        with suppress(Exception):
            tags.load(payload)
        if not all(isinstance(tags.get(tag), int) for tag in (_WIDTH_TAG, _HEIGHT_TAG)):
            raise InputError("the TIFF is corrupt or truncated")
        check_size(tags[_WIDTH_TAG], tags[_HEIGHT_TAG])
        profile = tags.get(ICC_TAG)
    else:
        decode_file(payload, grey=True)  # rejects oversized and corrupt files
        file = PIL.Image.open(io.BytesIO(payload))
        profile = file.info.get("icc_profile")
        with suppress(Exception):  # unreadable tags do not invalidate the image
            tags = file.getexif()
    with suppress(cv2.error):
        pixels = cv2.imdecode(np.frombuffer(payload, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise InputError("the image data is corrupt or truncated")

    has_alpha = pixels.shape[2:] == (4,)
    if is_tiff and has_alpha and pixels.dtype == np.uint8:  # OpenCV premultiplies alpha
        pixels = np.array(PIL.Image.open(io.BytesIO(payload)).convert("RGBA"))[..., [2, 1, 0, 3]]
    pixels = pixels if is_tiff else _apply_orientation(pixels, tags.get(_ORIENTATION_TAG))
    pixels = pixels.astype(np.float32) if pixels.dtype.kind == "f" else pixels
    image, alpha = (pixels[..., :3], pixels[..., 3]) if has_alpha else (pixels, None)
    return Photo(np.ascontiguousarray(image), alpha, profile or b"", _select_descriptive_tags(tags))


def _apply_orientation(pixels: np.ndarray, orientation: Any) -> np.ndarray:
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::row_step, ::column_step]


def _select_descriptive_tags(tags: PIL.Image.Exif) -> dict[int, Any]:
    selected = {tag: tags[tag] for tag in _DESCRIPTIVE_TAGS if tag in tags}
    for pointer_tag in _IFD_POINTER_TAGS:
        with suppress(Exception):
            if pointer_tag in tags and (ifd := tags.get_ifd(pointer_tag)):
                selected[pointer_tag] = {
                    tag: value for tag, value in ifd.items() if tag != _INTEROPERABILITY_TAG
                }
    return selected
