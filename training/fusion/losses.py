"""The fusion paper's hybrid loss."""

import torch
from torch import Tensor
from torch.nn import functional

_SSIM_C1, _SSIM_C2 = 0.01**2, 0.03**2


def compute_ssim_loss(x: Tensor, y: Tensor) -> Tensor:
    """Return 1 minus the mean SSIM of the maps `x` and `y` (B, 1, H, W), over 8x8 windows."""
    moments = functional.avg_pool2d(torch.cat([x, y, x * x + y * y, x * y], 1), 8, 4)
    mean_x, mean_y, squares, product = moments.unbind(1)
    mean_squares, mean_product = mean_x**2 + mean_y**2, mean_x * mean_y
    luminance = (2 * mean_product + _SSIM_C1) / (mean_squares + _SSIM_C1)
    structure = (2 * (product - mean_product) + _SSIM_C2) / (squares - mean_squares + _SSIM_C2)
    return 1 - (luminance * structure).mean()


def compute_hybrid_loss(stage_logits: list[Tensor], target: Tensor) -> dict[str, Tensor]:
    """Return the BCE and SSIM losses against `target`, summed over the decoder stages."""
    stages = [
        (logits, functional.avg_pool2d(target, target.shape[3] // logits.shape[3]))
        for logits in stage_logits
    ]
    return {
        "bce": sum(functional.binary_cross_entropy_with_logits(*stage) for stage in stages),
        "ssim": sum(compute_ssim_loss(logits.sigmoid(), expected) for logits, expected in stages),
    }
