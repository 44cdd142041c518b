"""The shared training loop: seeded, resumable, logged and multi-device."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Dataset

from siamese_ros.errors import InputError
from training.checkpoints import SafetensorsCheckpointIO

Sampler = Callable[[np.random.Generator], Any]

_STEPS_PER_EPOCH = 100
_MAX_VALIDATION_BATCHES = 8


@dataclass(frozen=True)
class RunConfig:
    """Settings of a training run. `batch_size` and `worker_count` are per device."""

    output_directory: Path
    step_count: int
    batch_size: int
    seed: int = 0
    device_count: int = 1
    worker_count: int = 0


class SeededDataset(Dataset):
    """A dataset whose samples depend only on `seeds` and the index, so resuming is reproducible."""

    def __init__(self, sampler: Sampler, length: int, *seeds: int) -> None:
        self._sampler, self._length, self._seeds = sampler, length, seeds

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._sampler(np.random.default_rng([*self._seeds, index]))


class Task(lightning.LightningModule):
    """A network and its samplers. Subclasses implement `compute_losses`."""

    learning_rate = 3e-3
    config: RunConfig

    def __init__(
        self, network: torch.nn.Module, training_sampler: Sampler, validation_sampler: Sampler
    ) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)
        self._training_sampler, self._validation_sampler = training_sampler, validation_sampler

    def compute_losses(self, batch: Any) -> dict[str, torch.Tensor]:
        """Return the named loss terms of `batch`. Training minimises their sum."""
        raise NotImplementedError

    def create_optimiser(self) -> torch.optim.Optimizer:
        """Return AdamW over all trainable parameters."""
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trainable, self.learning_rate)

    def compute_learning_rate_factor(self, progress: float) -> float:
        """Return the factor of a linear warm-up and cosine decay, for `progress` in [0, 1]."""
        return min(0.05 + 20 * progress, 1) * (1 + math.cos(math.pi * progress)) / 2

    def configure_optimizers(self) -> Any:
        optimiser = self.create_optimiser()
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: self.compute_learning_rate_factor(step / self.config.step_count)
        )
        return [optimiser], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self) -> DataLoader:
        config = self.config
        remaining_steps = config.step_count - self.current_epoch * _STEPS_PER_EPOCH
        length = min(_STEPS_PER_EPOCH, remaining_steps) * config.batch_size * config.device_count
        dataset = SeededDataset(self._training_sampler, length, config.seed, self.current_epoch)
        # Forked workers share the loaded data. Python 3.14's default, the forkserver, would
        # pickle it once per worker and epoch.
        start_method = "fork" if config.worker_count else None
        return DataLoader(
            dataset,
            config.batch_size,
            num_workers=config.worker_count,
            multiprocessing_context=start_method,
        )

    def val_dataloader(self) -> DataLoader:
        length = min(_MAX_VALIDATION_BATCHES, self.config.step_count) * self.config.batch_size
        return DataLoader(SeededDataset(self._validation_sampler, length), self.config.batch_size)

    def training_step(self, batch: Any) -> torch.Tensor:
        losses = self.compute_losses(batch)
        self.log_dict(losses, prog_bar=True)
        return torch.stack(list(losses.values())).sum()

    def validation_step(self, batch: Any) -> None:
        loss = sum(self.compute_losses(batch).values())
        self.log("held_out", loss, prog_bar=True, batch_size=1, sync_dist=True)


class _Checkpoint(ModelCheckpoint):
    FILE_EXTENSION = ".safetensors"


def train_task(task: Task, config: RunConfig, recipe: dict[str, Any]) -> bool:
    """Train `task`, or resume a run of the same `recipe`, and load its best validated weights.

    Return True in the rank-zero process, which is the one that should write the results.
    """
    run_options = {"steps": config.step_count, "batch": config.batch_size, "seed": config.seed}
    _write_or_check_recipe(config.output_directory, recipe | run_options)
    task.config = config
    directory = config.output_directory / "checkpoints"
    checkpoint_io = SafetensorsCheckpointIO()
    trainer = lightning.Trainer(
        devices=config.device_count,
        max_epochs=math.ceil(config.step_count / _STEPS_PER_EPOCH),
        reload_dataloaders_every_n_epochs=1,
        gradient_clip_val=5,
        logger=CSVLogger(config.output_directory, name="curves"),
        log_every_n_steps=min(10, config.step_count),
        callbacks=[
            _Checkpoint(directory, "best", monitor="held_out", enable_version_counter=False),
            _Checkpoint(directory, "last", enable_version_counter=False),
            TQDMProgressBar(refresh_rate=10),
        ],
        plugins=[checkpoint_io],
        num_sanity_val_steps=0,
        enable_model_summary=False,
    )
    last_path, best_path = directory / "last.safetensors", directory / "best.safetensors"
    trainer.fit(task, ckpt_path=last_path if last_path.exists() else None)
    task.load_state_dict(checkpoint_io.load_checkpoint(best_path)["state_dict"])
    task.cpu().eval()
    return trainer.is_global_zero


def _write_or_check_recipe(directory: Path, recipe: dict[str, Any]) -> None:
    path, text = directory / "recipe.json", json.dumps(recipe, indent=1, default=str)
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    elif path.read_text() != text:
        raise InputError(
            f"{directory} contains a run with different options: {path} does not equal "
            f"{json.dumps(recipe, default=str)}; choose a new --out"
        )
