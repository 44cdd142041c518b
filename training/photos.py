"""Loading of training photos from directories."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from siamese_ros.arrays import downscale_to_grey
from siamese_ros.errors import InputError
from siamese_ros.io.frames import Frame
from siamese_ros.io.sources import open_source

_MIN_PHOTO_COUNT = 20
_MAX_SIDE_PX = 400


def read_photos(directories: Sequence[Path]) -> list[np.ndarray]:
    """Return all decodable images in `directories`, greyscale and downscaled to `_MAX_SIDE_PX`."""
    photos = [
        downscale_to_grey(frame.image, _MAX_SIDE_PX)
        for directory in directories
        for frame in open_source(directory).read_frames(grey=True)
        if isinstance(frame, Frame)
    ]
    if len(photos) < _MIN_PHOTO_COUNT:
        raise InputError(
            f"--photos {', '.join(map(str, directories))} contains {len(photos)} readable images; "
            f"training requires at least {_MIN_PHOTO_COUNT}"
        )
    return photos
