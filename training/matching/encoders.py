"""Encoders from standardised images (B, C, H, W) to patch descriptors (B, D, rows, columns)."""

from collections.abc import Iterable
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torch.nn import functional

from siamese_ros.errors import InputError

BACKBONE = "mobilenetv3_large_100.ra_in1k"
_WEIGHTS_FILE_NAME = "model.safetensors"


class SqueezeExcite(nn.Module):
    """Channel attention from both average and max pooling."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.excite = nn.Sequential(
            nn.Conv2d(channels, channels // 4, 1), nn.ReLU(), nn.Conv2d(channels // 4, channels, 1)
        )

    def forward(self, x: Tensor) -> Tensor:
        pooled = x.mean((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
        return x * torch.sigmoid(self.excite(pooled[0]) + self.excite(pooled[1]))


class PaperEncoder(nn.Sequential):
    """Unpadded convolutions from 64x64 colour images to 4x4 patches, via sides 31, 29, 14 and 6."""

    def __init__(self, squeeze_excite: bool) -> None:
        layers: list[nn.Module] = []
        channels = 3
        for width, stride in ((16, 2), (16, 1), (32, 2), (64, 2)):
            layers.append(nn.Conv2d(channels, width, 3, stride, bias=False))
            channels = width
            layers += [nn.BatchNorm2d(channels), nn.ReLU()]
            if squeeze_excite:
                layers.append(SqueezeExcite(channels))
        super().__init__(*layers, nn.Conv2d(channels, channels, 3))

    def forward(self, images: Tensor) -> Tensor:
        return functional.normalize(super().forward(images))


class PretrainedEncoder(nn.Module):
    """A frozen stride-16 backbone. Descriptors concatenate whitened and learned features.

    The learned features are invariant to illumination. The whitened features preserve the fine
    differences between perceptually aliased locations, which training for that invariance removes.
    """

    TRUNK_CHANNELS, WHITENED_CHANNELS, LEARNED_CHANNELS, HIDDEN_CHANNELS = 24, 64, 64, 192

    def __init__(self, backbone_directory: str = "") -> None:
        """Load the backbone from `backbone_directory` or, if empty, from the Hugging Face hub."""
        super().__init__()
        if backbone_directory:
            weights_path = Path(backbone_directory, _WEIGHTS_FILE_NAME)
        else:
            weights_path = Path(hf_hub_download(f"timm/{BACKBONE}", _WEIGHTS_FILE_NAME))
        if not weights_path.is_file():
            raise InputError(f"{weights_path} is missing; expected the weights of timm/{BACKBONE}")
        model = timm.create_model(
            BACKBONE,
            pretrained=True,
            pretrained_cfg_overlay={"file": str(weights_path)},
            in_chans=1,
            features_only=True,
            out_indices=(2, 3),
        )
        blocks, (fine_channels, coarse_channels) = model.blocks, model.feature_info.channels()
        self.backbone = nn.Sequential(
            nn.Sequential(model.conv_stem, model.bn1, model.act1, blocks[0], blocks[1][0]),
            nn.Sequential(blocks[1][1], blocks[2]),
            nn.Sequential(blocks[3], blocks[4]),
        )
        self.backbone.requires_grad_(False).eval()
        self.whiten = nn.Conv2d(coarse_channels, self.WHITENED_CHANNELS, 1).requires_grad_(False)
        self.shrink = nn.Conv2d(fine_channels, 96, 2, 2)
        hidden_channels = self.HIDDEN_CHANNELS
        self.head = nn.Sequential(
            nn.BatchNorm2d(96 + coarse_channels),
            nn.Conv2d(96 + coarse_channels, hidden_channels, 1),
            nn.ReLU(),
            nn.Conv2d(hidden_channels, hidden_channels, 3, padding=1, groups=hidden_channels),
            nn.Conv2d(hidden_channels, hidden_channels, 1),
            nn.BatchNorm2d(hidden_channels),
            nn.ReLU(),
            nn.Conv2d(hidden_channels, self.LEARNED_CHANNELS, 1),
        )

    def train(self, mode: bool = True) -> "PretrainedEncoder":
        super().train(mode)
        self.backbone.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        return self.encode_deep(self.encode_trunk(images))

    def encode_trunk(self, images: Tensor) -> Tensor:
        """Return the features (B, `TRUNK_CHANNELS`, H / 4, W / 4) that both exits share."""
        return self.backbone[0](images)

    def encode_deep(self, features: Tensor) -> Tensor:
        """Return the deep exit's patch descriptors for the trunk's `features`."""
        fine = self.backbone[1](features)
        coarse = self.backbone[2](fine)
        learned = self.head(torch.cat([self.shrink(fine).relu(), coarse], 1))
        halves = [functional.normalize(half) for half in (self.whiten(coarse), learned)]
        return torch.cat(halves, 1) * 0.5**0.5

    @torch.no_grad()
    def fit_whitening(self, batches: Iterable[Tensor]) -> None:
        """Fit `whiten` to the principal components of the backbone features of `batches`."""
        patches = torch.cat([self.backbone(images) for images in batches])
        samples = patches.transpose(0, 1).flatten(1).double()
        variances, axes = torch.linalg.eigh(samples.cov())
        projection = (axes / variances.sqrt()).T[-self.WHITENED_CHANNELS :]
        self.whiten.weight.copy_(projection[..., None, None])
        self.whiten.get_parameter("bias").copy_(-projection @ samples.mean(1))


def _make_conv_block(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    padding = (kernel_size - 1) // 2
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())


class ShallowHead(nn.Module):
    """An early exit from the trunk features to the same patch grid, in a quarter of the time."""

    def __init__(self) -> None:
        super().__init__()
        self.reduce = nn.Sequential(
            _make_conv_block(PretrainedEncoder.TRUNK_CHANNELS, 32, 3, stride=2),
            _make_conv_block(32, 32, 3, groups=32),
            _make_conv_block(32, 64, 1),
            _make_conv_block(64, 64, 4, stride=2, groups=64),
            _make_conv_block(64, 96, 1),
        )
        self.widen = nn.Sequential(
            _make_conv_block(96, 96, 3, groups=96), _make_conv_block(96, 96, 1)
        )
        self.project = nn.Sequential(_make_conv_block(96, 96, 3, groups=96), nn.Conv2d(96, 64, 1))

    def forward(self, features: Tensor) -> Tensor:
        reduced = self.reduce(features)
        return functional.normalize(self.project(reduced + self.widen(reduced)))
