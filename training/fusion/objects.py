"""Photos with a foreground object mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image

from siamese_ros.errors import InputError
from siamese_ros.io.datasets.file_names import list_images
from siamese_ros.io.images.decoding import read_image

# Image and mask subdirectories, in the default layout and in PASCAL VOC.
_LAYOUTS = (("images", "masks"), ("JPEGImages", "SegmentationObject"))
_MIN_PHOTO_COUNT = 10


@dataclass(frozen=True, eq=False)
class MaskedPhoto:
    """An 8-bit image and a mask that is 1 on the foreground object."""

    image: np.ndarray
    mask: np.ndarray


def read_masked_photos(
    directory: Path, grey: bool
) -> tuple[Sequence[MaskedPhoto], Sequence[MaskedPhoto]]:
    """Return the training and validation (every tenth) splits of the photos that have a mask."""
    for image_subdirectory, mask_subdirectory in _LAYOUTS:
        if (directory / image_subdirectory).is_dir() and (directory / mask_subdirectory).is_dir():
            break
    else:
        raise InputError(f"{directory} has neither images/ and masks/, nor the PASCAL VOC layout")
    image_paths = {path.stem: path for path in list_images(directory / image_subdirectory)}
    photos = [
        _read_masked_photo(image_paths[mask_path.stem], mask_path, grey)
        for mask_path in list_images(directory / mask_subdirectory)
        if mask_path.stem in image_paths
    ]
    if len(photos) < _MIN_PHOTO_COUNT:
        raise InputError(
            f"{directory} has {len(photos)} photos with masks; expected at least {_MIN_PHOTO_COUNT}"
        )
    return [photo for index, photo in enumerate(photos) if index % 10], photos[::10]


def _read_masked_photo(image_path: Path, mask_path: Path, grey: bool) -> MaskedPhoto:
    image = read_image(image_path, grey)
    with PIL.Image.open(mask_path) as file:  # OpenCV would convert palette indices to colours
        mask = np.atleast_3d(np.array(file))[..., 0] > 0
    if mask.shape != image.shape[:2] or image.dtype != np.uint8:
        raise InputError(
            f"{image_path} has dtype {image.dtype} and shape {image.shape[:2]}; "
            f"expected uint8 and {mask.shape}, the shape of its mask {mask_path}"
        )
    if not grey and image.ndim == 2:
        image = np.dstack([image] * 3)
    return MaskedPhoto(image, mask.astype(np.uint8))
