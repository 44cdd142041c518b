"""The exported fusion graph: the shipped network with its preprocessing and postprocessing."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from training.fusion.network import ShippedNetwork
from training.fusion.seams import (
    compute_decision_logits,
    compute_max_gradient,
    compute_noise_attenuation,
    resize_map,
)

DYNAMIC_AXES = {
    **{name: {0: "height", 1: "width", 2: "channels"} for name in ("near", "far", "image")},
    **{name: {0: "rows", 1: "columns"} for name in ("last_logits", "logits")},
    **{name: {0: "cells_down", 1: "cells_across"} for name in ("rate", "least")},
    "decision": {0: "height", 1: "width"},
}
OUTPUT_NAMES = ["image", "decision", "logits"]

_LUMA_WEIGHTS = (0.114, 0.587, 0.299)
_MAX_LOGIT = 6.0
# Training weights the finest detail for smooth target maps. Real contours need a higher gain.
_FINE_DETAIL_GAIN = 4.0


class DeployedNetwork(nn.Module):
    """A graph from two registered uint8 images (H, W, C) to their uint8 fusion and decision map.

    The parameters of `forward` are the ONNX input names:

    - `last_logits` is the previous pair's `logits` output. Its shape sets the resolution: the
      images are downscaled by the smallest integer factor that fits them into twice that shape.
    - `rate` is the per-cell smoothing factor: 0 keeps `last_logits`, and 1 replaces them.
    - `least` is the per-cell minimum logit. The logits are offset so that -6 maps to it.
    - `wary` is 1 to select `near` wherever `far` mismatches, or 0 for images known to match.
    """

    def __init__(self, network: ShippedNetwork) -> None:
        super().__init__()
        self.network = network.eval()

    def forward(
        self,
        near: Tensor,
        far: Tensor,
        last_logits: Tensor,
        rate: Tensor,
        least: Tensor,
        noise: Tensor,
        wary: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        near, far = near.float(), far.float()
        (height, width, channels), (rows, columns) = near.shape, last_logits.shape
        ratio_y, ratio_x = (height - 1) // (2 * rows), (width - 1) // (2 * columns)
        # This computes 1 + max(ratio_y, ratio_x). The built-in `max` would be traced as a constant.
        factor = 1 + (ratio_y + ratio_x + abs(ratio_y - ratio_x)) // 2
        padded_shape = 2 * rows * factor, 2 * columns * factor

        grey_images = (
            resize_map(_pad_image(_convert_to_grey(image), padded_shape), (2 * rows, 2 * columns))
            for image in (near, far)
        )
        prediction = self.network.predict_maps(*grey_images, noise[None])
        attenuation = compute_noise_attenuation(noise)
        focus = prediction.focus_logits + _FINE_DETAIL_GAIN * attenuation * prediction.detail_ratio
        logits = torch.maximum(focus, prediction.mismatch_logits * wary + _MAX_LOGIT * (wary - 1))
        delta = logits.clamp(-_MAX_LOGIT, _MAX_LOGIT) - last_logits
        logits = last_logits + resize_map(rate, (rows, columns)) * delta

        max_gradient = compute_max_gradient(
            255 * functional.avg_pool2d(prediction.difference, 2),
            255 * functional.avg_pool2d(prediction.detail_level, 4),
        )
        offset = least + _MAX_LOGIT
        decision_logits = compute_decision_logits(logits, offset, max_gradient, attenuation, wary)
        # Upsampling before the sigmoid keeps the edges sharp.
        decision = resize_map(decision_logits, padded_shape)[..., :height, :width].sigmoid()

        # ONNX Runtime is ten times slower at broadcasting along a short last axis.
        weights = functional.interpolate(decision, (height, width * channels)).view(near.shape)
        fused = far + weights * (near - far)
        return (
            _round_to_uint8(fused),
            _round_to_uint8(255 * decision.view(height, width)),
            logits[0, 0],
        )


def make_example_inputs(height: int, width: int) -> dict[str, Tensor]:
    """Return inputs for `DeployedNetwork`, with seeded random images of `height` by `width`."""
    generator = torch.Generator().manual_seed(0)
    near, far = torch.randint(256, (2, height, width, 3), generator=generator, dtype=torch.uint8)
    logits = torch.zeros(-(-height // 32) * 16, -(-width // 32) * 16)
    cells = torch.ones(len(logits) // 4, logits.shape[1] // 4)
    temporal = {"last_logits": logits, "rate": cells, "least": -_MAX_LOGIT * cells}
    return {"near": near, "far": far, **temporal, "noise": torch.ones(2), "wary": torch.ones(1)}


def _convert_to_grey(image: Tensor) -> Tensor:
    """Convert `image` (H, W, C) in [0, 255] to luma (H, W) in [0, 1]."""
    height, width, channels = image.shape
    weights = image.new_tensor([_LUMA_WEIGHTS])[:, :channels]
    luma = functional.linear(weights / (255 * weights.sum()), image.view(-1, channels))
    return luma.view(height, width)


def _pad_image(image: Tensor, shape: tuple) -> Tensor:
    padding = 0, shape[1] - image.shape[1], 0, shape[0] - image.shape[0]
    return functional.pad(image[None, None], padding, "replicate")


def _round_to_uint8(values: Tensor) -> Tensor:
    return (values + 0.5).to(torch.uint8)
