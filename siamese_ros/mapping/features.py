"""The features of one image, as the matcher extracts them and the map stores them."""

from dataclasses import dataclass

import numpy as np

WORKING_SIDE_PX = 640  # maximum side length of the working image
INPUT_SIZE = (256, 160)  # width and height of the network input
GRID_SIZE = (16, 10)  # columns and rows of patches


@dataclass(frozen=True, eq=False)
class ShallowFeatures:
    """The early-exit output: unit patch descriptors (N, D) and texture weights (N,).

    The descriptors are only suitable for neighbouring frames under the same illumination.
    `sharpness` is the ratio of fine detail to contrast, and 0 for a blank image.
    `activations` is the input of the remaining layers, which lead to the final exit.
    """

    grey: np.ndarray
    thumbnail: np.ndarray
    patches: np.ndarray
    texture: np.ndarray
    sharpness: float
    activations: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class DeepFeatures:
    """The final-exit output, with unit patch descriptors (N, D) robust to lighting and season."""

    shallow: ShallowFeatures
    patches: np.ndarray
    descriptor: np.ndarray

    @property
    def grey(self) -> np.ndarray:
        """The greyscale working image."""
        return self.shallow.grey
