"""Training samples for the matcher's two exits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from siamese_ros.matching.feature_extractor import standardise_image
from training.matching.augment import add_sensor_noise, relight_image
from training.matching.clips import Clip, sample_clip, sample_temporal_pair
from training.matching.views import RenderedClip, add_occluder, sample_warped_pair

_PARALLAX_PAIR_PROBABILITY, _CLIP_PAIR_PROBABILITY = 0.4, 0.35


@dataclass(frozen=True)
class PairDataset:
    """`photos` to warp and `clips` to pair by time. Without `photos`, clip frames are warped."""

    clips: Sequence[Clip]
    photos: Sequence[np.ndarray] = ()

    def sample_photo(self, rng: Generator) -> np.ndarray:
        """Return a random greyscale image."""
        images = self.photos or sample_clip(self.clips, rng).images
        return images[int(rng.integers(len(images)))]

    def sample_deep_inputs(self, rng: Generator) -> dict[str, Any]:
        """Return two views of a scene under different illumination, and a time-labelled pair."""
        clip = sample_clip(self.clips, rng)
        if isinstance(clip, RenderedClip) and rng.random() < _PARALLAX_PAIR_PROBABILITY:
            pair = clip.sample_parallax_pair(rng)
        else:
            pair = sample_warped_pair(self.sample_photo(rng), rng)
        first = relight_image(rng, pair.first) if rng.random() < 0.4 else pair.first
        second = pair.second
        if rng.random() < 0.3:
            second = add_occluder(second, self.sample_photo(rng), rng)
        # The classes are balanced, so that a similarity of 0.5 is an unbiased threshold.
        later, earlier, label = sample_temporal_pair(self.clips, rng, positive_fraction=0.5)
        images = _make_network_inputs(
            first=first, second=relight_image(rng, second), later=later, earlier=earlier
        )
        return {**images, "targets": pair.targets, "label": label}

    def sample_shallow_inputs(self, rng: Generator) -> dict[str, Any]:
        """Return two clip frames or photo warps under equal illumination, as in a video stream."""
        if rng.random() < _CLIP_PAIR_PROBABILITY:
            first, second, _ = sample_temporal_pair(self.clips, rng, positive_fraction=0.7)
        else:
            is_relit = rng.random() < 0.3
            photo = self.sample_photo(rng)
            if is_relit:
                photo = relight_image(rng, photo)
            pair = sample_warped_pair(photo, rng, magnitude=rng.random() ** 1.5)
            first, second = pair.first, pair.second
        if rng.random() < 0.15:
            second = add_occluder(second, self.sample_photo(rng), rng)
        sigma = 10 * rng.random() ** 4
        return _make_network_inputs(
            first=add_sensor_noise(rng, first, sigma), second=add_sensor_noise(rng, second, sigma)
        )


def _make_network_inputs(**images: np.ndarray) -> dict[str, np.ndarray]:
    return {name: standardise_image(image)[None] for name, image in images.items()}
