"""The fusion paper's training pairs, synthesised from sharp photos."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from siamese_ros.simulation.defocus import apply_disk_blur
from training.fusion.objects import MaskedPhoto

PAPER_SIDE_PX = 256


def sample_paper_pair(
    photos: Sequence[MaskedPhoto], crop_px: int, rng: Generator
) -> dict[str, np.ndarray]:
    """Return a pair with a sharp foreground in the first image and background in the second."""
    photo = photos[int(rng.integers(len(photos)))]
    blurred, mask = apply_disk_blur(photo.image, rng.uniform(1.5, 7)), photo.mask[..., None]
    images = np.where(mask, photo.image, blurred), np.where(mask, blurred, photo.image), mask * 255
    top, left = rng.integers(0, PAPER_SIDE_PX - crop_px + 1, 2)
    crop = np.s_[top : top + crop_px, left : left + crop_px]
    resized = (np.atleast_3d(cv2.resize(image, (PAPER_SIDE_PX,) * 2)) for image in images)
    first, second, target = (image[crop].transpose(2, 0, 1) / np.float32(255) for image in resized)
    return {"pair": np.stack([first, second]), "target_map": target}
