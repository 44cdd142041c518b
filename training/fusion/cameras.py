"""Training samples for the shipped network: a scene as two dissimilar cameras record it."""

from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from siamese_ros.fusion.noise import estimate_noise_sigma
from siamese_ros.simulation.textures import generate_smooth_noise
from training.fusion.objects import MaskedPhoto
from training.fusion.scenes import sample_scene, sample_smooth_field, translate_image

_MAX_LOW_NOISE_SIGMA = 1.3 / 255
_HIGH_NOISE_SIGMA_RANGE = (2.2 / 255, 7 / 255)
_MAX_JPEG_QUALITY = 100  # a higher quality disables compression


def sample_rig_pair(photos: Sequence[MaskedPhoto], rng: Generator) -> dict[str, np.ndarray]:
    """Return a greyscale pair, its noise levels, its ground-truth maps and the target image."""
    scene, lens = sample_scene(photos, rng)
    first, second, target, decision = scene.first, scene.second, scene.all_in_focus, scene.decision
    if rng.random() < 0.3:  # residual lens blur
        blur_image = partial(cv2.GaussianBlur, ksize=(0, 0), sigmaX=rng.uniform(0.4, 1))
        first, second, target = map(blur_image, (first, second, target))

    sigmas = _sample_noise_sigmas(rng)
    if is_noisy := max(sigmas) > _MAX_LOW_NOISE_SIGMA:
        # Where the noise exceeds the blur error, the optimal map favours the less noisy image.
        first_error, second_error = (
            cv2.blur((image - target) ** 2, (7, 7)) + sigma**2
            for image, sigma in zip((first, second), sigmas, strict=True)
        )
        decision = second_error / (first_error + second_error + 1e-9)
    if rng.random() < 0.5:  # residual geometric and photometric alignment error
        second = translate_image(second, rng.normal(0, rng.uniform(0, 0.5) * lens.tolerance_px, 2))
        # Veiling glare from outside the blur disk grows with the blur radius.
        strength = rng.uniform(0, 1) * (1 + lens.radius_px / 12)
        shading = 0.04 * sample_smooth_field(rng) + 0.03 * generate_smooth_noise(
            rng, second.shape, 40
        )
        gamma, gain = np.exp(strength * rng.normal(0, 0.08, 2)).tolist()
        second = (second.clip(1e-3) ** gamma * gain * np.exp(strength * shading)).clip(max=1)
        target = second + decision * (first - second)
    mismatch = scene.mismatch
    if rng.random() < 0.12:
        second, clipped_mask = _clip_intensities(second, rng)
        mismatch = np.maximum(mismatch, clipped_mask)
    if rng.random() < 0.06:  # unsharp masking, which does not undo defocus
        high_pass = second - cv2.GaussianBlur(second, (0, 0), rng.uniform(0.8, 2))
        second = second + rng.uniform(0.3, 2) * high_pass
    target = target + mismatch * (first - target)

    is_uncompressed = is_noisy and rng.random() < 0.7
    quality = _MAX_JPEG_QUALITY + 1 if is_uncompressed else int(rng.integers(70, 120))
    second_quality = int(rng.integers(8, 50)) if rng.random() < 0.06 else quality
    pair = [
        _simulate_sensor(first, sigmas[0], quality, rng),
        _simulate_sensor(second, sigmas[1], second_quality, rng),
    ]
    levels = np.array([estimate_noise_sigma(image, 255) for image in pair]) * rng.lognormal(
        0, 0.12, 2
    )
    if rng.random() < 0.6:  # a full image has flatter regions than this crop, so a lower estimate
        levels = np.minimum(levels, 255 * np.array(sigmas) + 0.3)
    return {
        "noise": levels.astype(np.float32),
        "pair": np.stack(pair)[:, None] / np.float32(255),
        "target_maps": np.stack([decision, mismatch]).astype(np.float32),
        "target_image": target[None].astype(np.float32),
    }


def _clip_intensities(image: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Clip the highlights or shadows of `image`. Return it with a mask of large local errors."""
    level = float(np.quantile(image, rng.uniform(0.1, 0.9)))
    clipped = np.minimum(image, level) if rng.random() < 0.65 else np.maximum(image, level)
    return clipped, cv2.blur(abs(image - clipped), (7, 7)) > 0.03


def _sample_noise_sigmas(rng: Generator) -> list[float]:
    """Return the noise σ of the two cameras: both low, both high, or unequal."""
    low, high = rng.uniform(0, _MAX_LOW_NOISE_SIGMA), rng.uniform(*_HIGH_NOISE_SIGMA_RANGE)
    combinations = [[low, low], [high, high], [low, high], [high, low]]
    return combinations[rng.choice(4, p=[0.75, 0.12, 0.1, 0.03])]


def _simulate_sensor(image: np.ndarray, sigma: float, quality: int, rng: Generator) -> np.ndarray:
    """Add noise of `sigma` to `image`, quantise it to 8 bits, and compress it at JPEG `quality`."""
    noise = rng.standard_normal(image.shape, np.float32)
    if rng.random() < 0.35:  # demosaicing and resampling correlate the noise spatially
        noise = cv2.GaussianBlur(noise, (5, 5), rng.uniform(0.35, 0.8))
        noise /= noise.std()
    quantised = np.clip(255 * (image + sigma * noise) + 0.5, 0, 255).astype(np.uint8)
    if quality > _MAX_JPEG_QUALITY:
        return quantised
    _, jpeg = cv2.imencode(".jpg", quantised, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE)
