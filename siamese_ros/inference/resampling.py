"""Maps the far image to the near frame and photometry: the fusion model's preprocessing step.

ONNX Runtime samples an image twenty times slower than OpenCV. The CPU backend therefore uses this
module, and TensorRT uses the layers of `resampling_graph`, with the same inputs.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

import cv2
import numpy as np

from siamese_ros.inference.model import InputSpec, Model

GAIN_SIZE = (32, 24)
GREY_LEVELS = np.arange(256, dtype=np.float32)
# The fraction at either end of the range that counts as clipped. It allows for the ringing of JPEG
# and of resampling.
CLIPPING_MARGIN = 0.06

STRIP_PIXELS = 60_000  # a float32 strip of this size fits in the CPU cache
_LUMA = np.array([[0.114, 0.587, 0.299]], np.float32)
_OPENCV_DEPTHS = {"uint8": cv2.CV_8U, "uint16": cv2.CV_16U, "float32": cv2.CV_32F}


@dataclass(frozen=True, eq=False)
class PhotometricModel:
    """A correction of far's values: a `curve` (256,), a colour matrix `mix` (C, C), then a `gain`.

    `curve` maps `GREY_LEVELS` to values up to 255. `gain` is interpolated over the image.
    `spectrum` has one row per far channel, with the weights of the near channels in it.
    It is the identity unless far is grey and near is colour.
    """

    curve: np.ndarray
    mix: np.ndarray
    gain: np.ndarray
    spectrum: np.ndarray

    @classmethod
    def make_identity(cls, near_channels: int, far_channels: int) -> "PhotometricModel":
        """Return the model that leaves far's values unchanged."""
        gain = np.ones((*GAIN_SIZE[::-1], far_channels), np.float32)
        identity = np.eye(far_channels, dtype=np.float32)
        spectrum = identity if far_channels == near_channels else _LUMA
        return cls(curve=GREY_LEVELS, mix=identity, gain=gain, spectrum=spectrum)

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        """The fields, keyed by the fusion model's input names."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def has_response(self) -> bool:
        """Whether `curve` or `mix` differs from the identity."""
        return bool((self.curve != GREY_LEVELS).any() or (self.mix != np.eye(len(self.mix))).any())

    def apply_spectrum(self, near: np.ndarray) -> np.ndarray:
        """Project `near` (H, W, C) to far's channels, which makes it grey if far is grey."""
        if near.shape[2] == len(self.mix):
            return near
        return cv2.transform(near, self.spectrum)[..., None]

    def apply_curve(self, far: np.ndarray, white_level: float = 255) -> np.ndarray:
        """Return `curve` applied to `far` as float32. Excess over `white_level` is preserved."""
        if far.dtype == np.uint8:
            return cv2.LUT(far, self.curve)
        values = np.interp(far, GREY_LEVELS * (white_level / 255), self.curve * (white_level / 255))
        return (values + np.maximum(far, float(white_level)) - white_level).astype(np.float32)

    def apply_response(self, thumbnail: np.ndarray) -> np.ndarray:
        """Apply `curve` and `mix`, but not `gain`, to the far `thumbnail`."""
        if not self.has_response:
            return thumbnail
        return cv2.transform(self.apply_curve(thumbnail), self.mix).reshape(thumbnail.shape)


def add_resampling_inputs(model: Model, far_shape: tuple[int, ...], cell_px: int) -> Model:
    """Return `model` with inputs for the raw `far`, a warp field and a `PhotometricModel`."""
    far_axes = dict(zip(("far_height", "far_width", "far_channels"), far_shape, strict=True))
    cell_rows, cell_columns = model.get_input_shape("rate")
    inputs = {
        "far": InputSpec(tuple(far_axes), np.uint8),
        "grid": InputSpec((cell_rows + 2, cell_columns + 2, 2), np.float32),
        "curve": InputSpec(GREY_LEVELS.shape, np.float32),
        "mix": InputSpec(("far_channels", "far_channels"), np.float32),
        "gain": InputSpec((*GAIN_SIZE[::-1], "far_channels"), np.float32),
        "spectrum": InputSpec(("far_channels", "channels"), np.float32),
    }
    sizes = model.sizes | far_axes | {"cell_px": cell_px}
    return replace(model, inputs=model.inputs | inputs, sizes=sizes, needs_resampling=True)


@lru_cache(maxsize=4)
def compute_cell_centres(cell_counts: tuple[int, int], cell_px: int) -> np.ndarray:
    """Return the identity warp field: the centre (x, y) of every cell, with a one-cell border."""
    axes = ((np.arange(-1, n + 1, dtype=np.float32) + 0.5) * cell_px - 0.5 for n in cell_counts)
    centres = np.dstack(np.meshgrid(*axes))
    centres.flags.writeable = False
    return centres


def resample_far(
    near: np.ndarray,
    far: np.ndarray,
    warp_field: np.ndarray,
    photometry: PhotometricModel,
    cell_px: int,
    white_level: float = 255,
) -> np.ndarray:
    """Return `far` with the shape (H, W, C) and dtype of `near`. A grey `far` gets near's chroma.

    `warp_field` has the shape of `compute_cell_centres`, and holds the far pixel of every cell.
    """
    height, width, channels = near.shape
    centres = compute_cell_centres((warp_field.shape[1] - 2, warp_field.shape[0] - 2), cell_px)
    needs_warp = far.shape[:2] != (height, width) or not np.array_equal(warp_field, centres)
    needs_correction = photometry.has_response or (photometry.gain != 1).any()
    needs_chroma = far.shape[2] < channels
    if not (needs_warp or needs_correction or needs_chroma):
        return far
    gains = cv2.resize(photometry.gain, (GAIN_SIZE[0], height))
    output = np.empty(near.shape, near.dtype)
    strip_cells = -(-STRIP_PIXELS // (width * cell_px))
    for top in range(0, -(-height // cell_px), strip_cells):
        rows = slice(top * cell_px, (top + strip_cells) * cell_px)
        near_strip, strip = near[rows], far[rows]
        if needs_warp:
            pixels = cv2.resize(
                warp_field[top : top + strip_cells + 2], None, fx=cell_px, fy=cell_px
            )
            pixels = pixels[cell_px:, cell_px:][: len(near_strip), :width]
            strip = cv2.remap(far, pixels, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        projected = photometry.apply_spectrum(near_strip)
        if needs_correction:
            strip = _correct_photometry(strip, projected, photometry, gains[rows], white_level)
        if needs_chroma:
            detail = cv2.merge([cv2.subtract(strip, projected, dtype=cv2.CV_32F)] * channels)
            strip = cv2.add(near_strip, detail, dtype=_OPENCV_DEPTHS[near.dtype.name])
        output[rows] = strip.reshape(near_strip.shape)
    return output


def _correct_photometry(
    far: np.ndarray,
    near: np.ndarray,
    model: PhotometricModel,
    gains: np.ndarray,
    white_level: float,
) -> np.ndarray:
    """Apply `model` to `far`, and restore clipped values from `near`. Floats are never clipped."""
    size, depth = near.shape[1::-1], _OPENCV_DEPTHS[far.dtype.name]
    values = far
    if model.has_response:
        values = cv2.transform(model.apply_curve(far, white_level), model.mix)
    corrected = cv2.multiply(values, cv2.resize(gains, size), dtype=depth)
    if depth == cv2.CV_32F:
        return corrected
    black_levels, white_levels = (
        (gains * (limit * model.mix.sum(axis=1))).round().clip(0, white_level).astype(far.dtype)
        for limit in model.curve[[0, -1]] * (white_level / 255)
    )
    if white_levels.min() < white_level:
        excess = cv2.subtract(near, cv2.resize(white_levels, size))
        threshold = (1 - CLIPPING_MARGIN) * white_level
        overexposed = cv2.threshold(far, threshold, white_level, cv2.THRESH_BINARY)[1]
        cv2.add(corrected, cv2.min(excess, overexposed), corrected)
    if black_levels.any():
        deficit = cv2.subtract(cv2.resize(black_levels, size), near)
        threshold = CLIPPING_MARGIN * white_level
        underexposed = cv2.threshold(far, threshold, white_level, cv2.THRESH_BINARY_INV)[1]
        cv2.subtract(corrected, cv2.min(deficit, underexposed), corrected)
    return corrected
