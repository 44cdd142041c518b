"""Knowledge distillation from the matcher's deep exit to its shallow exit."""

import torch
from torch import Tensor
from torch.nn import functional

from training.loop import Sampler, Task
from training.matching.network import ShippedNetwork, flatten_patches


class DistillationTask(Task):
    """A task that fits the student's cosines and similarity to the teacher's, on the same scale."""

    learning_rate, similarity_learning_rate = 1.5e-2, 5e-4

    def __init__(
        self,
        student: ShippedNetwork,
        teacher: ShippedNetwork,
        training_sampler: Sampler,
        validation_sampler: Sampler,
    ) -> None:
        super().__init__(student, training_sampler, validation_sampler)
        self.deep = teacher.requires_grad_(False).to(memory_format=torch.channels_last)

    def compute_losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        images = torch.cat([batch["first"], batch["second"]])
        student, teacher = self.network, self.deep.eval()
        with torch.no_grad():
            features = teacher.encoder.encode_trunk(images)
            weights = teacher.compute_patch_weights(batch["first"])
            teacher_patches = teacher.encoder.encode_deep(features)
            target_cosines, target_similarity = _compare_pairs(teacher, teacher_patches, weights)
        cosines, similarity = _compare_pairs(student, student.encoder(features), weights)
        inverse_temperature, errors = teacher.sigma**-2, (cosines - target_cosines).square()
        target_phi = (target_cosines * inverse_temperature).softmax(2)
        log_phi = (cosines * inverse_temperature).log_softmax(2)
        return {
            "phi": functional.kl_div(log_phi, target_phi, reduction="sum") / target_phi.sum(),
            "cosine": 20 * (errors.mean() + (errors * target_phi).sum(2).mean()),
            "similarity": 30 * functional.mse_loss(similarity, target_similarity),
        }

    def create_optimiser(self) -> torch.optim.Optimizer:
        groups = [
            {"params": self.network.encoder.parameters()},
            {"params": self.network.similar.parameters(), "lr": self.similarity_learning_rate},
        ]
        return torch.optim.AdamW(groups, self.learning_rate, weight_decay=0.02)


def _compare_pairs(
    network: ShippedNetwork, patches: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the cosines (B, N, N) and similarities (B,) between the two halves of `patches`."""
    first, second = flatten_patches(patches).chunk(2)
    return first @ second.transpose(1, 2), network.compare_patches(first, second, weights)[0]
