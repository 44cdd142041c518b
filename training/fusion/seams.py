"""Conversion of the network's logits to a decision map without visible seams.

A seam is visible where the images differ in intensity and no detail masks the transition. All maps
have shape (1, 1, H, W). Coarse maps have one cell per 4x4 logits.
"""

import torch
from torch import Tensor
from torch.nn import functional

_VISIBILITY_THRESHOLD = 0.3  # grey levels between adjacent cells, in regions without detail
_DETAIL_MASKING_GAIN = 0.8  # increase of that threshold per squared grey level of detail
_MAX_SEAM_WIDTH_CELLS = 14
_SHARPENING_GAIN = 6.0
_HIGH_NOISE_SIGMA = 1.2  # grey levels


def resize_map(image: Tensor, size: tuple) -> Tensor:
    """Resize `image`, of shape (1, 1, H, W) or (H, W), bilinearly to (1, 1, *size)."""
    batch = image[None, None] if image.dim() == 2 else image
    return functional.interpolate(batch, size, mode="bilinear")


def compute_noise_attenuation(noise: Tensor) -> Tensor:
    """Return a factor that falls from 1 to 0 as the larger `noise` level rises.

    Noise resembles detail, and noisy images benefit from averaging.
    """
    return 1 / (1 + (noise.amax() / _HIGH_NOISE_SIGMA) ** 4)


def compute_max_gradient(difference: Tensor, detail: Tensor) -> Tensor:
    """Return the largest invisible change of the decision per cell. All maps are coarse."""
    # The filters respond to the image border as an edge.
    detail = functional.pad(detail[..., 1:-1, 1:-1], (1, 1, 1, 1), "replicate")
    threshold = _VISIBILITY_THRESHOLD + _DETAIL_MASKING_GAIN * detail * detail
    return (threshold / (_smooth_map(difference.abs()) + 1e-3)).clamp(1 / _MAX_SEAM_WIDTH_CELLS, 1)


def compute_decision_logits(
    logits: Tensor,
    offset: Tensor,
    max_gradient: Tensor,
    noise_attenuation: Tensor,
    reject_mismatches: Tensor,
) -> Tensor:
    """Return the logits of the decision map. `offset` is a 2D array of any size, added to `logits`.

    The logits are sharpened to a near-binary decision, which excludes the blurred image. Where
    `max_gradient` indicates a visible seam, they are smoothed instead. If `reject_mismatches` is 1,
    the transition is also feathered into the far region, so the near region stays unblended.
    """
    size, coarse = logits.shape[2:], functional.avg_pool2d(logits, 4)
    local_weight = resize_map(max_gradient, size)
    smoothed = resize_map((1 - max_gradient) * _smooth_map(coarse), offset.shape)
    logits = local_weight * logits + resize_map(smoothed + offset, size)
    sharpening = _SHARPENING_GAIN * noise_attenuation * local_weight * local_weight
    sharpened = logits * (1 + sharpening + 0.5 * logits * logits)

    weight = (2 * (coarse + resize_map(offset, coarse.shape[2:]))).sigmoid() * reject_mismatches
    for _ in range(_MAX_SEAM_WIDTH_CELLS - 1):
        feathered = functional.max_pool2d(weight, 3, 1, 1) - max_gradient
        weight = torch.maximum(weight, feathered)
    min_weight = resize_map(feathered.relu(), size)
    return torch.maximum(sharpened, (min_weight / (1 - min_weight) + 1e-30).log())


def _smooth_map(cells: Tensor) -> Tensor:
    return functional.avg_pool2d(cells, 3, 1, 1, count_include_pad=False)
