"""Reproduction of the matching paper's network, ablations and accuracy table."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import rich
import torch
from numpy.random import Generator
from rich.table import Table
from torch import Tensor

from siamese_ros.evaluation.pairs import SCENE_CATEGORIES, PairAccuracy, sample_evaluation_pairs
from siamese_ros.matching.feature_extractor import standardise_image
from training.loop import RunConfig, Task, train_task
from training.matching.clips import Clip, sample_temporal_pair
from training.matching.network import PaperNetwork

TRAINING_SEQUENCES = ("kitti_04", "kitti_06", "kitti_09", "kitti_raw_street", "kitti_raw_traffic")
VARIANTS = {
    "SE, improved KL": {},
    "no SE": {"squeeze_excite": False},
    "plain KL": {"plain_kl": True},
}
_IMAGE_SIZE = (64, 64)


def _preprocess_image(image: np.ndarray) -> np.ndarray:
    return standardise_image(image).transpose(2, 0, 1)


def _preprocess_clip(clip: Clip) -> np.ndarray:
    return np.array([_preprocess_image(image) for image in clip.images])


def _load_clip(path: Path) -> Clip:
    return Clip.from_source(path, _IMAGE_SIZE, colour=True)


def _sample_pair(
    clips: Sequence[Clip], rng: Generator
) -> tuple[np.ndarray, np.ndarray, np.float32]:
    first, second, label = sample_temporal_pair(clips, rng)
    return _preprocess_image(first), _preprocess_image(second), label


class PaperTask(Task):
    """A task with only the paper's BCE and contrastive loss."""

    def compute_losses(self, batch: list[Tensor]) -> dict[str, Tensor]:
        return {"pair": self.network.compute_pair_loss(*batch)}


@torch.no_grad()
def _compute_network_similarities(network: PaperNetwork, clip: Clip) -> np.ndarray:
    patches, weights = network(torch.tensor(_preprocess_clip(clip)))
    later, earlier = sample_evaluation_pairs(clip.stamps_ns).reshape(-1, 2).T
    similarities, _ = network.compare_patches(patches[later], patches[earlier], weights[later])
    return similarities.numpy().reshape(3, -1)


def _compute_pixel_similarities(clip: Clip) -> np.ndarray:
    images, pair_sets = _preprocess_clip(clip), sample_evaluation_pairs(clip.stamps_ns)
    return np.array([[-abs(images[i] - images[j]).mean() for i, j in pairs] for pairs in pair_sets])


def _compute_accuracies(
    scene_clips: list[list[Clip]],
    compute_similarities: Callable[[Clip], np.ndarray],
    threshold: float = 0.5,
) -> list[PairAccuracy]:
    return [
        PairAccuracy.from_similarities(
            np.hstack([compute_similarities(clip) for clip in clips]), threshold
        )
        for clips in scene_clips
    ]


def _format_accuracies(runs: list[list[PairAccuracy]]) -> list[str]:
    percent = 100 * np.array([[(score.overall, score.hard) for score in run] for run in runs])
    return [
        f"{mean:.1f} ± {std:.1f} ({hard_mean:.1f})"
        for (mean, hard_mean), (std, _) in zip(percent.mean(0), percent.std(0), strict=True)
    ]


def run_ablations(
    config: RunConfig, sequence_directory: Path, seed_count: int, sources: Sequence[Path] = ()
) -> None:
    """Train every variant with `seed_count` seeds, and print its accuracy and the paper's.

    If given, `sources` replace `TRAINING_SEQUENCES`.
    """
    paths = sources or [sequence_directory / name for name in TRAINING_SEQUENCES]
    clips = [_load_clip(path) for path in paths]
    training, validation = zip(*(clip.split_frames() for clip in clips), strict=True)
    samplers = partial(_sample_pair, training), partial(_sample_pair, validation)
    test_clips = [
        [_load_clip(sequence_directory / name) for name in scene.sequence_names]
        for scene in SCENE_CATEGORIES
    ]
    title = "Balanced pair accuracy, % (hard pairs)"
    table = Table("", *(scene.name for scene in SCENE_CATEGORIES), title=title)
    table.add_row(
        "The paper (unbalanced)",
        *(f"{100 * scene.paper_accuracy:.1f}" for scene in SCENE_CATEGORIES),
    )

    is_rank_zero = True
    for index, (name, network_options) in enumerate(VARIANTS.items()):
        runs = []
        for seed in range(config.seed, config.seed + seed_count):
            torch.manual_seed(seed)
            network = PaperNetwork(**network_options)
            directory = config.output_directory / f"variant-{index}-seed-{seed}"
            seed_config = replace(config, output_directory=directory, seed=seed)
            recipe = {"variant": name, "data": paths}
            is_rank_zero = train_task(PaperTask(network, *samplers), seed_config, recipe)
            compute_similarities = partial(_compute_network_similarities, network)
            runs.append(_compute_accuracies(test_clips, compute_similarities))
        table.add_row(name, *_format_accuracies(runs))

    similarities = np.hstack([_compute_pixel_similarities(clip) for clip in training])
    threshold = max(
        similarities[0, ::20],
        key=lambda value: PairAccuracy.from_similarities(similarities, value).overall,
    )
    baseline = _compute_accuracies(test_clips, _compute_pixel_similarities, threshold)
    table.add_row("Pixel difference", *_format_accuracies([baseline]))
    if is_rank_zero:
        rich.print(table)
