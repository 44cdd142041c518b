"""The resolutions of the network input and of the warp field, for a given image size."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from siamese_ros.inference import Model
from siamese_ros.inference.resampling import add_resampling_inputs, compute_cell_centres

# Limits of the network input. The blur radius scales with the image, so downscaling loses little.
MAX_STREAM_PIXELS = 800_000
MAX_STILL_PIXELS = 2_200_000

_CELL_PX = 4  # at the network's resolution
_CELL_COUNT_MULTIPLE = 8


@dataclass(frozen=True)
class Layout:
    """An image size, with the network's integer `downscale_factor` and a padded grid of cells."""

    width: int
    height: int
    downscale_factor: int

    @classmethod
    def from_size(cls, width: int, height: int, max_pixels: int = MAX_STREAM_PIXELS) -> "Layout":
        """Select the smallest factor that limits the network input to `max_pixels`."""
        return cls(width, height, math.ceil((width * height / max_pixels) ** 0.5))

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) of the image."""
        return self.width, self.height

    @property
    def cell_px(self) -> int:
        """The side of a cell, in full-resolution pixels."""
        return _CELL_PX * self.downscale_factor

    @property
    def cell_counts(self) -> tuple[int, int]:
        """The (columns, rows) of the cell grid, including the padding."""
        columns, rows = (-(-side // (self.cell_px * _CELL_COUNT_MULTIPLE)) for side in self.size)
        return columns * _CELL_COUNT_MULTIPLE, rows * _CELL_COUNT_MULTIPLE

    @property
    def centres(self) -> np.ndarray:
        """The centre pixels of the cells and of a one-cell border: (rows + 2, columns + 2, 2)."""
        return compute_cell_centres(self.cell_counts, self.cell_px)

    @property
    def network_resolution(self) -> "Layout":
        """The layout of the downscaled network input, which has the same `cell_counts`."""
        width, height = (-(-side // self.downscale_factor) for side in self.size)
        return Layout(width, height, downscale_factor=1)

    def resize_to_cells(self, image: np.ndarray) -> np.ndarray:
        """Resize `image`, a map of the field of view at any resolution, to one value per cell."""
        columns, rows = (-(-side // self.cell_px) for side in self.size)
        padding = 0, self.cell_counts[1] - rows, 0, self.cell_counts[0] - columns
        resized = cv2.resize(image, (columns, rows))
        return cv2.copyMakeBorder(resized, *padding, cv2.BORDER_REPLICATE)

    def upsample_field(
        self, field: np.ndarray, stride_px: int, size: tuple[int, int]
    ) -> np.ndarray:
        """Interpolate `field`, shaped as `centres`, on an image of `size` with `stride_px`."""
        scale = stride_px / self.cell_px
        cell_from_pixel = np.array([[scale, 0, (scale + 1) / 2], [0, scale, (scale + 1) / 2]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(field, cell_from_pixel, size, flags=flags)

    def sample_field(self, field: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Interpolate `field`, shaped as `centres`, at the float32 `pixels` (H, W, 2)."""
        cells = (pixels + 0.5) / self.cell_px + 0.5
        return cv2.remap(field, cells, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def specialise_model(self, model: Model, channels: int, far_shape: tuple[int, ...]) -> Model:
        """Fix the axes of the fusion `model` for this layout and a far image of shape (H, W, C)."""
        columns, rows = self.cell_counts
        image_axes = {"height": self.height, "width": self.width, "channels": channels}
        cell_axes = {"cells_down": rows, "cells_across": columns}
        model = model.fix_axes(**image_axes, rows=2 * rows, columns=2 * columns, **cell_axes)
        return add_resampling_inputs(model, far_shape, self.cell_px)
