"""Reproduction of the fusion paper's network, training schedule and ablations."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import rich
import torch
from rich.table import Table
from torch import Tensor

from siamese_ros.errors import InputError
from siamese_ros.evaluation.fusion_metrics import METRIC_NAMES, score_fusion
from siamese_ros.fusion.blend import blend_images
from siamese_ros.io.images.decoding import read_image
from training.fusion.losses import compute_hybrid_loss
from training.fusion.network import PaperNetwork
from training.fusion.objects import read_masked_photos
from training.fusion.pairs import PAPER_SIDE_PX, sample_paper_pair
from training.loop import RunConfig, Task, train_task

EPOCH_COUNT = 50
STEP_COUNT = EPOCH_COUNT * 4092 // 8  # the paper uses 4092 pairs and a batch size of 8
# The `PaperNetwork` options and the loss names of every variant.
VARIANTS: dict[str, tuple[dict[str, bool], tuple[str, ...]]] = {
    "full": ({}, ("bce", "ssim")),
    "no-siamese": ({"siamese": False}, ("bce", "ssim")),
    "no-resblocks": ({"residual": False}, ("bce", "ssim")),
    "no-pooling": ({"pooling": False}, ("bce", "ssim")),
    "bce-only": ({}, ("bce",)),
    "ssim-only": ({}, ("ssim",)),
}


@dataclass(frozen=True)
class Scale:
    """Hyperparameters, by default the paper's. A smaller width and crop suit CPU training.

    `recipe.json` stores the repr of this class.
    """

    width: int = 32
    crop_px: int = PAPER_SIDE_PX
    learning_rate: float = 1e-4


class PaperTask(Task):
    """The paper's schedule: Adam, with a learning rate decay of 0.8 every 2 of 50 epochs."""

    loss_names: tuple[str, ...]

    def compute_losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        losses = compute_hybrid_loss(self.network(batch["pair"]), batch["target_map"])
        return {name: losses[name] for name in self.loss_names}

    def create_optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)

    def compute_learning_rate_factor(self, progress: float) -> float:
        return 0.8 ** int(progress * EPOCH_COUNT / 2)


@torch.no_grad()
def _evaluate_pair(network: PaperNetwork, first_path: Path) -> tuple[float, ...]:
    """Return a pair's fusion metrics. As in the paper, the map is upsampled from 256x256."""
    images = [read_image(first_path), read_image(first_path.with_stem(first_path.stem[:-1] + "B"))]
    resized = np.array([cv2.resize(image, (PAPER_SIDE_PX,) * 2) for image in images])
    pair = torch.tensor(resized).permute(0, 3, 1, 2)[None] / 255
    decision = network(pair)[-1].sigmoid()[0, 0].numpy()
    first, second = images
    fused = blend_images(first, second, np.rint(255 * cv2.resize(decision, first.shape[1::-1])))
    return astuple(score_fusion(first, second, fused))


def run_ablations(
    config: RunConfig,
    photo_directory: Path,
    lytro_directory: Path,
    scale: Scale,
    variants: Sequence[str],
) -> None:
    """Train all `variants`, and print their scores on Lytro."""
    if not (first_paths := sorted(lytro_directory.glob("*-A.jpg"))):
        raise InputError(f"{lytro_directory} has no NN-A.jpg and NN-B.jpg evaluation pairs")
    splits = read_masked_photos(photo_directory, grey=False)
    samplers = [partial(sample_paper_pair, photos, scale.crop_px) for photos in splits]
    table = Table("Variant", *METRIC_NAMES, title=f"Lytro: {scale}, {config.step_count} steps")
    is_rank_zero = True
    for name in variants:
        network_options, loss_names = VARIANTS[name]
        torch.manual_seed(config.seed)
        task = PaperTask(PaperNetwork(scale.width, **network_options), *samplers)
        task.loss_names, task.learning_rate = loss_names, scale.learning_rate
        variant_config = replace(config, output_directory=config.output_directory / name)
        is_rank_zero = train_task(task, variant_config, {"photos": photo_directory, "scale": scale})
        scores = np.mean([_evaluate_pair(task.network, path) for path in first_paths], axis=0)
        table.add_row(name, *(f"{score:.4f}" for score in scores))
    if is_rank_zero:
        rich.print(table)
