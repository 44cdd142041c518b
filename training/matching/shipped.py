"""Training of the shipped matcher, and its fine-tuning on user recordings."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.random import default_rng
from torch import Tensor
from torch.nn import functional

from siamese_ros.arrays import resize_image
from siamese_ros.mapping.features import GRID_SIZE, INPUT_SIZE
from siamese_ros.matching.feature_extractor import standardise_image
from siamese_ros.matching.similarity import compute_grid_cells
from training.loop import RunConfig, Task, train_task
from training.matching.clips import Clip
from training.matching.dataset import PairDataset
from training.matching.encoders import PretrainedEncoder
from training.matching.exits import MatcherExits
from training.matching.model_comparison import compare_with_shipped_model
from training.matching.shallow import DistillationTask
from training.matching.views import RenderedClip
from training.photos import read_photos

_TEMPERATURE = 0.1
_TRAINING_WORLD_COUNT, _VALIDATION_WORLD_COUNT = 16, 4
_FIRST_WORLD_SEED = 1000  # disjoint from the low seeds of the tests and benchmarks


class DeepExitTask(Task):
    """A task with the paper's loss, and InfoNCE losses on the patch and global descriptors."""

    similarity_learning_rate = 1.5e-4

    def compute_losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        patches, _ = self.network(torch.cat([batch["first"], batch["second"]]))
        learned = functional.normalize(patches[..., PretrainedEncoder.WHITENED_CHANNELS :], dim=2)
        descriptors = functional.normalize(patches.unflatten(1, (2, -1)).sum(2).flatten(1))
        first, second = descriptors.chunk(2)
        size = len(first)
        labels = torch.arange(size, device=first.device)
        # Temporal pairs only calibrate the similarity, so a quarter of the batch suffices.
        temporal_pairs = (batch[key][: size // 4 + 1] for key in ("later", "earlier", "label"))
        return {
            "patch": _compute_patch_loss(learned[:size], learned[size:], batch["targets"]),
            "descriptor": 0.3 * functional.cross_entropy(first @ second.T / _TEMPERATURE, labels),
            "pair": 0.05 * self.network.compute_pair_loss(*temporal_pairs),
        }

    def create_optimiser(self) -> torch.optim.Optimizer:
        encoder_parameters = self.network.encoder.parameters()
        groups = [
            {"params": [parameter for parameter in encoder_parameters if parameter.requires_grad]},
            {"params": self.network.similar.parameters(), "lr": self.similarity_learning_rate},
        ]
        return torch.optim.AdamW(groups, self.learning_rate, weight_decay=0.02)


def _compute_patch_loss(first: Tensor, second: Tensor, targets: Tensor) -> Tensor:
    """Return the InfoNCE loss of the patches `first` against `second`, both (B, N, D).

    The positives are at the grid coordinates `targets` (B, N, 2) in the paired image. The negatives
    are its remaining patches, and every third patch of the unpaired images.
    """
    cells = targets.new_tensor(compute_grid_cells(*GRID_SIZE))
    soft_labels = (1 - (targets[:, :, None] - cells).abs()).relu().prod(3)
    pair_logits = first @ second.transpose(1, 2) / _TEMPERATURE
    batch_logits = torch.einsum("and,bmd->anbm", first, second[:, ::3]) / _TEMPERATURE
    is_paired = torch.eye(len(first), dtype=torch.bool, device=first.device)[:, None, :, None]
    negative_logits = batch_logits.masked_fill(is_paired, -1e4).flatten(2)
    log_normaliser = torch.cat([pair_logits, negative_logits], 2).logsumexp(2, keepdim=True)
    return -(soft_labels * (pair_logits - log_normaliser)).sum() / soft_labels.sum()


def train_from_photos(
    config: RunConfig, photo_directories: Sequence[Path], backbone_directory: str, keep_deep: bool
) -> None:
    """Train the shipped model on photos, and on rendered sequences that are textured with them."""
    photos = read_photos(photo_directories)
    validation_photos = photos[::20]
    del photos[::20]
    frames_per_lap = int(np.clip(config.step_count, 20, 200))
    seeds = iter(range(_FIRST_WORLD_SEED, 2 * _FIRST_WORLD_SEED))

    def make_dataset(images: list[np.ndarray], max_world_count: int) -> PairDataset:
        world_count = min(max_world_count, config.step_count)
        clips = [RenderedClip(next(seeds), images, frames_per_lap) for _ in range(world_count)]
        return PairDataset(clips, images)

    training = make_dataset(photos, _TRAINING_WORLD_COUNT)
    validation = make_dataset(validation_photos, _VALIDATION_WORLD_COUNT)
    torch.manual_seed(config.seed)
    exits, recipe = MatcherExits.from_backbone(backbone_directory), {"photos": photo_directories}
    if keep_deep:
        exits.load_deep_weights()
    else:
        indices = default_rng(config.seed).permutation(len(photos))[:1024]
        images = np.array(
            [standardise_image(resize_image(photos[i], INPUT_SIZE))[None] for i in indices]
        )
        exits.deep.encoder.fit_whitening(torch.tensor(images).split(32))
        train_task(_make_deep_task(exits, training, validation), config, recipe)
        exits.update_model_id()
    exits.shallow.similar.load_state_dict(exits.deep.similar.state_dict())
    task = _make_shallow_task(exits, training, validation)
    if train_task(task, _make_shallow_config(config), {**recipe, "deep": exits.model_id}):
        exits.save_model(config.output_directory)


def fine_tune_matcher(
    config: RunConfig, sources: Sequence[Path], topic: str, backbone_directory: str
) -> None:
    """Fine-tune the shipped weights on the unlabelled recordings `sources`."""
    # The validation split selects the checkpoint, so the final comparison needs a test split.
    splits = [
        Clip.from_source(path, INPUT_SIZE, colour=False, topic=topic).split_frames(2)
        for path in sources
    ]
    training, validation, test = (PairDataset(clips) for clips in zip(*splits, strict=True))
    torch.manual_seed(config.seed)
    exits = MatcherExits.from_backbone(backbone_directory)
    recipe = {"data": sources, "topic": topic, "unseen": "the last sixth"}
    exits.load_deep_weights()
    exits.load_shallow_weights()
    train_task(_set_fine_tuning_rates(_make_deep_task(exits, training, validation)), config, recipe)
    exits.update_model_id()
    task = _set_fine_tuning_rates(_make_shallow_task(exits, training, validation))
    if train_task(task, _make_shallow_config(config), {**recipe, "deep": exits.model_id}):
        exits.save_model(config.output_directory)
        print(compare_with_shipped_model(config.output_directory / "matcher.onnx", test.clips))


def _set_fine_tuning_rates(task: DeepExitTask | DistillationTask) -> Task:
    """Lower the encoder's learning rate. Raise the similarity's, which adapts to camera speed."""
    task.learning_rate, task.similarity_learning_rate = task.learning_rate / 4, 1e-3
    return task


def _make_deep_task(
    exits: MatcherExits, training: PairDataset, validation: PairDataset
) -> DeepExitTask:
    return DeepExitTask(exits.deep, training.sample_deep_inputs, validation.sample_deep_inputs)


def _make_shallow_task(
    exits: MatcherExits, training: PairDataset, validation: PairDataset
) -> DistillationTask:
    samplers = training.sample_shallow_inputs, validation.sample_shallow_inputs
    return DistillationTask(exits.shallow, exits.deep, *samplers)


def _make_shallow_config(config: RunConfig) -> RunConfig:
    """Double the step count and halve the batch size, which trains a small network better."""
    return replace(
        config,
        output_directory=config.output_directory / "shallow",
        step_count=2 * config.step_count,
        batch_size=config.batch_size // 2,
    )
