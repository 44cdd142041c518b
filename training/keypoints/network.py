"""The keypoint network: the layers of EdgePoint2 S64, followed by keypoint selection."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from siamese_ros.mapping.landmarks import DESCRIPTOR_LENGTH
from siamese_ros.matching.keypoint_extractor import KEYPOINT_INPUT_SIZE

KEYPOINT_COUNT = 512

_CHANNELS = (8, 24, 32)  # at strides 2, 8 and 32
_DESCRIPTOR_STRIDE_PX = 4
_NMS_RADIUS_PX = 2
_BORDER_PX = 4
_SUPPRESSED_LOGIT = -1e4


def _make_convolution(
    input_channels: int, output_channels: int, kernel: int = 3, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    return [
        nn.Conv2d(input_channels, output_channels, kernel, stride, 1, groups=groups, bias=False),
        nn.BatchNorm2d(output_channels),
    ]


def _upsample(features: Tensor, factor: float) -> Tensor:
    return functional.interpolate(features, scale_factor=factor, mode="bilinear")


class _ResidualBlock(nn.Module):
    def __init__(self, input_channels: int, output_channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_make_convolution(input_channels, output_channels),
            nn.ReLU(),
            *_make_convolution(output_channels, output_channels),
        )
        self.shortcut: nn.Module = nn.Identity()
        if input_channels != output_channels:
            self.shortcut = nn.Conv2d(input_channels, output_channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        return (self.body(features) + self.shortcut(features)).relu()


class KeypointNetwork(nn.Module):
    """Detects and describes the `KEYPOINT_COUNT` strongest keypoints of a standardised image.

    The layers are declared in the order of the published checkpoint. All shapes are fixed.
    """

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse = _CHANNELS
        total = sum(_CHANNELS)
        stem = nn.Sequential(
            *_make_convolution(1, fine, kernel=4, stride=2),
            nn.ReLU(),
            *_make_convolution(fine, fine),
            nn.ReLU(),
            _ResidualBlock(fine, fine),
        )
        self.backbone = nn.ModuleList(
            [stem, _ResidualBlock(fine, middle), _ResidualBlock(middle, coarse)]
        )
        self.mixer = nn.Conv2d(total, total, 1)
        self.context = nn.Sequential(*_make_convolution(total, total, groups=total // 16))
        self.projection = nn.Conv2d(total, DESCRIPTOR_LENGTH, 1)
        self.laterals = nn.ModuleList(nn.Conv2d(channels, fine, 1) for channels in _CHANNELS)
        self.detector = nn.Sequential(
            nn.Conv2d(fine, fine, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(fine, fine, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(fine, 4, 3, padding=1),
            nn.PixelShuffle(2),
        )
        interior = torch.zeros(KEYPOINT_INPUT_SIZE[::-1], dtype=torch.bool)
        interior[_BORDER_PX:-_BORDER_PX, _BORDER_PX:-_BORDER_PX] = True
        self.register_buffer("interior", interior, persistent=False)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return points (N, 2) in pixels, logits (N,) and unit descriptors (N, 64).

        `image` has the shape (1, 1, H, W). The strongest keypoint is first.
        """
        fine = self.backbone[0](image)
        pooled = functional.avg_pool2d(fine, 2)
        middle = self.backbone[1](functional.avg_pool2d(pooled, 2))
        coarse = self.backbone[2](functional.avg_pool2d(middle, 4))
        logit_map = self.detector(
            self.laterals[0](fine)
            + _upsample(self.laterals[1](middle), 4.0)
            + _upsample(self.laterals[2](coarse), 16.0)
        )
        points, logits = self._select_keypoints(logit_map)

        # The mixer is linear, so each level is mixed at its own resolution, before upsampling.
        weights = self.mixer.weight.split(_CHANNELS, dim=1)
        mixed = (
            functional.conv2d(pooled, weights[0], self.mixer.bias)
            + _upsample(functional.conv2d(middle, weights[1]), 2.0)
            + _upsample(functional.conv2d(coarse, weights[2]), 8.0)
        )
        features = _sample_bilinear(self.context(mixed).relu(), points)
        descriptors = features @ self.projection.weight[..., 0, 0].T + self.projection.bias
        return points, logits, functional.normalize(descriptors, dim=1)

    def _select_keypoints(self, logit_map: Tensor) -> tuple[Tensor, Tensor]:
        """Return the strongest local maxima, each refined by a parabola along x and along y."""
        width, side = KEYPOINT_INPUT_SIZE[0], 2 * _NMS_RADIUS_PX + 1
        maxima = functional.max_pool2d(logit_map, (1, side), 1, (0, _NMS_RADIUS_PX))
        maxima = functional.max_pool2d(maxima, (side, 1), 1, (_NMS_RADIUS_PX, 0))
        peaks = torch.where((logit_map >= maxima) & self.interior, logit_map, _SUPPRESSED_LOGIT)
        logits, indices = peaks.reshape(1, -1).topk(KEYPOINT_COUNT)
        logits, indices = logits[0], indices[0]
        # If the image has too few peaks, the remaining indices are arbitrary.
        indices = torch.where(logits > _SUPPRESSED_LOGIT, indices, _BORDER_PX * (width + 1))
        rows = torch.div(indices, width, rounding_mode="trunc")
        pixels = torch.stack([indices - rows * width, rows], dim=1).float()
        steps, values = torch.tensor([1, width]), logit_map.flatten()
        after, before = values[indices[:, None] + steps], values[indices[:, None] - steps]
        curvature = (2 * logits[:, None] - after - before).clamp(min=1e-6)
        return pixels + (0.5 * (after - before) / curvature).clamp(-0.5, 0.5), logits


def _sample_bilinear(feature_map: Tensor, points: Tensor) -> Tensor:
    """Return the features (N, C) at `points`. On a CPU, gathering is faster than GridSample."""
    width = KEYPOINT_INPUT_SIZE[0] // _DESCRIPTOR_STRIDE_PX
    rows = feature_map.permute(0, 2, 3, 1).reshape(-1, sum(_CHANNELS))
    cells = (points + 0.5) / _DESCRIPTOR_STRIDE_PX - 0.5
    corners = cells.floor()
    x, y = (cells - corners).unbind(1)
    weights = torch.stack([(1 - x) * (1 - y), x * (1 - y), (1 - x) * y, x * y], dim=1)
    first_indices = (corners[:, 1:] * width + corners[:, :1]).long()
    neighbours = rows[first_indices + torch.tensor([0, 1, width, width + 1])]
    return (weights[:, None] @ neighbours)[:, 0]
