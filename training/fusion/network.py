"""The fusion paper's Siamese U-Net, in the paper's configuration and a lightweight one.

Both take pairs (B, 2, C, H, W) in [0, 1], and return logits of the decision map M, which is 1
where the first image is sharper.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from siamese_ros.simulation.defocus import apply_disk_blur

_PYRAMID_GRID_SIZES = (1, 2, 3, 6)


def _make_conv_bn(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels))


def _resize_bilinear(x: Tensor, size: Sequence[int]) -> Tensor:
    return functional.interpolate(x, size, mode="bilinear")


def upsample_2x(x: Tensor) -> Tensor:
    """Upsample `x` (B, C, H, W) bilinearly to (B, C, 2H, 2W)."""
    return functional.interpolate(x, scale_factor=2.0, mode="bilinear")


class ResBlock(nn.Module):
    """Two convolutions with a residual connection, which `shortcut=False` ablates.

    If `separable`, the first convolution is depthwise and the second is pointwise.
    """

    def __init__(self, channels: int, separable: bool, shortcut: bool) -> None:
        super().__init__()
        first = _make_conv_bn(channels, channels, groups=channels if separable else 1)
        second = _make_conv_bn(channels, channels, 1 if separable else 3)
        self.body, self.shortcut = nn.Sequential(first, nn.ReLU(), second), shortcut

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + x if self.shortcut else self.body(x)).relu()


class PyramidPooling(nn.Module):
    """The global perception fusion module, which appends context pooled to 1x1 up to 6x6 cells."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Conv2d(channels, channels // 4, 1) for _ in _PYRAMID_GRID_SIZES
        )

    def forward(self, x: Tensor) -> Tensor:
        # Adaptive pooling cannot be exported with dynamic shapes, so resize to a fixed shape first.
        resized = _resize_bilinear(x, (24, 24))
        pyramid = (functional.avg_pool2d(resized, 24 // size) for size in _PYRAMID_GRID_SIZES)
        context = [
            _resize_bilinear(level(pooled).relu(), x.shape[2:])
            for level, pooled in zip(self.levels, pyramid, strict=True)
        ]
        return torch.cat([x, *context], 1)


class UNet(nn.Module):
    """A U-Net with four encoder stages, shared by both images, and four decoder stages."""

    def __init__(
        self,
        in_channels: int,
        widths: Sequence[int],
        separable: bool,
        branch_count: int = 2,
        residual: bool = True,
        pooling: bool = True,
        out_channels: int | None = None,
    ) -> None:
        super().__init__()
        kernel_size = 1 if separable else 3

        def make_stage(in_width: int, width: int, kernel: int, stride: int = 1) -> nn.Sequential:
            conv = _make_conv_bn(in_width, width, kernel, stride)
            return nn.Sequential(conv, nn.ReLU(), ResBlock(width, separable, residual))

        self.encoder = nn.ModuleList([make_stage(in_channels, widths[0], kernel_size)])
        self.encoder.extend(make_stage(widths[i - 1], widths[i], 3, 2) for i in (1, 2, 3))
        self.bridge = PyramidPooling(branch_count * widths[3]) if pooling else nn.Identity()
        bridge_channels = branch_count * widths[3] * (2 if pooling else 1)
        self.decoder = nn.ModuleList([make_stage(bridge_channels, widths[3], kernel_size)])
        decoder_widths = out_channels or widths[0], *widths[1:]
        self.decoder.extend(
            make_stage(widths[i + 1] + branch_count * widths[i], decoder_widths[i], kernel_size)
            for i in (2, 1, 0)
        )

    def encode(self, x: Tensor) -> list[Tensor]:
        """Return the features of every encoder stage, finest first."""
        features = []
        for stage in self.encoder:
            features.append(x := stage(x))
        return features

    def decode(self, skips: list[Tensor]) -> list[Tensor]:
        """Return every decoder stage's features, coarsest first. `skips` holds all branches."""
        features = [self.decoder[0](self.bridge(skips[3]))]
        for stage, skip in zip(self.decoder[1:], skips[2::-1], strict=True):
            features.append(stage(torch.cat([upsample_2x(features[-1]), skip], 1)))
        return features


class PaperNetwork(nn.Module):
    """The paper's network (`width` 32), for colour images whose sides are multiples of 8."""

    def __init__(
        self, width: int = 32, siamese: bool = True, residual: bool = True, pooling: bool = True
    ) -> None:
        super().__init__()
        widths, self.siamese = [width * 2**i for i in range(4)], siamese
        self.unet = UNet(
            in_channels=3 if siamese else 6,
            widths=widths,
            separable=False,
            branch_count=2 if siamese else 1,
            residual=residual,
            pooling=pooling,
        )
        self.heads = nn.ModuleList(
            nn.Conv2d(channels, 1, 7, padding=3) for channels in widths[::-1]
        )

    def forward(self, pairs: Tensor) -> list[Tensor]:
        """Return the logits (B, 1, H, W) of the four decoder stages, the final stage last."""
        if self.siamese:
            skips = [torch.cat(x.chunk(2), 1) for x in self.unet.encode(torch.cat(pairs.unbind(1)))]
        else:
            skips = self.unet.encode(pairs.flatten(1, 2))
        stages = zip(self.heads, self.unet.decode(skips), strict=True)
        return [_resize_bilinear(head(x), pairs.shape[3:]) for head, x in stages]


def _make_difference_filters() -> Tensor:
    """Return filters (12, 2, 7, 7) that subtract a blurred image from its counterpart or itself.

    Where the first image is a blurred copy of the second, one of the first six responds near zero.
    """
    impulse = np.pad(np.ones((1, 1), np.float32), 7)
    identity, *disks = (
        apply_disk_blur(impulse, radius)[4:-4, 4:-4] for radius in (0, 0.8, 1.3, 1.9, 2.6, 3.4)
    )
    zeros, high_passes = 0 * identity, [identity - disks[1], identity - disks[4]]
    filters = [(identity, -disk) for disk in (identity, *disks)]
    filters += [(-disk, identity) for disk in disks[1::2]]
    for high_pass in high_passes:
        filters += [(high_pass, zeros), (zeros, high_pass)]
    return torch.tensor(np.array(filters))


def _compute_min_residual(differences: Tensor) -> Tensor:
    """Return the local mean of `abs(differences)`, minimised over the blur radii (channels)."""
    return functional.avg_pool2d(differences.abs(), 3, 1, 1).amin(1, keepdim=True)


@dataclass(frozen=True)
class Prediction:
    """Output maps (B, 1, H / 2, W / 2). `coarse_logits` and `difference` have a lower resolution.

    `detail_ratio` ranges from -1 (fine detail only in the second image) to 1 (only in the first).
    `detail_level` is the larger of the two detail energies, as the σ of noise with equal energy.
    `difference` is the first image minus the second, at H / 4.
    """

    coarse_logits: Tensor
    focus_logits: Tensor
    mismatch_logits: Tensor
    detail_ratio: Tensor
    detail_level: Tensor
    difference: Tensor


class ShippedNetwork(nn.Module):
    """The lightweight network, for greyscale images whose sides are multiples of 32.

    It also takes the noise level (B, 2) of both images, and predicts two logits per pixel. The
    first is for M. The second is for a mismatch: the second image shows different content, due to
    parallax or motion, and must not be used regardless of its sharpness.

    The U-Net starts at quarter resolution. Its inputs are the energies of learned band-pass
    filters, shared by both images, and the image differences under several blur radii. The
    finest energies then localise the edges.
    """

    WIDTHS, OUTPUT_WIDTH = (32, 32, 48, 64), 16

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Parameter(torch.randn(16, 1, 4, 4) / 4)
        self.register_buffer("comparisons", _make_difference_filters(), persistent=False)
        self.unet = UNet(
            in_channels=48,
            widths=self.WIDTHS,
            separable=True,
            branch_count=1,
            pooling=False,
            out_channels=self.OUTPUT_WIDTH,
        )
        del self.unet.encoder[0][-1]  # the slowest block, which `filters` makes redundant
        self.coarse_head = nn.Conv2d(self.WIDTHS[2], 2, 1)
        self.head = nn.Conv2d(self.OUTPUT_WIDTH, 3, 1)
        self.fine_mix = nn.Parameter(torch.zeros(1, 16, 1, 1))

    def forward(self, pairs: Tensor, noise: Tensor) -> list[Tensor]:
        """Return mid-decoder logits (B, 2, H / 8, W / 8) and final logits (B, 2, H / 2, W / 2)."""
        prediction = self.predict_maps(pairs[:, 0], pairs[:, 1], noise)
        return [
            upsample_2x(prediction.coarse_logits),
            torch.cat([prediction.focus_logits, prediction.mismatch_logits], 1),
        ]

    def predict_maps(self, first: Tensor, second: Tensor, noise: Tensor) -> Prediction:
        """Return the logits and seam-smoothing inputs for `first` and `second` (B, 1, H, W)."""
        first_fine, first_bands = self._compute_energies(first)
        second_fine, second_bands = self._compute_energies(second)
        box = first.new_full((1, 1, 4, 4), 1 / 16)  # faster than pooling in ONNX Runtime
        downsampled = torch.cat([functional.conv2d(x, box, stride=4) for x in (first, second)], 1)
        differences = functional.conv2d(downsampled, self.comparisons, padding=3)
        blur_differences = differences[:, :6]
        high_pass = blur_differences - functional.avg_pool2d(blur_differences, 5, 1, 2)
        min_residuals = map(_compute_min_residual, (blur_differences, high_pass))
        residuals = torch.cat([differences.abs(), *min_residuals], 1) + 2e-3
        noise_floors = ((noise[..., None, None] + 0.2) / 255).expand_as(downsampled)
        # The fourth root compresses contrast almost like a logarithm, in a quarter of the time.
        features = torch.cat([first_bands, second_bands, residuals, noise_floors], 1).sqrt().sqrt()
        stages = self.unet.decode(self.unet.encode(features))
        # Without the split, ONNX Runtime would upsample a full block of 16 channels.
        focus, mismatch, gain = map(upsample_2x, self.head(stages[-1]).split(1, 1))
        detail_ratio = (first_fine - second_fine) / (first_fine + 4e-3 + second_fine)
        norms = self._compute_band_filters().square().sum((1, 2, 3)).sqrt()
        noise_response = (self.fine_mix.exp().flatten() * norms).mean() / (2 * np.pi) ** 0.5
        return Prediction(
            coarse_logits=self.coarse_head(stages[1]),
            detail_level=first_fine.maximum(second_fine) / noise_response,
            focus_logits=focus + gain * detail_ratio,
            mismatch_logits=mismatch,
            detail_ratio=detail_ratio,
            difference=blur_differences[:, :1],
        )

    def _compute_band_filters(self) -> Tensor:
        return self.filters - self.filters.mean((2, 3), keepdim=True)

    def _compute_energies(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the total (B, 1, H / 2, W / 2) and per-band (B, 16, H / 4, W / 4) energies."""
        filters = self._compute_band_filters()
        energy = functional.conv2d(images, filters, stride=2, padding=1).relu()
        # A 2x2 mean plus an offset, as a depthwise convolution: the fastest form in ONNX Runtime.
        box, offset = filters.new_full((16, 1, 2, 2), 0.25), filters.new_full((16,), 1e-3)
        pooled = functional.conv2d(energy, box, offset, stride=2, groups=16)
        return functional.conv2d(energy, self.fine_mix.exp() / 16), pooled
