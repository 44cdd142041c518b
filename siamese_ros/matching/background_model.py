"""A model of the image content that is independent of the camera's location."""

from functools import lru_cache, partial

import cv2
import numpy as np

from siamese_ros.arrays import resize_image
from siamese_ros.mapping.features import GRID_SIZE, INPUT_SIZE, DeepFeatures

_AVERAGING_WINDOW = 40  # keyframe candidates
_MIN_SAMPLE_COUNT = 4
_MASK_SIZE = (INPUT_SIZE[0] // 2, INPUT_SIZE[1] // 2)
_MIN_STATIC_ENERGY_FRACTION = 0.8  # of a pixel's edge energy, for the ego-vehicle mask


class BackgroundModel:
    """Running means over the keyframe candidates of a moving camera.

    `baseline_similarity` (N,) is each patch's expected cosine with the same patch of an unrelated
    image: about 0.5 for road or sky, and 1 for the ego vehicle or a fisheye border.
    `shallow_baseline_similarity` is its early-exit equivalent.
    `scene_fraction` (N,) is the fraction of each patch that shows the scene.
    `get_scene_mask((width, height))` is 1 on the scene, and 0 on masked or ego-vehicle pixels.
    """

    def __init__(self, user_mask: np.ndarray | None) -> None:
        ones = np.ones(_MASK_SIZE[::-1], np.uint8)
        self._user_mask = ones if user_mask is None else resize_image(user_mask, _MASK_SIZE)
        self._set_ego_mask(np.zeros_like(ones))
        self._is_masked = self.scene_fraction < 0.5
        self.baseline_similarity = self._is_masked.astype(np.float32)
        self.shallow_baseline_similarity = self.baseline_similarity
        self._sample_count = 0
        self._bias = 0.0  # the sum of squared sample weights, which biases a squared mean
        self._means: list[np.ndarray] = []

    def _set_ego_mask(self, ego_mask: np.ndarray) -> None:
        scene_mask = self._user_mask & (1 - cv2.dilate(ego_mask, None))
        self._ego_mask_bytes = ego_mask.tobytes()
        self.scene_fraction = resize_image(scene_mask.astype(np.float32), GRID_SIZE).ravel()
        self.get_scene_mask = lru_cache(maxsize=2)(
            partial(cv2.resize, scene_mask, interpolation=cv2.INTER_NEAREST)
        )

    @property
    def is_initialised(self) -> bool:
        """Whether the model has at least `_MIN_SAMPLE_COUNT` samples."""
        return self._sample_count >= _MIN_SAMPLE_COUNT

    def subtract_mean_descriptor(self, descriptor: np.ndarray) -> np.ndarray:
        """Attenuate the component that recent images share, such as darkness or snow."""
        return descriptor - 0.6 * self._means[-1][0] if self.is_initialised else descriptor

    def add_sample(self, deep: DeepFeatures) -> None:
        """Update the model with an image taken from a different viewpoint than the last sample."""
        self._sample_count += 1
        rate = 1 / min(self._sample_count, _AVERAGING_WINDOW)
        self._bias = bias = self._bias * (1 - rate) ** 2 + rate**2
        edges = cv2.Laplacian(resize_image(deep.shallow.thumbnail, _MASK_SIZE), cv2.CV_32F)
        sample = deep.patches, deep.shallow.patches, edges, edges * edges, deep.descriptor[None]
        self._means = self._means or [np.zeros_like(values) for values in sample]
        for values, mean in zip(sample, self._means, strict=True):
            cv2.accumulateWeighted(values, mean, rate)
        if not self.is_initialised:
            return

        *mean_patches, mean_edges, mean_energy, _ = self._means
        squared_norms = np.array([np.einsum("ij,ij->i", mean, mean) for mean in mean_patches])
        baselines = ((squared_norms - bias) / (1 - bias)).clip(self._is_masked, 1)
        self.baseline_similarity, self.shallow_baseline_similarity = baselines
        min_energy = (bias + (1 - bias) * _MIN_STATIC_ENERGY_FRACTION) * mean_energy
        ego_mask = (cv2.blur(mean_edges * mean_edges - min_energy, (5, 5)) > 1).view(np.uint8)
        if ego_mask.tobytes() != self._ego_mask_bytes:
            self._set_ego_mask(ego_mask)
