"""Runs the fusion model, which resamples far, computes a weight per pixel and blends."""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from siamese_ros.arrays import convert_to_grey, resize_image
from siamese_ros.errors import InputError
from siamese_ros.fusion.blend import blend_images
from siamese_ros.fusion.layout import MAX_STREAM_PIXELS, Layout
from siamese_ros.fusion.noise import estimate_noise_sigma
from siamese_ros.fusion.registered import Registration
from siamese_ros.inference import Engine, InferenceSettings, Model, open_engine
from siamese_ros.inference.gpu import has_gpu
from siamese_ros.inference.resampling import PhotometricModel

# The graph holds several float copies of an image, so larger images are downscaled for it.
_MAX_GPU_PIXELS, _MAX_CPU_PIXELS = 9_000_000, MAX_STREAM_PIXELS
_FEATHER_CELLS = 2
_STATIC_SMOOTHING_FACTOR = 0.15
_MAX_STATIC_DIFFERENCE = 3.0  # grey levels of a thumbnail


def load_fusion_model(path: str) -> Model:
    """Load the fusion model at `path`, or the bundled one if `path` is empty."""
    model = Model.load("fusion", path)
    if "near" not in model.inputs:
        raise InputError(f"{path} is a fusion model of version 0.2.0 (no `near` input); retrain it")
    return model


@dataclass(frozen=True, eq=False)
class TemporalState:
    """The previous pair's `logits`, for smoothing, and the `min_logits` of its `warp_field`."""

    layout: Layout
    thumbnails: np.ndarray
    logits: np.ndarray
    warp_field: np.ndarray
    min_logits: np.ndarray


class FusionNetwork:
    """The fusion model and its engines. Its logits are smoothed over time in static regions.

    If `reject_mismatches` is False, the model does not test whether the images' content matches.
    """

    def __init__(self, model: Model, settings: InferenceSettings, reject_mismatches: bool) -> None:
        self._model, self._settings = model, settings
        self._reject_mismatches = np.array([reject_mismatches], np.float32)
        uses_gpu = settings.backend != "onnxruntime" and has_gpu()
        self.max_graph_pixels = _MAX_GPU_PIXELS if uses_gpu else _MAX_CPU_PIXELS
        self._get_engine = lru_cache(maxsize=2)(self._open_engine)
        self._engine: Engine | None = None

    @property
    def backend(self) -> str:
        """The backend's name. Empty until the first pair, whose size the engine needs."""
        return self._engine.backend if self._engine else ""

    def fuse_images(
        self, near: np.ndarray, registration: Registration, state: TemporalState | None
    ) -> tuple[np.ndarray, np.ndarray, TemporalState]:
        """Return the fused image (H, W, C), the uint8 weights of `near`, and the next `state`."""
        layout, thumbnails = registration.layout, registration.thumbnails
        warp_field = registration.warp_field
        if state and state.warp_field is warp_field:
            min_logits = state.min_logits
        else:
            min_logits = _compute_min_logits(registration)
        # The keys are the input names of the exported model.
        inputs = compute_temporal_inputs(thumbnails, layout, state) | {
            "least": min_logits,
            "wary": self._reject_mismatches,
            "noise": _estimate_pair_noise(near, registration),
        }
        if near.dtype == np.uint8 and layout.width * layout.height <= self.max_graph_pixels:
            inputs |= {"near": near, "far": registration.far, "grid": warp_field}
            outputs = self.run(layout, inputs | registration.photometry.inputs)
            image, weights = outputs["image"], outputs["decision"]
        else:
            far, reduced = registration.resample_far(near), layout.network_resolution
            inputs |= _make_reduced_inputs(near, far, reduced, registration.white_level)
            outputs = self.run(reduced, inputs)
            weights = cv2.resize(outputs["decision"], layout.size)
            image = blend_images(near, far, weights, in_place=far is not registration.far)
        state = TemporalState(layout, thumbnails, outputs["logits"], warp_field, min_logits)
        return image, weights, state

    def run(self, layout: Layout, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the model's outputs, from the engine for `layout` and the shapes of `inputs`."""
        self._engine = self._get_engine(layout, inputs["near"].shape[2], inputs["far"].shape)
        return self._engine.run(inputs)

    def _open_engine(self, layout: Layout, channels: int, far_shape: tuple[int, ...]) -> Engine:
        model = layout.specialise_model(self._model, channels, far_shape)
        return open_engine(model, self._settings)


def compute_temporal_inputs(
    thumbnails: np.ndarray, layout: Layout, state: TemporalState | None
) -> dict[str, np.ndarray]:
    """Return the previous logits, and a smoothing factor per cell: 1 where the image changed."""
    if state and state.layout == layout:
        difference = cv2.blur(np.abs(thumbnails - state.thumbnails).max(axis=0), (3, 3))
        change_mask = difference > _MAX_STATIC_DIFFERENCE
        if change_mask.mean() < 0.5:
            dilated = cv2.dilate(change_mask.astype(np.float32), None)
            smoothing_factor = layout.resize_to_cells(dilated.clip(min=_STATIC_SMOOTHING_FACTOR))
            return {"last_logits": state.logits, "rate": smoothing_factor}
    columns, rows = layout.cell_counts
    zero_logits = np.zeros((2 * rows, 2 * columns), np.float32)
    return {"last_logits": zero_logits, "rate": np.ones((rows, columns), np.float32)}


def _compute_min_logits(registration: Registration) -> np.ndarray:
    """Return lower bounds that select near outside far's field of view.

    They decay gradually, which feathers the seam in textureless regions.
    """
    margin = registration.compute_margin_px() / (_FEATHER_CELLS * registration.layout.cell_px)
    return 9 * np.exp(-margin.clip(-1, 10)) - 6


def _estimate_pair_noise(near: np.ndarray, registration: Registration) -> np.ndarray:
    """Return the noise σ of `near`, and that of far after photometric correction."""
    near_sigma, far_sigma = (
        estimate_noise_sigma(image, registration.white_level, registration.layout.downscale_factor)
        for image in (near, registration.far)
    )
    gain, mix = registration.photometry.gain, registration.photometry.mix
    return np.array([near_sigma, far_sigma * gain.mean() * mix.sum(1).mean()], np.float32)


def _make_reduced_inputs(
    near: np.ndarray, far: np.ndarray, layout: Layout, white_level: float
) -> dict[str, np.ndarray]:
    """Return the model inputs for two registered images, as grey uint8 of `layout.size`."""
    resized = (resize_image(convert_to_grey(image), layout.size) for image in (near, far))
    near, far = (np.atleast_3d(cv2.convertScaleAbs(x, alpha=255 / white_level)) for x in resized)
    identity = PhotometricModel.make_identity(1, 1)
    return {"near": near, "far": far, "grid": layout.centres, **identity.inputs}
