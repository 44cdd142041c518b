"""Network inference: to the early exit for every frame, to the final exit for new viewpoints."""

from dataclasses import replace
from statistics import fmean
from threading import Lock

import cv2
import numpy as np

from siamese_ros.arrays import resize_image
from siamese_ros.inference import Model
from siamese_ros.inference.backends import open_engines
from siamese_ros.mapping.features import GRID_SIZE, INPUT_SIZE, DeepFeatures, ShallowFeatures
from siamese_ros.matching.settings import MatcherSettings

_MIN_CONTRAST = 0.6  # grey levels
# Pools the upper and lower halves separately: yaw and lateral motion shift content horizontally.
_POOLING_MATRIX = np.eye(2, dtype=np.float32).repeat(GRID_SIZE[0] * GRID_SIZE[1] // 2, axis=1)


def standardise_image(thumbnail: np.ndarray) -> np.ndarray:
    """Scale the 8-bit `thumbnail` to the network input: zero mean and about unit variance."""
    mean, std = (fmean(channels.flat) for channels in cv2.meanStdDev(thumbnail))
    pixels = thumbnail.astype(np.float32)
    pixels -= mean
    pixels *= 1 / (std + 2)
    return pixels


def _compute_laplacian_rms(pixels: np.ndarray) -> float:
    """Return the RMS Laplacian of a float image, scaled to equal the σ of white noise."""
    return cv2.norm(cv2.Laplacian(pixels, -1)) / (20 * pixels.size) ** 0.5


def _compute_sharpness(thumbnail: np.ndarray) -> float:
    """Return the ratio of fine detail to contrast, or 0 for only smooth shading and noise."""
    pixels = thumbnail.astype(np.float32)
    fine = _compute_laplacian_rms(pixels)
    coarse = _compute_laplacian_rms(resize_image(pixels, (INPUT_SIZE[0] // 4, INPUT_SIZE[1] // 4)))
    # Averaging 16 pixels divides the σ of noise by 4, but preserves real edges.
    if coarse < max(_MIN_CONTRAST, 0.45 * fine):
        return 0.0
    return fine / cv2.meanStdDev(thumbnail)[1].item()


class Encoder:
    """The feature extractor for working images. Features of one `model_id` are comparable."""

    def __init__(self, settings: MatcherSettings) -> None:
        self.model = Model.load("matcher", settings.model)
        self.model_id = self.model.metadata.get("encoding", self.model.id)
        engines = open_engines([Model.load("keypoints"), *self.model.graphs], settings)
        self.keypoint_engine, *self._engines = engines
        self._deep_engine_lock = Lock()

    @property
    def backend(self) -> str:
        """The backend's name, which is `tensorrt` only while all graphs run on TensorRT."""
        return min(engine.backend for engine in (self.keypoint_engine, *self._engines))

    def encode_shallow(self, grey: np.ndarray, mask: np.ndarray | None = None) -> ShallowFeatures:
        """Run the network on `grey` up to the early exit. `mask` has the `INPUT_SIZE`."""
        thumbnail = resize_image(grey, INPUT_SIZE)
        sharpness = _compute_sharpness(thumbnail)
        if mask is not None:
            mean = np.uint8(cv2.mean(thumbnail, mask)[0])
            thumbnail = np.where(mask, thumbnail, mean)
        outputs = self._engines[0].run({"image": standardise_image(thumbnail)[None, None]})
        patches, texture = outputs["patches"][0], outputs["texture"][0]
        activations = outputs.get("features")
        return ShallowFeatures(grey, thumbnail, patches, texture, sharpness, activations)

    def encode_deep(self, shallow: ShallowFeatures) -> DeepFeatures:
        """Continue to the final exit, from any thread. A single-exit model reuses the patches."""
        patches = shallow.patches
        if shallow.activations is not None:
            with self._deep_engine_lock:
                patches = self._engines[1].run({"features": shallow.activations})["patches"][0]
        pooled = (_POOLING_MATRIX @ patches).ravel()
        descriptor = pooled / float(pooled @ pooled) ** 0.5
        return DeepFeatures(replace(shallow, activations=None), patches, descriptor)

    def encode_image(self, grey: np.ndarray, mask: np.ndarray | None = None) -> DeepFeatures:
        """Run the network on `grey` through both exits."""
        return self.encode_deep(self.encode_shallow(grey, mask))
