"""Registers the second image to the first, and selects the sharper of the two per pixel."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import cv2
import numpy as np

from siamese_ros.errors import InputError
from siamese_ros.fusion.fallback import SingleCameraFallback
from siamese_ros.fusion.formats import validate_image
from siamese_ros.fusion.image_pair import ImagePair, get_size
from siamese_ros.fusion.layout import MAX_STILL_PIXELS, MAX_STREAM_PIXELS
from siamese_ros.fusion.network import FusionNetwork, TemporalState, load_fusion_model
from siamese_ros.fusion.photometry import PhotometricState, update_photometry
from siamese_ros.fusion.registered import Registration
from siamese_ros.fusion.warp_estimation import WarpState, update_warp
from siamese_ros.geometry.stereo_calibration import RigCalibration
from siamese_ros.inference import InferenceSettings, check_backend
from siamese_ros.settings import declare_setting


@dataclass(frozen=True)
class FuserSettings(InferenceSettings):
    """The user settings of the fuser."""

    align: bool = declare_setting(
        True,
        "Align the second image, match its gain, and keep the first wherever they disagree. "
        "Turn it off only for images that are already registered.",
    )


@dataclass(frozen=True, eq=False)
class Fused:
    """A fused `image`, in the format of the first input, and that input's uint8 weights (H, W).

    If `aligned` is False, registration failed, and `image` is a copy of the first input.
    """

    image: np.ndarray = field(repr=False)
    weight_map: np.ndarray = field(repr=False)
    aligned: bool = True

    @classmethod
    def from_single_image(cls, image: np.ndarray) -> "Fused":
        """Return a copy of `image` as an unaligned result, with a weight of 255 everywhere."""
        return cls(image.copy(), np.full(image.shape[:2], 255, np.uint8), aligned=False)

    @cached_property
    def decision(self) -> np.ndarray:
        """The weight of the first input as float32, from 0 to 1."""
        return self.weight_map / np.float32(255)


@dataclass(frozen=True, eq=False)
class _RegistrationState:
    warp: WarpState | None = None
    photometry: PhotometricState | None = None


class Fuser:
    """The fusion pipeline of one camera rig. Keyword arguments are fields of `FuserSettings`."""

    # The methods that `siamese-ros bench` times.
    STAGES: ClassVar = {"register": "_register_pair", "network": "_network.run"}

    def __init__(self, **settings: Any) -> None:
        self.settings = FuserSettings(**settings)
        check_backend(self.settings)
        model = load_fusion_model(self.settings.model)
        self._network = FusionNetwork(model, self.settings, reject_mismatches=self.settings.align)
        self._registration_state = _RegistrationState()
        self._temporal_state: TemporalState | None = None
        self._fallback: SingleCameraFallback | None = None

    @property
    def backend(self) -> str:
        """`tensorrt` or `onnxruntime`. Empty until the first pair, whose size the engine needs."""
        return self._network.backend

    def fuse(
        self, first: np.ndarray, second: np.ndarray, calibration: RigCalibration | None = None
    ) -> Fused:
        """Fuse two grey or BGR images of uint8, uint16 or float32. The first call aligns them."""
        pair = ImagePair.from_images(first, second, MAX_STREAM_PIXELS)
        registration, registration_state = self._register_pair(
            pair, calibration, self._registration_state
        )
        fused, temporal_state = self._blend_pair(pair.near, registration, self._temporal_state)
        fallback = _update_fallback(pair, registration, self._fallback)

        self._registration_state = registration_state
        self._temporal_state = temporal_state
        self._fallback = fallback
        return replace(fused, image=fused.image.reshape(first.shape))

    def fuse_stack(
        self, images: Iterable[np.ndarray], calibration: RigCalibration | None = None
    ) -> Fused:
        """Fuse two or more still `images`, ordered by focus distance, in the frame of the first.

        The result's weight ranges from 255, for a pixel of the first image, to 0 for one of the
        last. `calibration` applies only to a stack of two.
        """
        remaining = iter(images)
        first = next(remaining, np.empty(0))
        image, previous, all_aligned, pair_count = first, first, True, 0
        registration: Registration | None = None
        source_age = np.empty(0)  # 255 * (latest index - index of the pixel's source image)
        for pair_count, current in enumerate(remaining, 1):
            # Register to the previous image, whose blur is the most similar, in the first's frame.
            if registration:
                previous = registration.resample_far(validate_image(previous))
            pair = ImagePair.from_images(previous, current, MAX_STILL_PIXELS)
            registration, state = self._register_pair(pair, calibration, _RegistrationState())
            fused, temporal_state = self._blend_pair(validate_image(image), registration, None)
            image, weights = fused.image, fused.weight_map
            all_aligned &= fused.aligned
            source_age = (source_age / np.float32(255) + 1) * weights if pair_count > 1 else weights
        if not pair_count:
            raise InputError("`images` has fewer than 2 entries; expected at least two images")

        self._registration_state, self._temporal_state = state, temporal_state
        weights = cv2.convertScaleAbs(source_age, alpha=1 / pair_count)
        return Fused(image.reshape(first.shape), weights, all_aligned)

    def warp_far_image(self, second: np.ndarray) -> np.ndarray | None:
        """Return `second` in the frame of the first camera, with 0 outside its field of view.

        The result is None if no pair with a second image of this size has been aligned.
        """
        far = validate_image(second)
        if not self.settings.align:
            return second
        warp_state, fallback = self._registration_state.warp, self._fallback
        warp_field = warp_state.warp_field if warp_state else None
        if fallback is None or warp_field is None or get_size(far) != fallback.far_size:
            return None
        image = fallback.warp_image(far, warp_field)
        return image if image.shape[2] > 1 else image[..., 0]

    def _register_pair(
        self, pair: ImagePair, calibration: RigCalibration | None, state: _RegistrationState
    ) -> tuple[Registration | None, _RegistrationState]:
        """Return the registration of `pair`, or None if it fails, and the next `state`."""
        if not self.settings.align:
            return Registration.from_aligned_pair(pair), state
        score, warp_state = update_warp(pair, calibration, state.warp)
        if score is None:
            return None, _RegistrationState(warp_state, state.photometry)
        photometric_state = update_photometry(score, state.photometry)
        registration = Registration.from_estimates(pair, score, photometric_state.model)
        return registration, _RegistrationState(warp_state, photometric_state)

    def _blend_pair(
        self, near: np.ndarray, registration: Registration | None, state: TemporalState | None
    ) -> tuple[Fused, TemporalState | None]:
        """Return `near` (H, W, C) fused with the registered far image, and the next `state`."""
        if registration is None:
            return Fused.from_single_image(near), state
        image, weights, state = self._network.fuse_images(near, registration, state)
        return Fused(image, weights), state


def _update_fallback(
    pair: ImagePair, registration: Registration | None, previous: SingleCameraFallback | None
) -> SingleCameraFallback | None:
    if registration is None:
        return previous
    return SingleCameraFallback.from_pair(pair, registration.photometry)
