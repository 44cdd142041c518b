"""Fusion quality metrics. The paper's four metrics follow the 2012 toolbox of Liu et al."""

from dataclasses import dataclass

import cv2
import numpy as np

from siamese_ros.arrays import check_image, convert_to_grey
from siamese_ros.errors import InputError

_GREY_FROM_BGR = np.array([0.114020904255103, 0.587043074451121, 0.298936021293775])
_PSNR_REGION = np.s_[32:-32, 32:-32]
MIN_SIDE_PX = 8
METRIC_NAMES = ("Q_NMI", "Q_AB/F", "Q_Y", "Q_CB")  # In the field order of `FusionScore`.


@dataclass(frozen=True)
class FusionScore:
    """Metrics for which higher is better. They use the unwarped inputs, so they penalise a warp."""

    q_nmi: float
    q_abf: float
    q_y: float
    q_cb: float


def score_fusion(source_a: np.ndarray, source_b: np.ndarray, fused: np.ndarray) -> FusionScore:
    """Score `fused` against `source_a` and `source_b`, after rounding all three to 8-bit grey."""
    images = [_quantise_to_grey(image) for image in (source_a, source_b, fused)]
    if len({image.shape for image in images}) > 1 or min(images[0].shape) < MIN_SIDE_PX:
        sizes = ", ".join(f"{image.shape[1]}x{image.shape[0]}" for image in images)
        raise InputError(
            f"the images are {sizes}; expected one size of at least {MIN_SIDE_PX}x{MIN_SIDE_PX}"
        )
    return FusionScore(
        q_nmi=_compute_q_nmi(*images),
        q_abf=_compute_q_abf(*images),
        q_y=_compute_q_y(*images),
        q_cb=_compute_q_cb(*images),
    )


def compute_psnr(image: np.ndarray, reference: np.ndarray) -> float:
    """Return the PSNR of `image` against `reference` in dB, excluding a 32 px border."""
    return cv2.PSNR(image[_PSNR_REGION], reference[_PSNR_REGION])


def compute_chroma_retention(fused: np.ndarray, near: np.ndarray) -> float:
    """Return the fraction of the chroma of `near` that `fused` retains."""
    fused_chroma, near_chroma = (
        image - convert_to_grey(image).astype(np.float32)[..., None] for image in (fused, near)
    )
    return float((fused_chroma * near_chroma).sum() / (near_chroma * near_chroma).sum())


def _quantise_to_grey(image: np.ndarray) -> np.ndarray:
    check_image(image, allow_float=True)
    white_level = 1 if image.dtype == np.float32 else np.iinfo(image.dtype).max
    pixels = np.atleast_3d(image).clip(0, white_level) * (255 / white_level)
    return np.floor((pixels @ _GREY_FROM_BGR if pixels.shape[2] == 3 else pixels[..., 0]) + 0.5)


def _normalise_range(grey: np.ndarray) -> np.ndarray:
    return np.floor((grey - grey.min()) / max(np.ptp(grey), 1) * 255 + 0.5)


def _divide_with_default(
    numerator: np.ndarray, denominator: np.ndarray, default: float
) -> np.ndarray:
    quotient = np.full(np.shape(numerator), default)
    return np.divide(numerator, denominator, out=quotient, where=denominator != 0)


def _compute_min_max_ratio(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _divide_with_default(np.minimum(x, y), np.maximum(x, y), 1.0)


def _compute_q_nmi(source_a: np.ndarray, source_b: np.ndarray, fused: np.ndarray) -> float:
    def compute_entropy(values: np.ndarray) -> float:
        histogram = np.bincount(values.astype(int).ravel()) / values.size
        probabilities = histogram[histogram > 0]
        return float(-(probabilities * np.log2(probabilities)).sum())

    def compute_nmi(source: np.ndarray) -> float:
        marginal_sum = compute_entropy(source) + compute_entropy(normalised_fused)
        if not marginal_sum:
            return 1.0
        return 2 - 2 * compute_entropy(source * 256 + normalised_fused) / marginal_sum

    normalised_fused = _normalise_range(fused)
    return compute_nmi(_normalise_range(source_a)) + compute_nmi(_normalise_range(source_b))


def _compute_q_abf(source_a: np.ndarray, source_b: np.ndarray, fused: np.ndarray) -> float:
    def compute_gradient(grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dx = cv2.Sobel(grey, -1, 1, 0, borderType=cv2.BORDER_CONSTANT)
        dy = cv2.Sobel(grey, -1, 0, 1, borderType=cv2.BORDER_CONSTANT)
        return np.maximum(np.hypot(dx, dy), 1e-5), np.arctan(dy / np.where(dx == 0, 1e-5, dx))

    fused_magnitude, fused_angle = compute_gradient(fused)
    preservation, weights = [], []
    for magnitude, angle in map(compute_gradient, (source_a, source_b)):
        magnitude_ratio = _compute_min_max_ratio(magnitude, fused_magnitude)
        angle_similarity = abs(abs(angle - fused_angle) - np.pi / 2) / (np.pi / 2)
        magnitude_term = 1 / (1 + np.exp(-10 * (magnitude_ratio - 0.5)))
        preservation.append(magnitude_term / (1 + np.exp(-20 * (angle_similarity - 0.75))))
        weights.append(magnitude)
    return float(np.average(preservation, axis=0, weights=weights).mean())


def _compute_q_y(source_a: np.ndarray, source_b: np.ndarray, fused: np.ndarray) -> float:
    def compute_mean(x: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(x, (7, 7), 1.5)[3:-3, 3:-3]

    def compute_covariance(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        covariance = compute_mean(x * y) - compute_mean(x) * compute_mean(y)
        # Without this threshold, a constant window yields a ratio of two rounding errors.
        return np.where(abs(covariance) < 1e-8, 0, covariance)

    def compute_ssim(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        mean_x, mean_y, epsilon = compute_mean(x), compute_mean(y), 2e-16
        numerator = (2 * mean_x * mean_y + epsilon) * (2 * compute_covariance(x, y) + epsilon)
        variance_sum = compute_covariance(x, x) + compute_covariance(y, y)
        return numerator / ((mean_x**2 + mean_y**2 + epsilon) * (variance_sum + epsilon))

    ssim_a, ssim_b = compute_ssim(source_a, fused), compute_ssim(source_b, fused)
    variance_a = compute_covariance(source_a, source_a)
    variance_b = compute_covariance(source_b, source_b)
    weight_a = _divide_with_default(variance_a, variance_a + variance_b, 0.5)
    weighted_ssim = weight_a * ssim_a + (1 - weight_a) * ssim_b
    is_redundant = compute_ssim(source_a, source_b) >= 0.75
    return float(np.where(is_redundant, weighted_ssim, np.maximum(ssim_a, ssim_b)).mean())


def _compute_q_cb(source_a: np.ndarray, source_b: np.ndarray, fused: np.ndarray) -> float:
    frequency_y, frequency_x = (np.fft.fftfreq(side, 1 / side) for side in source_a.shape)
    radius = np.hypot(frequency_y[:, None], frequency_x) / 15
    sensitivity = np.exp(-((radius / 15.3870) ** 2)) - 0.7622 * np.exp(-((radius / 1.3456) ** 2))

    def blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
        kernel = np.exp(-((np.arange(-15, 16) / sigma) ** 2) / 2) / (sigma * np.sqrt(2 * np.pi))
        return cv2.sepFilter2D(image, -1, kernel, kernel, borderType=cv2.BORDER_CONSTANT)

    def compute_masked_contrast(grey: np.ndarray) -> np.ndarray:
        filtered = np.fft.ifft2(np.fft.fft2(_normalise_range(grey)) * sensitivity).real.copy()
        ratio = _divide_with_default(blur_image(filtered, 2), blur_image(filtered, 4), 1.0)
        contrast = abs(ratio - 1)
        return contrast**3 / (contrast**2 + 1e-4)

    contrast_a, contrast_b, contrast_f = map(compute_masked_contrast, (source_a, source_b, fused))
    weight_a = _divide_with_default(contrast_a**2, contrast_a**2 + contrast_b**2, 0.5)
    preservation_a = _compute_min_max_ratio(contrast_a, contrast_f)
    preservation_b = _compute_min_max_ratio(contrast_b, contrast_f)
    return float((weight_a * preservation_a + (1 - weight_a) * preservation_b).mean())
